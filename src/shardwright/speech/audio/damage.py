"""Sound that was lost or is in doubt: it is refused, or its reader is told."""

from __future__ import annotations

import logging
from typing import Literal

from shardwright.errors import AudioError
from shardwright.speech.audio.ledger import JITTER_SECONDS
from shardwright.speech.audio.source import ReadOptions
from shardwright.speech.notice import Notice

logger = logging.getLogger(__name__)

# Encoders and tag editors leave a bad packet or two in many good files. Past this much, speech is being lost.
TOLERATED_SECONDS = 1.0

_DAMAGE = "is damaged: {:.2f} s of it cannot be decoded, starting at {:.1f} s"
_GAPS = "has no sound for {:.2f} s, starting at {:.1f} s, where the recording paused or packets were lost"
_AS_SILENCE = ". That time is kept as silence"


class DamageLog:
    """The faults of one reading. Those outside the slice that was asked for do not count.

    A `fault` is the words that follow the recording's name in a sentence. `on_notice` hears of each as it is found.
    Without it they are logged by `report`, with the stretches of one kind added up.
    """

    def __init__(self, name: str, options: ReadOptions) -> None:
        self._name = name
        self._options = options
        self._totals: dict[str, tuple[float, float]] = {}
        self._lost = 0.0

    def undecodable(self, start: float, seconds: float) -> None:
        """Count a stretch that cannot be decoded, and is kept as silence."""
        self._lost += self._add("lost", _DAMAGE, start, seconds)
        if self._lost > TOLERATED_SECONDS and not self._options.allow_damage:
            self.refuse(_DAMAGE.format(*self._totals[_DAMAGE]), start, start + seconds)

    def lose(self, fault: str, start: float, seconds: float) -> bool:
        """Count a loss that no silence stands for, and say whether it is long enough to be more than rounding."""
        if seconds <= JITTER_SECONDS or start >= self._options.end:
            return False
        self._lost += seconds
        if self._lost > TOLERATED_SECONDS:
            self.refuse(fault, start, start + seconds)
        else:
            self.note("lost", fault, start, start + seconds)
        return True

    def gap(self, start: float, seconds: float) -> None:
        """Count a stretch that has no packets."""
        self._add("doubted", _GAPS, start, seconds)

    def refuse(self, fault: str, start: float, end: float, advice: str = "Copy it again") -> None:
        """Raise for a loss, unless damage is allowed."""
        if not self._options.allow_damage:
            raise AudioError(f"{self._name} {fault}. {advice}, or use what is left with allow_damage (--allow-damage).")
        self.note("lost", fault, start, end)

    def note(self, kind: Literal["lost", "doubted"], fault: str, start: float, end: float) -> None:
        """Tell of a fault that does not stop the reading."""
        if self._options.on_notice is None:
            logger.warning("%s %s.", self._name, fault)
            return
        message = f"The recording {fault}."
        self._options.on_notice(Notice(kind=kind, start=round(start, 3), end=round(end, 3), message=message))

    def report(self) -> None:
        """Log the stretches that `on_notice` has not heard of."""
        if self._options.on_notice is None:
            for fault, total in self._totals.items():
                logger.warning("%s %s%s.", self._name, fault.format(*total), _AS_SILENCE)

    def _add(self, kind: Literal["lost", "doubted"], fault: str, start: float, seconds: float) -> float:
        end = min(start + seconds, self._options.end)
        start = max(start, self._options.offset)
        if end <= start:
            return 0.0
        total, first = self._totals.get(fault, (0.0, start))
        self._totals[fault] = (total + end - start, first)
        if self._options.on_notice is not None:
            self.note(kind, fault.format(end - start, start) + _AS_SILENCE, float(start), float(end))
        return end - start
