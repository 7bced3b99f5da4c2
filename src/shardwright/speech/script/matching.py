"""Which words of a text are which of those that were heard.

Long runs of equal words cut the two into pieces. Within a piece, a gap costs the same however long it
is, so that a passage which one side lacks is left out whole, and takes no word from its neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz, process
from rapidfuzz.distance import LCSseq

Pair = tuple[int, int]
"""The index of a word in the text, and of the same word among those that were heard."""

_GRAM = 3
_SURE_RUN = 8  # Words.
_NEARBY = 200  # A run that comes again within so many words is a refrain, and may be matched with the wrong one.
_LONGEST_PIECE = 1000  # Past so many words, even a refrain is cut.
_MOST_CELLS = 4_000_000  # A larger piece has thousands of words on each side, and no sure run: they are unrelated.
_ALIKE = 70  # The per cent of their letters that two spellings of a word share.
_ALIKE_TEXTS = 55  # And two versions of a sentence. Unrelated ones share about 40.
_LEAST_SHARED = 0.3  # Of the shorter side's words.
# In points, of which a match earns from 13 to 30, by its length.
_SLIP = 12  # What it costs to add, drop or change one word.
_GAP = 55  # What it costs to leave out any number.
_AT_BREAK = 15  # What that costs less, for each of its ends that lies between two sentences of the text.
_AT_PAUSE = 3  # And between two that were heard.
_NEVER = -(1 << 29)
_FAR = 8  # Words. With so many left out on both sides, a run of under `_GRAM` is chance.


class Side(NamedTuple):
    """Words by their keys. `breaks` says whether a sentence or a line ends before each, and after the last."""

    keys: Sequence[str]
    breaks: Sequence[bool]

    def part(self, start: int, end: int) -> Side:
        return Side(self.keys[start:end], self.breaks[start : end + 1])


def match(text: Side, heard: Side) -> list[Pair]:
    """The pairs, rising on both sides."""
    cuts = [(0, 0), *_sure_cuts(text.keys, heard.keys), (len(text.keys), len(heard.keys))]
    pairs = [
        (first + row, start + column)
        for (first, start), (last, end) in itertools.pairwise(cuts)
        for row, column in _best_pairs(text.part(first, last), heard.part(start, end))
    ]
    return _without_chance(pairs, text, heard)


def are_related(text: Side, heard: Side, pairs: Sequence[Pair]) -> bool:
    """Whether one says at least a part of the other. A few words may all be misheard, and still be spelled alike."""
    sizes = (len(text.keys), len(heard.keys))
    if max(sizes) <= 2 * _FAR and fuzz.ratio("".join(text.keys), "".join(heard.keys)) >= _ALIKE_TEXTS:
        return True
    return len(pairs) >= max(_LEAST_SHARED * min(sizes), 1)


def _sure_cuts(text: Sequence[str], heard: Sequence[str]) -> Iterator[Pair]:
    """Places well within the long runs that both have, at which each side can be cut."""
    numbers: dict[tuple[str, ...], int] = {}
    grams = [
        [numbers.setdefault(tuple(side[at : at + _GRAM]), len(numbers)) for at in range(len(side) - _GRAM + 1)]
        for side in (text, heard)
    ]
    last = 0
    for block in LCSseq.editops(*grams).as_matching_blocks():
        words = block.size + _GRAM - 1
        for offset in range(_SURE_RUN // 2, words - _SURE_RUN // 2 + 1, 4 * _SURE_RUN):
            at = block.a + offset
            if at - last > _LONGEST_PIECE or grams[0][max(at - _NEARBY, 0) : at + _NEARBY].count(grams[0][at]) == 1:
                last = at
                yield at, block.b + offset


def _best_pairs(text: Side, heard: Side) -> list[Pair]:
    if not 0 < len(text.keys) * len(heard.keys) <= _MOST_CELLS:
        return []
    return _Table(text, heard).trace_back()


class _Table:
    """The best scores of the first words of each side: if they end word by word, and if they end within a gap."""

    def __init__(self, text: Side, heard: Side) -> None:
        alike = process.cdist(text.keys, heard.keys, scorer=fuzz.ratio, score_cutoff=_ALIKE, dtype=np.int32)
        worth = np.array([10 + 10 * min(len(key), 6) // 3 for key in text.keys], np.int32)
        self._gains = np.where(alike, alike * worth[:, None] // 100, -_SLIP)
        self._text_breaks = np.multiply(text.breaks, _AT_BREAK)
        self._heard_breaks = np.multiply(heard.breaks, _AT_PAUSE)
        self._stepping = np.full((len(text.breaks), len(heard.breaks)), _NEVER, np.int32)
        self._skipping = self._stepping.copy()
        slips = _SLIP * np.arange(len(heard.breaks))
        for row, scores in enumerate(self._stepping):
            if row:
                scores[:] = self._stepping[row - 1] - _SLIP
                scores[1:] = np.maximum(scores[1:], self._best(row - 1)[:-1] + self._gains[row - 1])
            else:
                scores[0] = 0
            scores[:] = np.maximum.accumulate(scores + slips) - slips
            self._skipping[row] = np.maximum.accumulate(np.maximum(self._opened(row), self._skipping[max(row - 1, 0)]))

    def trace_back(self) -> list[Pair]:
        pairs = []
        row, column = self._gains.shape
        score = self._best(row)[column]
        while row and column:
            if score > self._stepping[row, column]:
                skipped = self._skipping[row, column]
                row = int(np.searchsorted(self._skipping[: row + 1, column], skipped))
                column = int(np.argmax(self._opened(row)[: column + 1] == skipped))
                score = self._stepping[row, column]
            elif score == self._best(row - 1)[column - 1] + (gain := self._gains[row - 1, column - 1]):
                row -= 1
                column -= 1
                score -= gain
                if gain > 0:
                    pairs.append((row, column))
            else:
                score += _SLIP
                if score == self._stepping[row - 1, column]:
                    row -= 1
                else:
                    column -= 1
        return pairs[::-1]

    def _opened(self, row: int) -> np.ndarray:
        return self._stepping[row] + self._heard_breaks + self._text_breaks[row] - _GAP

    def _best(self, row: int) -> np.ndarray:
        return np.maximum(self._stepping[row], self._skipping[row] + self._heard_breaks + self._text_breaks[row])


def _without_chance(pairs: list[Pair], text: Side, heard: Side) -> list[Pair]:
    """A word or two, far from all other matches, count only if they are a whole sentence."""
    if min(len(text.keys), len(heard.keys)) < 2 * _GRAM:
        return pairs
    groups: list[list[Pair]] = []
    for pair in pairs:
        if groups and not _is_far(groups[-1][-1], pair):
            groups[-1].append(pair)
        else:
            groups.append([pair])

    def counts(group: list[Pair]) -> bool:
        first = group[0][0]
        return len(group) >= _GRAM or (text.breaks[first] and text.breaks[first + len(group)])

    return list(itertools.chain(*filter(counts, groups)))


def _is_far(one: Pair, other: Pair) -> bool:
    return max(other[0] - one[0], other[1] - one[1]) > _FAR
