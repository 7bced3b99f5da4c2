"""Reading ahead for the surest speech, to detect a recording's language on."""

from __future__ import annotations

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.regions import MARGIN, Stretch, clear_speech
from shardwright.speech.vad.voice_filter import VoiceFilter
from shardwright.speech.vad.windows import Window, WindowCutter

HORIZON = 120 * SAMPLE_RATE
"""How far past the first speech a better sample is sought."""

ENOUGH = 6 * SAMPLE_RATE
"""A language that was detected on less speech is detected again when more comes."""


def is_telling(window: Window) -> bool:
    """Whether it has enough plain speech, and little else, to speak for the recording's language."""
    if window.stretches is None:
        return True
    return clear_speech(window.stretches) >= max(ENOUGH, sum(stretch.length for stretch in window.stretches) * 2 / 3)


def can_name_language(window: Window) -> bool:
    """Whether it has enough sure speech to find its own language. With no detector, any window has."""
    return window.stretches is None or sum(stretch.length for stretch in window.stretches if stretch.sure) >= ENOUGH


class Prefetcher:
    """Reads on past a `first` window that is not telling, for better speech.

    Attributes:
        cutter: It needs the audio that comes.
    """

    def __init__(self, first: Window, cutter: WindowCutter) -> None:
        self.first = first
        self.cutter = cutter.fork(VoiceFilter(careful=False))
        self._windows = [first]

    @property
    def done(self) -> bool:
        """Whether it has read enough."""
        return self.cutter.exhausted or self.cutter.upcoming > self.first.end + HORIZON or is_telling(self._windows[-1])

    @property
    def speech(self) -> int:
        """The samples of sure speech that it has found. With no detector, any window counts as enough."""
        if self.first.stretches is None:
            return ENOUGH
        return sum(stretch.length for window in self._windows for stretch in window.stretches or () if stretch.sure)

    def advance(self) -> None:
        """Look at the next window. The cutter must not need audio."""
        if (window := self.cutter.cut()) and not window.doubtful:
            self._windows.append(window)

    def sample(self, size: int) -> np.ndarray | None:
        """Up to `size` samples of the surest speech, end to end. None if the first window has all that there is."""
        if len(self._windows) == 1:
            return None
        if is_telling(self._windows[-1]):
            return self._windows[-1].samples
        found = [(stretch, window) for window in self._windows for stretch in window.stretches or () if stretch.sure]
        chosen: list[Window] = []
        for stretch, window in sorted(found, key=lambda pair: -_surety(pair[0])):
            if sum(len(part.samples) for part in chosen) < 2 * ENOUGH:
                chosen.append(window.part(stretch.start - MARGIN // 4, stretch.end + MARGIN // 4))
        chosen.sort(key=lambda part: -len(part.samples))  # Whisper goes mostly by the first words.
        return np.concatenate([part.samples for part in chosen])[:size]


def _surety(stretch: Stretch) -> float:
    return stretch.confidence * min(stretch.length / SAMPLE_RATE, 1)
