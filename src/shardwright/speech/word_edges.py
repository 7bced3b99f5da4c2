"""Fitting any model's word times to the sound: words either meet, or end at the pause that parts them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import keep_out_of_pauses, letters
from shardwright.speech.transcript.segment import Word
from shardwright.speech.vad.pauses import Loudness, Pause
from shardwright.speech.vad.windows import Window

# In seconds.
_REACH = 0.5  # An end moves no further out than this. More sound between two words is something unwritten.
_LEAD = 0.25  # Words are drawn out at their ends, so a start moves less.
_LONG_PAUSE = 0.25  # A shorter one may lie within a word, so it counts only if it is near the words' own edges.
_NEAR = 0.1
_PUNCTUATION = 0.3  # A word within a pause leans so far to the earlier side if a mark ends it, and else to the later.


def fit_to_sound(window: Window, words: Sequence[Word]) -> list[Word]:
    """The `words` of `window` with better edges, in order and within it."""
    if not words:
        return []
    loudness = Loudness(window)
    pauses = loudness.pauses()
    first = window.start / SAMPLE_RATE
    last = window.end / SAMPLE_RATE
    cores = [first, *itertools.accumulate((_core(word, pauses, first, last) for word in words), max), last]
    ends = [words[0].start, *(word.end for word in words)]
    starts = [*(word.start for word in words), words[-1].end]
    gaps = [_gap(ends[at], starts[at], pauses, cores[at], cores[at + 1]) for at in range(len(words) + 1)]
    edges = [gaps[0][1]]
    for at in range(1, len(words)):
        end, start = gaps[at]
        if end == start:
            end = start = loudness.towards_dip(_smoothed(gaps[at - 1][1], end, gaps[at + 1][0], words[at - 1 : at + 1]))
        edges += [end, start]
    edges = [round(min(edge, last), 2) for edge in itertools.accumulate([*edges, gaps[-1][0]], max)]
    fitted = [replace(word, start=edges[2 * at], end=edges[2 * at + 1]) for at, word in enumerate(words)]
    return list(keep_out_of_pauses(window, fitted))


def _core(word: Word, pauses: Sequence[Pause], first: float, last: float) -> float:
    """A moment that surely belongs to the word: its middle, or the edge of a pause that its middle fell into."""
    middle = min(max((word.start + word.end) / 2, first), last)
    for start, end in pauses:
        if start < middle < end:
            lean = -_PUNCTUATION if word.word[-1:].isalnum() else _PUNCTUATION
            is_earlier = start > first and (middle - start < end - middle + lean or end > last - _NEAR)
            edge = start if is_earlier else end
            if abs(edge - middle) < 2 * _REACH:  # Further away, it is a whisper and not an error.
                return edge - _NEAR / 2 if is_earlier else min(edge + _NEAR / 2, last)
    return middle


def _gap(end: float, start: float, pauses: Sequence[Pause], earliest: float, latest: float) -> Pause:
    """From a word's `end` to the next one's `start`, which lie between their cores, `earliest` and `latest`."""
    between = [(a, b) for a, b in pauses if earliest <= a and b <= latest]
    parting = [(a, b) for a, b in between if b - a >= _LONG_PAUSE or (a <= start + _NEAR and b >= end - _NEAR)]
    if parting:
        end = parting[0][0] if parting[0][0] < end + _REACH else end
        start = parting[-1][1] if parting[-1][1] > start - _LEAD else start
    elif start - end < _REACH:
        end = start = max((end + start) / 2, start - _NEAR)
    return min(max(end, earliest), latest), min(max(start, earliest), latest)


def _smoothed(opening: float, between: float, closing: float, pair: Sequence[Word]) -> float:
    """A model's time `between` two words is noisy, so their lengths get a say in how they share their span."""
    before, after = (letters(word.word) + 1 for word in pair)
    return 0.75 * between + 0.25 * (opening + (closing - opening) * before / (before + after))
