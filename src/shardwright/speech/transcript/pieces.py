"""A segment as the timed pieces of text that subtitle lines are made of."""

from __future__ import annotations

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.speech.text import graphemes
from shardwright.speech.transcript.edits import lacks_space, with_fitting_words
from shardwright.speech.transcript.segment import Segment

# Without word timestamps, each ideograph or kana counts as a word.
_UNTIMED_WORD = re.compile(" ?[^ ][^ \u3041-\u30fa\u4e00-\u9fff]*")


@dataclass(frozen=True)
class Piece:
    """Text that stays on one line, with the space before it: a word, or a part of one in an unspaced script."""

    text: str
    start: float
    end: float
    starts_word: bool
    starts_segment: bool
    starts_line: bool = False


class _Span(NamedTuple):
    text: str
    start: float
    end: float


def one_line(text: str) -> str:
    """`text` with each run of spaces, line breaks and control characters as one space, and none at its ends."""
    return flatten(text).strip(" ")


def word_pieces(segment: Segment, width: float) -> list[Piece]:
    """The segment's words. One that is wider than `width` is cut wherever its script lets a line end."""
    words = _Words(segment)
    breaks = graphemes.line_breaks(words.text)
    # A model may time the parts of a word, such as "l" and "'avant", so not every start is a place to cut.
    cuts = words.starts & breaks
    for start, end in itertools.pairwise([0, *sorted(cuts), len(words.text)]):
        if len(words.text[start:end].strip(" ")) > width:
            cuts |= breaks.intersection(range(start, end))
    return words.cut(cuts, width)


def smallest_pieces(segment: Segment, width: float) -> list[Piece]:
    """The segment, cut wherever a line may end."""
    words = _Words(segment)
    return words.cut(graphemes.line_breaks(words.text), width)


class _Words:
    """A segment's text, with a time for each offset in it."""

    def __init__(self, segment: Segment) -> None:
        self._spans = _spaced(_spans(segment))
        self._offsets = list(itertools.accumulate((len(span.text) for span in self._spans), initial=0))
        self.text = "".join(span.text for span in self._spans)
        self.starts = set(self._offsets[:-1])
        lines = [one_line(line) for line in segment.text.split("\n")]
        self._line_ends = set(itertools.accumulate(len(line.replace(" ", "")) for line in lines))

    def cut(self, cuts: set[int], width: float) -> list[Piece]:
        """The pieces between `cuts`. None is blank, and none of an unspaced script is too wide if it can be helped."""
        edges = [0]
        for cut in sorted(cuts | set(self._forced(cuts, width))):
            if self.text[edges[-1] : cut].strip() and cut < len(self.text.rstrip()):
                edges.append(cut)
        return [self._piece(start, end) for start, end in itertools.pairwise([*edges, len(self.text)])]

    def _forced(self, cuts: set[int], width: float) -> Iterator[int]:
        """Where punctuation makes a piece too wide, the width comes before keeping it with its text."""
        for start, end in itertools.pairwise([0, *sorted(cuts), len(self.text)]):
            text = self.text[start:end]
            if len(text.strip(" ")) > width and graphemes.is_unspaced(text):
                yield from (start + offset for offset in graphemes.boundaries(text))

    def _piece(self, start: int, end: int) -> Piece:
        return Piece(
            text=self.text[start:end],
            start=self._time(start, bisect.bisect_right(self._offsets, start) - 1),
            end=self._time(end, bisect.bisect_left(self._offsets, end) - 1),
            starts_word=start in self.starts or self.text[start] == " ",
            starts_segment=start == 0,
            starts_line=start - self.text.count(" ", 0, start) in self._line_ends,
        )

    def _time(self, offset: int, index: int) -> float:
        span = self._spans[index]
        share = (offset - self._offsets[index]) / len(span.text)
        return span.end if share == 1 else span.start + share * (span.end - span.start)


def _spans(segment: Segment) -> list[_Span]:
    """The segment's words. If it has none, they share its time by their lengths."""
    spans = []
    blank = ""
    for word in with_fitting_words(segment).words or ():
        text = flatten(blank + word.word)
        blank = "" if text.strip() else text
        if text.strip():
            spans.append(_Span(text.rstrip(" "), word.start, word.end))
            blank = " " if text.endswith(" ") else ""
    text = flatten(segment.text).rstrip(" ")
    if "".join(span.text for span in spans).split() == text.split():
        return spans
    pace = (segment.end - segment.start) / len(text)
    spans = [
        _Span(match.group(), segment.start + pace * match.start(), segment.start + pace * match.end())
        for match in _UNTIMED_WORD.finditer(text)
    ]
    return [*spans[:-1], spans[-1]._replace(end=segment.end)]


def _spaced(spans: list[_Span]) -> list[_Span]:
    if not spans or not lacks_space("".join(span.text for span in spans)):
        return spans
    return [spans[0]._replace(text=f" {spans[0].text}"), *spans[1:]]


def flatten(text: str) -> str:
    """`text` with each run of spaces, line breaks and control characters as one space."""
    breaks = {"Cc", "Zl", "Zp"}
    return re.sub(" +", " ", "".join(" " if unicodedata.category(char) in breaks else char for char in text))
