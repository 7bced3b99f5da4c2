"""Dynamic time warping (DTW)."""

from __future__ import annotations

import numpy as np


def dtw_onsets(costs: np.ndarray) -> list[int]:
    """Where the cheapest path between the corners of `costs` enters each row."""
    rows, columns = costs.shape
    total = np.full((rows + 1, columns + 1), np.inf)
    total[0, 0] = 0
    for row, running in enumerate(costs.cumsum(axis=1)):
        # A path enters the row at some column and then runs right, so the best entry so far is a running minimum.
        entry = np.minimum(total[row, :-1], total[row, 1:]) - (running - costs[row])
        total[row + 1, 1:] = running + np.minimum.accumulate(entry)
    first = [0] * rows
    row = rows
    column = columns
    while row > 1 and column > 1:
        first[row - 1] = column - 1
        diagonal = total[row - 1, column - 1]
        above = total[row - 1, column]
        left = total[row, column - 1]
        if diagonal < min(above, left):
            row = row - 1
            column = column - 1
        elif above < left:
            row -= 1
        else:
            column -= 1
    first[row - 1] = 0
    return first
