"""The best path through words' letters and the gaps between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np


def best_spans(letters: np.ndarray, gaps: np.ndarray, lengths: Sequence[int]) -> list[tuple[float, float]]:
    """The frames at which each word starts and ends, on the path with the highest sum of scores.

    Args:
        letters: The scores `[letters, frames]` of all words' letters. Each takes at least a frame, or a part of one
            if there are more letters than frames.
        gaps: The scores `[words + 1, frames]` of what comes before each word and after the last. It may be empty.
        lengths: Each word's number of letters.
    """
    firsts = list(itertools.accumulate(lengths, initial=0))
    gap_rows = np.add(firsts, range(len(firsts)))
    is_gap = np.isin(range(len(letters) + len(gaps)), gap_rows).tolist()
    parts = -(-len(letters) // letters.shape[1])
    scores = np.insert(letters, firsts, gaps, axis=0).repeat(parts, 1)
    # The sums of each row's scores up to each frame. In place, they become the worth of entering the row there.
    entries = np.zeros((len(scores), scores.shape[1] + 1))
    np.cumsum(scores, 1, out=entries[:, 1:])
    best = np.full(entries.shape[1], -np.inf)
    best[0] = 0
    for row, may_be_empty in zip(entries, is_gap, strict=True):
        entering = best - row
        staying = np.maximum.accumulate(entering)
        best = row + (staying if may_be_empty else np.concatenate([[-np.inf], staying[:-1]]))
        row[:] = entering
    onsets = [scores.shape[1]]
    for row, may_be_empty in zip(entries[::-1], is_gap[::-1], strict=True):
        onsets.append(int(row[: onsets[-1] + may_be_empty].argmax()))
    onsets.reverse()
    return [(onsets[before + 1] / parts, onsets[after] / parts) for before, after in itertools.pairwise(gap_rows)]
