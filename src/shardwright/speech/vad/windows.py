"""Cutting a stream of audio into windows, while holding little more than one of them."""

from __future__ import annotations

import copy
import itertools
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.energy import FRAME, last_pause, loud, quietest, silences, sounding
from shardwright.speech.vad.regions import MARGIN, Stretch, phrases, within
from shardwright.speech.vad.voice_filter import VoiceFilter

_MARGIN = SAMPLE_RATE // 2  # Kept on either side of a silence that is left out.
_LONGEST_LEAD = SAMPLE_RATE * 3 // 2  # A window's first timestamp is at most 1 s, so a longer lead would be mistimed.
_LONGEST_GAP = 4 * SAMPLE_RATE  # Skipping a shorter one would cost more in extra windows than it saves.
_CONTEXT = SAMPLE_RATE  # Heard before a window, so that a short one can be told from silence.


@dataclass(frozen=True)
class Window:
    """Samples for the model, the index in the recording of the first, and their speech if that was looked for."""

    start: int
    samples: np.ndarray
    stretches: tuple[Stretch, ...] | None = None

    @property
    def end(self) -> int:
        """The index after its last sample."""
        return self.start + len(self.samples)

    @property
    def doubtful(self) -> bool:
        """Whether the detector found no sure speech in it."""
        return self.stretches is not None and not any(stretch.sure for stretch in self.stretches)

    def part(self, start: int, end: int) -> Window:
        """What it has between two of the recording's samples."""
        start = max(start, self.start)
        end = max(end, start)
        stretches = None if self.stretches is None else within(self.stretches, start, end)
        return Window(start, self.samples[start - self.start : end - self.start], stretches)

    def followed_by(self, other: Window) -> Window:
        """This window, and one that starts at its end, as one."""
        stretches = None if self.stretches is None else self.stretches + (other.stretches or ())
        return Window(self.start, np.concatenate([self.samples, other.samples]), stretches)

    def phrases(self, pause: int, least: int) -> list[Window]:
        """The window in parts that meet in its pauses of `pause` samples, each with `least` of speech or more."""
        spans = phrases([stretch for stretch in self.stretches or () if stretch.sure], pause, least)
        edges = [min(end + MARGIN, (end + start) // 2) for (_, end), (start, _) in itertools.pairwise(spans)]
        return [self.part(start, end) for start, end in itertools.pairwise([self.start, *edges, self.end])]

    def halves(self) -> list[Window]:
        """A window with speech in two parts, which meet in the longest pause near its middle, or its quietest place."""
        assert self.stretches
        fifth = (self.stretches[-1].end - self.stretches[0].start) // 5
        middle = self.part(self.stretches[0].start + fifth, self.stretches[-1].end - fifth)
        pauses = [
            (after.start - before.end, (before.end + after.start) // 2)
            for before, after in itertools.pairwise(self.stretches)
            if after.start > middle.start and before.end < middle.end
        ]
        edge = max(pauses)[1] if pauses else middle.start + quietest(middle.samples)
        return [self.part(self.start, edge), self.part(edge, self.end)]


class WindowCutter:
    """Takes audio as it arrives, and cuts it into windows, forwards only.

    Args:
        size: The most samples in a window.
        gate: Leave long silences out.
        at_pauses: End a window at a pause, if audio follows it.
        clips: Seconds at which the parts to read start and end, in turn. Empty for all.
        voice: Fits the windows to the speech in them.
        final: No part of a window is cut again. Otherwise its audio is held until `resume`.
        origin: The index in the recording of the first sample.

    Attributes:
        seek: Where the next window may start. After a window it is that window's end.
        complete: Set it when no more audio will come.
    """

    def __init__(
        self,
        size: int,
        *,
        gate: bool,
        at_pauses: bool,
        clips: Sequence[float] = (),
        voice: VoiceFilter | None = None,
        final: bool = True,
        origin: int = 0,
    ) -> None:
        self.seek = origin
        self.complete = False
        self._size = size
        self._gate = gate
        self._at_pauses = at_pauses
        self._voice = voice
        self._final = final
        self._held_from: int | None = None
        edges = [round(seconds * SAMPLE_RATE) for seconds in clips] or [origin]
        self._clips = list(itertools.zip_longest(edges[::2], edges[1::2], fillvalue=sys.maxsize))
        self._blocks: deque[np.ndarray] = deque()
        self._first = self._end = origin

    @property
    def length(self) -> int:
        """How much audio has come, up to the end of the last clip."""
        return min(self._end, self._clips[-1][1])

    @property
    def has_all(self) -> bool:
        """Whether `length` can grow no more."""
        return self.complete or self._end >= self._clips[-1][1]

    @property
    def upcoming(self) -> int:
        """`seek`, or the start of the next clip if that is later."""
        return self._span()[0]

    @property
    def ahead(self) -> int:
        """The samples held from there on."""
        return 0 if self.exhausted else self._end - self.upcoming

    @property
    def needs_audio(self) -> bool:
        """Whether the next cut must wait for more. One sample past a window shows whether audio follows it."""
        start, stop = self._span()
        return not self.complete and start < stop and self._end < min(start + self._size + 1, stop)

    @property
    def exhausted(self) -> bool:
        """Whether no window is left."""
        start, stop = self._span()
        return start >= stop or (self.complete and start >= self._end)

    def append(self, samples: np.ndarray) -> None:
        """Take the next samples. Those that no window can need any more are let go."""
        self._blocks.append(samples)
        self._end += len(samples)
        # While the last window is being decoded, `seek` may still be set back into it.
        needed = self.upcoming if self._held_from is None else self._held_from
        while self._blocks and self._first + len(self._blocks[0]) <= needed - _CONTEXT:
            self._first += len(self._blocks.popleft())

    def resume(self, seek: int) -> None:
        """Be done with the last window, and go on from `seek`, which may lie within it."""
        self.seek = seek
        self._held_from = None

    def make_final(self) -> None:
        """From now on end each window at a pause, and cut no part of it again."""
        self._at_pauses = True
        self._final = True

    def fork(self, voice: VoiceFilter) -> WindowCutter:
        """One that goes on from here by itself, with another filter. Both need the audio that follows."""
        other = copy.copy(self)
        other._blocks = self._blocks.copy()
        other._voice = voice
        other._final = True
        return other

    def cut(self) -> Window | None:
        """The next window, or None if it only passed over some silence. It must not need audio, nor be exhausted."""
        seek, stop = self._span()
        self._held_from = None
        before, samples = self._read(seek, min(seek + self._size + 1, stop))
        samples, more = samples[: self._size], len(samples) > self._size
        gaps = _gaps(before, samples) if self._gate else []
        lead = gaps.pop(0)[1] if gaps and gaps[0][0] == 0 else 0
        if lead > _LONGEST_LEAD or lead >= len(samples):
            self.seek = seek + (len(samples) if lead >= len(samples) and not more else max(lead - _MARGIN, lead // 2))
            return None
        if cuts := [begin + _MARGIN for begin, end in gaps if end - begin >= _LONGEST_GAP]:
            samples = samples[: cuts[0]]
            more = False
        window = Window(seek, samples)
        if self._voice is not None:
            stretches, end, wanted = self._voice.choose(before, samples, seek, more)
            if not wanted:
                self.seek = end
                return None
            more = more and end > window.end - _LONGEST_LEAD
            window = Window(seek, samples, stretches).part(seek, end)
        if more and self._at_pauses:
            window = window.part(seek, seek + last_pause(window.samples))
        self.seek = window.end
        self._held_from = None if self._final else seek
        return window

    def _span(self) -> tuple[int, int]:
        """What is left of the clip that `seek` is in or before. It is empty after the last."""
        for start, stop in self._clips:
            if max(self.seek, start) < stop:
                return max(self.seek, start), stop
        return self.seek, self.seek

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Whole frames just before `start`, and the samples from there to `stop`."""
        keep = start - min(_CONTEXT, start - self._first) // FRAME * FRAME
        held = np.concatenate(self._blocks)[keep - self._first :]
        self._blocks = deque([held])
        self._first = keep
        return held[: start - keep], held[start - keep : stop - keep]


def _gaps(before: np.ndarray, samples: np.ndarray) -> list[tuple[int, int]]:
    """The silences in `samples`, or none if they are all too short to matter."""
    quiet = silences(loud(samples))
    if all(end - start < (_LONGEST_GAP if start else min(_LONGEST_LEAD, len(samples))) for start, end in quiet):
        return []
    return silences(sounding(np.append(before, samples))[len(before) // FRAME :])
