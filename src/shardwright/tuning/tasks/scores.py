"""Figures from each row's result, and whether a change in them is more than chance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.speech.text.error_rates import Edits, Errors, compare

RowResult = dict[str, Any]
Figures = dict[str, Any]

_RESAMPLES = 2000
_TOO_FEW_ROWS = 5


class Change(NamedTuple):
    """An error rate before and after, and the 95% interval of the second less the first."""

    before: float
    after: float
    low: float
    high: float
    rows: int

    @property
    def conclusion(self) -> str:
        """What the interval means, in words. Resampling a few rows says nothing of other rows."""
        if self.rows < _TOO_FEW_ROWS:
            return "too few rows to tell"
        if self.high < 0:
            return "better"
        return "worse" if self.low > 0 else "within noise"

    def __str__(self) -> str:
        points = [f"{100 * rate:+.2f}" for rate in (self.after - self.before, self.low, self.high)]
        return f"{points[0]} points (95% interval {points[1]} to {points[2]}): {self.conclusion}"


def paired_change(before: Sequence[int], after: Sequence[int], sizes: Sequence[int]) -> Change:
    """The change between two models, from each row's errors and size. Both get the same resamples of the rows."""
    gains = np.subtract(after, before)
    lengths = np.asarray(sizes)
    random = np.random.default_rng(0)
    resamples = (random.integers(len(gains), size=len(gains)) for _ in range(_RESAMPLES))
    low, high = np.quantile([gains[rows].sum() / max(lengths[rows].sum(), 1) for rows in resamples], [0.025, 0.975])
    size = max(sum(sizes), 1)
    return Change(sum(before) / size, sum(after) / size, float(low), float(high), len(gains))


def transcript_result(reference: str, hypothesis: str, language: str | None) -> dict[str, int]:
    """One row's errors, as `transcript_figures` takes them."""
    errors, edits = compare(reference, hypothesis, language)
    return errors._asdict() | edits._asdict()


def transcript_figures(results: Sequence[RowResult]) -> Figures:
    """The pooled errors. A result's `detected_language`, if it has one, should be its `spoken_language`."""
    sums = {name: sum(result[name] for result in results) for name in (*Errors._fields, *Edits._fields)}
    total = Errors(*(sums[name] for name in Errors._fields))
    figures = {"wer": total.wer, "cer": total.cer, "raw_wer": sums["raw_word_errors"] / max(sums["raw_words"], 1)}
    if right := [v["detected_language"] == v["spoken_language"] for v in results if v["detected_language"]]:
        figures["language_accuracy"] = sum(right) / len(right)
    return figures | sums


def label_figures(results: Sequence[RowResult]) -> Figures:
    """A classifier's accuracy."""
    errors = sum(result["errors"] for result in results)
    return {"accuracy": 1 - errors / len(results), "errors": errors}


def by_group(
    results: Sequence[RowResult], key: str, figures: Callable[[Sequence[RowResult]], Figures]
) -> dict[str, Figures]:
    """The `figures` of the results with each value of `key`, and their number as `clips`."""
    groups: dict[str, list[RowResult]] = {}
    for result in results:
        if result.get(key):
            groups.setdefault(result[key], []).append(result)
    return {name: figures(group) | {"clips": len(group)} for name, group in groups.items()}
