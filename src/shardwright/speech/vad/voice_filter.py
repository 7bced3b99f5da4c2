"""Fitting windows to speech. Audio is never spliced, so times stay the recording's own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad import energy
from shardwright.speech.vad.regions import MARGIN, Stretch, find_stretches, within

_SHORTEST_GAP = 2 * SAMPLE_RATE  # A shorter pause always stays in its window.
_QUIET_GAP = 4 * SAMPLE_RATE  # Skipping a shorter one would cost more in extra windows than it saves.
_LOUD_GAP = 10 * SAMPLE_RATE  # The detector misses lines of a song, and a shorter one could not prove itself alone.
_AUDIBLE_FRAMES = 15
_REMNANT = SAMPLE_RATE // 4  # So little of a stretch that began before the window is the end of a written word.
_LEVEL_CHANGE = 10 ** (20 / 10)  # From about 25 dB on, Whisper leaves out the quieter of two voices in a window.


class Choice(NamedTuple):
    """The audio up to the sample `end` is `wanted` as a window, or is passed over."""

    stretches: tuple[Stretch, ...]
    end: int
    wanted: bool


class VoiceFilter:
    """Decides where each of one channel's windows ends.

    Sound with no sure speech gets windows of its own, in which Whisper must prove that there are words. If the filter
    is not `careful`, only what the detector has some suspicion of gets them.
    """

    def __init__(self, careful: bool) -> None:
        self._careful = careful
        self._earlier: list[Stretch] = []

    def choose(self, before: np.ndarray, samples: np.ndarray, start: int, more: bool) -> Choice:
        """What to do with `samples`, which begin at `start` and come after `before`. `more`: sound follows them."""
        end = start + len(samples)
        found = find_stretches(np.concatenate([before, samples]), start - len(before))
        stretches = within((s for s in found if s.start >= start or s.end > start + _REMNANT), start, end)
        sure = [stretch for stretch in stretches if stretch.sure]
        earlier = within(self._earlier, 0, start)[-1:]
        self._earlier = [*earlier, *sure]
        frames = functools.cache(lambda: energy.audible(samples))

        def may_hold_words(first: int, last: int) -> bool:
            heard = slice((first - start) // energy.FRAME, (last - start) // energy.FRAME)
            return bool(within(stretches, first, last)) or (self._careful and frames()[heard].sum() >= _AUDIBLE_FRAMES)

        if not sure:  # A word may begin at the very end, and be too short there to tell.
            return self._doubt(stretches, start, end - more * min(SAMPLE_RATE, len(samples) // 2), may_hold_words)
        onset = sure[0].start
        if onset - start >= _SHORTEST_GAP:
            in_song = self._careful and earlier and onset - earlier[0].end < _LOUD_GAP
            if not (in_song and may_hold_words(start, onset - MARGIN)):
                return self._doubt(stretches, start, onset - MARGIN, may_hold_words)
        for count, stretch in enumerate(sure, 1):
            following = sure[count].start if count < len(sure) else end
            gap = following - stretch.end
            if gap >= (_QUIET_GAP if self._careful else _SHORTEST_GAP) and (
                not self._careful or gap >= _LOUD_GAP or not may_hold_words(stretch.end + MARGIN, following - MARGIN)
            ):
                return Choice(stretches, stretch.end + MARGIN, True)
            if _falls(sure[:count], sure[count:]):  # The detector misses faint sound beside loud, so that gets the gap.
                return Choice(stretches, stretch.end + min(gap // 2, MARGIN), True)
            if _rises(sure[:count], sure[count:]):
                return Choice(stretches, following - min(gap // 2, MARGIN), True)
        return Choice(stretches, end, True)

    def _doubt(
        self, stretches: Sequence[Stretch], start: int, end: int, may_hold_words: Callable[[int, int], bool]
    ) -> Choice:
        suspects = within(stretches, start, end)
        if self._careful or not suspects:
            return Choice(suspects, end, may_hold_words(start, end))
        if suspects[0].start - start >= _SHORTEST_GAP:
            return Choice((), suspects[0].start - MARGIN, False)
        return Choice(suspects, min(suspects[-1].end + MARGIN, end), True)


def _falls(earlier: Sequence[Stretch], later: Sequence[Stretch]) -> bool:
    """Whether `later` starts with a second of speech that is far quieter than `earlier`."""
    limit = max(stretch.power for stretch in earlier) / _LEVEL_CHANGE
    return sum(stretch.length for stretch in itertools.takewhile(lambda s: s.power < limit, later)) >= SAMPLE_RATE


def _rises(earlier: Sequence[Stretch], later: Sequence[Stretch]) -> bool:
    """Whether `earlier` is a second of speech or more, and all of it far quieter than what comes next."""
    limit = max(stretch.power for stretch in earlier) * _LEVEL_CHANGE
    return bool(later) and later[0].power > limit and sum(stretch.length for stretch in earlier) >= SAMPLE_RATE
