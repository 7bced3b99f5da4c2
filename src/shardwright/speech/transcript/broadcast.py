"""Cues within broadcasters' usual limits, broken where the sense is.

Each place where text may be cut has a cost: least after a sentence, then after a clause, then at a pause. The cues are
those of the least cost in all, and so are the lines of each cue.
"""

from __future__ import annotations

import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence

import regex

from shardwright.speech.text.sentences import ABBREVIATION, CLAUSE_END, ends_sentence
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.transcript.pieces import Piece

LINE_WIDTH = 42
LINE_COUNT = 2
SHORTEST_SECONDS = 5 / 6
LONGEST_SECONDS = 7.0
CHARACTERS_PER_SECOND = 20
GAP_SECONDS = 2 / 24  # Two frames of film, and so at least two at any higher rate.

# The cost of a cut.
_AFTER_SENTENCE = 0.0
_AFTER_CLAUSE = 4.0
_AT_PAUSE = 8.0
_AT_SPACE = 12.0
_AFTER_SHORT_WORD = 15.0  # In most languages, articles and prepositions, which belong to what follows.
_AT_LIKELY_WORD = 16.0
_BETWEEN_WORDS_UNSPACED = 22.0
_INSIDE_WORD = 26.0
_BESIDE_PUNCTUATION = 60.0
# The cost of a cue, and of what is wrong with it.
_CUE = 1.0
_SECOND_SENTENCE = 3.0
_FULLNESS = 2.0  # Times the square of the share of the cue that is used, so that even parts are cheapest.
_SCRAP = 6.0
_TOO_BRIEF = 30.0
_TOO_FAST = 2.0
_SILENT_SECOND = 10.0
# Weighs the same square for lines: a clause's end is worth a line half as long as the other, and not much more.
_IMBALANCE = 70.0

_PAUSE_SECONDS = 0.25
_HELD_PAUSE_SECONDS = 1.0
_SCRAP_SIZE = 12
_MOST_PIECES = 200  # In one cue. It bounds the search where the limits are wide and the times all alike.

_CLOSES = regex.compile(r"\s*[\p{Pe}\p{Terminal_Punctuation}»%]+\s*")
_OPENS = regex.compile(r"\s*[\p{Ps}«¿¡]+\s*")
# Japanese phrases end in hiragana and start in another script. A leading vowel starts a Thai or Lao syllable.
_LIKELY_WORD = regex.compile(r"\p{Hiragana}[^\p{Hiragana}]|.\p{Logical_Order_Exception}|[\u200b\u0f0b].")


