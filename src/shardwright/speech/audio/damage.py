"""Audio that cannot be recovered is refused, or reported once when the reading ends."""

from __future__ import annotations

import logging

from shardwright.errors import AudioError
from shardwright.speech.audio.source import ReadOptions

logger = logging.getLogger(__name__)

# Encoders and tag editors leave a bad packet or two in many good files. Past this much, speech is being lost.
TOLERATED_SECONDS = 1.0

_DAMAGE = "is damaged: {:.2f} s of it cannot be decoded, starting at {:.1f} s"
_GAPS = "has no sound for {:.2f} s, starting at {:.1f} s, where the recording paused or packets were lost"


class DamageLog:
    """The faults of one reading. Those outside the slice that was asked for do not count."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.dead_end: str | None = None  # FFmpeg's complaint, if it has found no packet since.
        self._name = name
        self._options = options
        self._totals: dict[str, tuple[float, float]] = {}
        self._refusable = 0.0
        self._notes: list[str] = []

    def undecodable(self, start: float, seconds: float, refusable: float) -> None:
        """Count a stretch that cannot be decoded, `refusable` seconds of it towards a refusal."""
        self._refusable += min(self._add(_DAMAGE, start, seconds), refusable)
        if self._refusable > TOLERATED_SECONDS and not self._options.allow_damage:
            self.refuse(_DAMAGE.format(*self._totals[_DAMAGE]))

    def gap(self, start: float, seconds: float) -> None:
        """Count a stretch that has no packets."""
        self._add(_GAPS, start, seconds)

    def refuse(self, fault: str) -> None:
        """Raise for `fault`, which follows the file's name in a sentence, unless damage is allowed."""
        if not self._options.allow_damage:
            raise AudioError(
                f"{self._name} {fault}. Copy it again, or use what is left with allow_damage (--allow-damage)."
            )
        self.note(fault)

    def note(self, fault: str) -> None:
        """Keep `fault` for the report."""
        self._notes.append(fault)

    def report(self) -> None:
        """Log a warning for each kind of fault."""
        for kind, total in self._totals.items():
            logger.warning("%s %s. That time is kept as silence.", self._name, kind.format(*total))
        for fault in self._notes:
            logger.warning("%s %s.", self._name, fault)

    def _add(self, kind: str, start: float, seconds: float) -> float:
        end = min(start + seconds, self._options.end)
        start = max(start, self._options.offset)
        if end <= start:
            return 0.0
        total, first = self._totals.get(kind, (0.0, start))
        self._totals[kind] = (total + end - start, first)
        return end - start
