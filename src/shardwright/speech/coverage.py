"""Holding text against the speech that the detector found: all of it has words, and words keep out of pauses."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.vad.regions import Stretch, phrases, within
from shardwright.speech.vad.windows import Window

Span = tuple[int, int]
"""The sample at which something starts, and the one at which it ends."""

_CONFIDENT = 0.8  # The detector's mean probability for speech that must have words. Singing mostly gets less.
_MISSED = SAMPLE_RATE * 4 // 5  # So much speech between two words is more than an error in their times.
_SHORTEST_MISSED = SAMPLE_RATE * 3 // 10  # A stretch with no word in it must be as long, or it is a breath.
_PAUSE = SAMPLE_RATE // 5
_NEAR = 3 * SAMPLE_RATE  # A pause is a better place to cut than a word's edge, if it is no further away.
_ROUGH = SAMPLE_RATE  # A segment's times may be so far from its words'.
_FRINGE = 0.08  # The seconds that a word may reach into a pause.
_WORD_SECONDS = 0.35  # A slow word takes this long, and the next figure for each of its letters.
_LETTER_SECONDS = 0.09
# A second reading replaces the first if it adds so many letters for each second that was passed over, or this share.
_GAIN_A_SECOND = 4
_GAIN = 0.2
_LEAST_GAIN = 3
_FILLERS = frozenset(["um", "uh", "hmm", "mm", "mhm", "mmm"])
USUAL_RATE = 11.5  # Letters a second. Slow readers reach it, and a sentence that is written for two does not.


def span_of(timed: Segment | Word) -> Span:
    """When a segment or a word is said, in samples."""
    return round(timed.start * SAMPLE_RATE), round(timed.end * SAMPLE_RATE)


def notice_on(window: Window, kind: Literal["dropped", "doubted"], message: str) -> Notice:
    """A notice with the times of `window`."""
    start, end = (round(sample / SAMPLE_RATE, 3) for sample in (window.start, window.end))
    return Notice(kind=kind, start=start, end=end, message=message)


def letters(text: str) -> int:
    """The length of `text` as it is spoken. A digit or a character of East Asia stands for about three letters."""
    return sum(3 if each.isdigit() or unicodedata.east_asian_width(each) == "W" else 1 for each in text.strip())


def bare_words(text: str) -> list[str]:
    """The words of `text`, without case, punctuation and fillers such as "um"."""
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in _FILLERS]


def word_key(text: str) -> str:
    """The letters and digits of `text`, without case. Two spellings of a word have the same key."""
    return "".join(filter(str.isalnum, text)).casefold()


def speech_in(window: Window, start: int, end: int) -> int:
    """The samples between two of them that are surely speech."""
    return sum(max(min(stretch.end, end) - max(stretch.start, start), 0) for stretch in _surest(window))


def is_sparse(window: Window, segment: Segment) -> bool:
    """Whether a segment has little text for the speech in it. This needs no word times."""
    heard = within(_surest(window), *span_of(segment))
    lone_words = sum(stretch.word for stretch in heard)
    if len(segment.text.split()) < lone_words:
        return True
    return letters(segment.text) < USUAL_RATE * sum(stretch.length for stretch in heard) / SAMPLE_RATE


def written_spans(words: Iterable[Word]) -> list[Span]:
    """The sound that each word can account for. Alignment gives a word all that was passed over before it."""
    longest = ((word, _WORD_SECONDS + _LETTER_SECONDS * letters(word.word)) for word in words)
    return [span_of(replace(word, start=max(word.start, word.end - seconds))) for word, seconds in longest]


def unwritten(window: Window, written: Sequence[Span]) -> Iterator[Window]:
    """Each run of phrases of `window` with sure speech between the spans that are `written`, in order."""
    parts = window.phrases(_PAUSE, 0)
    edges = [window.start, *itertools.chain(*written), window.end]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if end - start < _SHORTEST_MISSED or (between := speech_in(window, start, end)) < _SHORTEST_MISSED:
            continue
        enough = between >= _MISSED
        most = max(speech_in(part, start, end) for part in parts)
        lost = []
        for part in parts:
            missed = speech_in(part, start, end)
            whole = missed >= max(_SHORTEST_MISSED, 0.8 * sum(stretch.length for stretch in part.stretches or ()))
            if whole or (enough and missed >= min(most, _MISSED)):
                lost.append(part)
        if lost:
            first = lost[0].start if start - lost[0].start < _NEAR else start
            last = lost[-1].end if lost[-1].end - end < _NEAR else end
            yield window.part(first, last)


def says_more(new: int, old: int, phrase: Window) -> bool:
    """Whether a second reading of `new` letters mends a first one of `old`, which passed over `phrase`."""
    seconds = speech_in(phrase, phrase.start, phrase.end) / SAMPLE_RATE
    return new - old >= max(_LEAST_GAIN, min(_GAIN_A_SECOND * seconds, _GAIN * old))


def edges_of(segment: Segment) -> Span:
    """Where a segment's sound starts and ends: at its words, if they are timed and bear out its own rough times."""
    start, end = span_of(segment)
    spans = written_spans(segment.words or ()) or [(start, end)]
    first = spans[0][0]
    last = spans[-1][1]
    return first if abs(first - start) < _ROUGH else start, last if abs(last - end) < _ROUGH else end


def keep_out_of_pauses(window: Window, words: Sequence[Word]) -> tuple[Word, ...]:
    """`words`, each cut back to one side of any pause that it takes in. One in no speech at all may be sung."""
    spoken = [(start / SAMPLE_RATE, end / SAMPLE_RATE) for start, end in phrases(window.stretches or (), _PAUSE, 0)]
    kept = []
    for word in words:
        sides = [(max(start, word.start), min(end, word.end)) for start, end in spoken]
        if sides := [(start, end) for start, end in sides if start < end]:
            # The detector is late to fall silent, so the later side counts for more.
            start, end = max(sides, key=lambda side: side[1] - side[0] + 2 * _FRINGE * (side == sides[-1]))
            start = max(word.start, round(start - _FRINGE, 2))
            word = replace(word, start=start, end=min(word.end, round(end + _FRINGE, 2)))
        kept.append(word)
    return tuple(kept)


def _surest(window: Window) -> list[Stretch]:
    return [each for each in window.stretches or () if each.sure and each.confidence >= _CONFIDENT]