def columns(text: str) -> int:
    """The room that `text` takes, and the time to read it: a full-width character counts as two."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def broadcast_cues(pieces: Sequence[Piece], limits: CueLimits, indent: int) -> Iterator[list[list[Piece]]]:
    """Cues, as lines of pieces. The first line of each leaves room for a label of `indent` characters."""
    breaker = _LineBreaker(pieces, limits, indent)
    for first, stop in itertools.pairwise(breaker.cue_edges()):
        yield [list(pieces[start:end]) for start, end in itertools.pairwise(breaker.line_edges(first, stop))]


class _LineBreaker:
    """Finds the cheapest breaks in a row of pieces. An edge is the index of the piece after it."""

    def __init__(self, pieces: Sequence[Piece], limits: CueLimits, indent: int) -> None:
        self._pieces = pieces
        self._indent = indent
        self._width = limits.max_line_width or LINE_WIDTH
        self._count = limits.max_line_count or LINE_COUNT
        self._words_per_line = limits.max_words_per_line or math.inf
        measure = len if limits.max_line_width else columns  # A width that the user gave is in characters.
        self._sizes = list(itertools.accumulate((measure(piece.text) for piece in pieces), initial=0))
        self._words = list(itertools.accumulate((piece.starts_word for piece in pieces), initial=0))
        self._cuts = [_AFTER_SENTENCE, *itertools.starmap(_cut_cost, itertools.pairwise(pieces)), _AFTER_SENTENCE]

    def cue_edges(self) -> list[int]:
        """Where the cheapest cues start and end."""
        totals = [0.0] + [math.inf] * len(self._pieces)
        starts = [0] * len(totals)
        for first in range(len(self._pieces)):
            for stop, cost in self._cues_from(first):
                if totals[first] + cost < totals[stop]:
                    totals[stop] = totals[first] + cost
                    starts[stop] = first
        edges = [len(self._pieces)]
        while edges[-1]:
            edges.append(starts[edges[-1]])
        return edges[::-1]

    def line_edges(self, first: int, stop: int) -> list[int]:
        """The cheapest of the ways to set one cue in the fewest lines."""
        best = {first: (0, 0.0, [first])}  # For each edge: the lines up to it, their cost, and their edges.
        for start in range(first, stop):
            lines, total, edges = best[start]
            indent = self._indent if start == first else 0
            for end in range(start + 1, stop + 1):
                if not self._fits(start, end, indent):
                    break
                cost = self._cuts[end] + _IMBALANCE * ((indent + self._size(start, end)) / self._width) ** 2
                way = (lines + 1, total + cost, [*edges, end])
                best[end] = min(way, best.get(end, way))
        return best[stop][2]

    def _cues_from(self, first: int) -> Iterator[tuple[int, float]]:
        """Each edge at which a cue from `first` may end, and that cue's cost."""
        line = first
        lines = 1
        inside = 0.0
        for stop in range(first + 1, min(first + _MOST_PIECES, len(self._pieces)) + 1):
            if stop > first + 1:
                if not self._fits(line, stop, self._indent if lines == 1 else 0):
                    line = stop - 1
                    lines += 1
                if lines > self._count or self._pieces[stop - 1].end - self._pieces[first].start > LONGEST_SECONDS:
                    return
                inside += self._cost_of_no_cut(stop - 1)
            yield stop, inside + self._cue_cost(first, stop) + self._cuts[stop]

    def _cost_of_no_cut(self, edge: int) -> float:
        pause = self._pieces[edge].start - self._pieces[edge - 1].end
        sentence = _SECOND_SENTENCE if self._cuts[edge] == _AFTER_SENTENCE else 0.0
        return sentence + _SILENT_SECOND * max(pause - _HELD_PAUSE_SECONDS, 0)

    def _cue_cost(self, first: int, stop: int) -> float:
        size = self._size(first, stop)
        # A cue may stay up until just before the next one starts.
        room = self._pieces[stop].start - GAP_SECONDS if stop < len(self._pieces) else self._pieces[-1].end
        room -= self._pieces[first].start
        cost = _CUE + _FULLNESS * (size / (self._width * self._count)) ** 2
        if size < _SCRAP_SIZE and not self._cuts[first] == self._cuts[stop] == _AFTER_SENTENCE:
            cost += _SCRAP
        if room < SHORTEST_SECONDS:
            cost += _TOO_BRIEF
        if room * CHARACTERS_PER_SECOND < size:
            cost += _TOO_FAST * (1 - max(room, 0) * CHARACTERS_PER_SECOND / size)
        return cost

    def _size(self, start: int, end: int) -> int:
        leading_space = 1 if self._pieces[start].text.startswith(" ") else 0
        return self._sizes[end] - self._sizes[start] - leading_space

    def _fits(self, start: int, end: int, indent: int) -> bool:
        """Whether these pieces make one line. A single piece has to."""
        words = 1 + self._words[end] - self._words[start + 1]
        return end == start + 1 or (indent + self._size(start, end) <= self._width and words <= self._words_per_line)


def _cut_cost(before: Piece, after: Piece) -> float:
    word = before.text.strip()
    if _CLOSES.fullmatch(after.text) or _OPENS.fullmatch(word):  # French sets them off with spaces.
        return _BESIDE_PUNCTUATION
    abbreviated = ABBREVIATION.fullmatch(word)
    if ends_sentence(word, after.text):
        return _AFTER_SENTENCE
    if CLAUSE_END.search(before.text) and not abbreviated:
        return _AFTER_CLAUSE
    if after.start - before.end >= _PAUSE_SECONDS or after.starts_segment:
        return _AT_PAUSE
    if after.text[0].isspace():
        return _AFTER_SHORT_WORD if abbreviated or (len(word) <= 3 and word.lower() != word.upper()) else _AT_SPACE
    if _LIKELY_WORD.match(word[-1] + after.text[0]):
        return _AT_LIKELY_WORD
    return _BETWEEN_WORDS_UNSPACED if after.starts_word else _INSIDE_WORD
