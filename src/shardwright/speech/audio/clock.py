"""Where each frame belongs on the clock that a player shows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwright.speech.audio.container import Track
from shardwright.speech.audio.damage import DamageLog
from shardwright.speech.audio.ledger import JITTER_SECONDS
from shardwright.speech.audio.packets import DecodedFrame

if TYPE_CHECKING:
    import av

MAX_GAP_SECONDS = 1800.0

_SILENCE_PER_SOUND = 10  # Or a few packets, each half an hour after the last, would make days of silence.
_CONFIRM_SECONDS = 0.5
_RESTART_SECONDS = 1.0
_ROUNDING_SECONDS = 0.002
# These formats have a timeline that starts at 0. A start later than this is a broadcast's clock, and no lead-in.
_TIMELINE_FORMATS = frozenset({"mp4", "matroska"})
_MAX_LEAD_IN_SECONDS = 60.0


def origin(track: Track, first: DecodedFrame | None = None) -> float:
    """The timestamp, in seconds, that a player shows as 0. The `first` frame tells the encoder's delay best."""
    if "flac" in track.formats and first and first.lost and track.start < track.seconds:
        return 0.0  # Its frames are numbered from 0, and the first ones are damaged.
    zero = (track.container.start_time or 0) / 1e6
    if track.formats & _TIMELINE_FORMATS and zero <= _MAX_LEAD_IN_SECONDS:
        zero = 0.0
    start = track.start if first is None or first.timestamp is None or first.lost else first.timestamp
    return start if abs(start - zero) <= JITTER_SECONDS else zero


class Clock:
    """Follows a track's timestamps, with silence where they run ahead of its sound. No sound is ever dropped."""

    def __init__(self, track: Track, damage: DamageLog, zero: float, now: float = 0.0) -> None:
        self.now = now
        self.first_origin = zero
        self._origin = zero
        self._damage = damage
        self._lossless = "flac" in track.formats  # Its timestamps count samples, so any gap is damage.
        self._silence = 0.0
        self._closed: list[tuple[float, float]] = []

    @property
    def timestamp(self) -> float:
        """`now`, as one of the container's timestamps."""
        return self.now + self._origin

    def seconds_to(self, timestamp: float) -> float:
        """How far off `timestamp` is, whether it was counted with the jumps that were closed or without."""
        return timestamp - self.now - max(self._origin, self.first_origin)

    def place(self, decoded: Iterator[DecodedFrame]) -> Iterator[tuple[float, av.AudioFrame | None]]:
        """Each frame, with the seconds of silence that go before it."""
        jitter = _ROUNDING_SECONDS if self._lossless else JITTER_SECONDS
        ahead: deque[DecodedFrame] = deque()
        while item := ahead.popleft() if ahead else next(decoded, None):
            silence = 0.0
            if item.lost or (item.timestamp is not None and abs(item.timestamp - self._origin - self.now) > jitter):
                silence = self._fill(item, self._lead(item, ahead, decoded), jitter)
            self.now += silence + item.seconds
            yield silence, item.frame

    def note_closed_gaps(self) -> None:
        """Log the gaps that were too long to keep."""
        if self._closed:
            self._damage.note(
                "doubted",
                f"has timestamps that jump by {sum(gap for _, gap in self._closed):,.0f} s, starting at "
                f"{self._closed[0][0]:.1f} s. That is too long to keep as silence, so later times leave it out",
                self._closed[0][0],
                self._closed[-1][0],
            )

    def _lead(self, item: DecodedFrame, ahead: deque[DecodedFrame], decoded: Iterator[DecodedFrame]) -> float:
        """How far the timestamps run ahead of the sound from `item` on. A few stray ones prove nothing."""
        if item.timestamp is None:
            return item.lost
        while sum(later.seconds for later in ahead) < _CONFIRM_SECONDS and (more := next(decoded, None)):
            ahead.append(more)
        leads = []
        due = self.timestamp
        for later in (item, *ahead):
            if later.timestamp is not None:
                leads.append(later.timestamp - due)
            due += later.seconds
        return max(min(leads), 0.0) if leads[0] > 0 else min(max(leads), 0.0)

    def _fill(self, item: DecodedFrame, lead: float, jitter: float) -> float:
        """The silence that `lead` calls for."""
        if item.timestamp is not None:
            if abs(item.timestamp - self.first_origin - self.now) <= jitter:  # Timestamps that had strayed are back.
                self._origin = self.first_origin
                lead = item.timestamp - self.timestamp
            elif lead < -_RESTART_SECONDS:  # Another file was joined on. What was lost before it comes first.
                lost = item.lost if item.lost > JITTER_SECONDS else 0.0
                self._origin += lead - lost
                lead = lost
        if lead <= (_ROUNDING_SECONDS if item.lost else jitter):
            return 0.0
        allowance = MAX_GAP_SECONDS + _SILENCE_PER_SOUND * (self.now - self._silence) - self._silence
        if lead > min(MAX_GAP_SECONDS, allowance):
            self._closed.append((self.now, lead))
            self._origin += lead
            self._damage.lose(f"is damaged: about {item.lost:.1f} s cannot be read", self.now, item.lost)
            return 0.0
        if item.lost or (self._lossless and self.now):
            self._damage.undecodable(self.now, lead)
        elif self.now:
            self._damage.gap(self.now, lead)
        self._silence += lead
        return lead
