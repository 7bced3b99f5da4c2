"""Learning to judge a text or a pair of them: by a class, by several labels, or by scores."""

from __future__ import annotations

import abc
import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from shardwright.tuning.data.checks import class_of
from shardwright.tuning.data.labels import ONE, SCORES, SEVERAL, LabelFormat
from shardwright.tuning.data.texts import Text
from shardwright.tuning.tasks.scores import Figures, RowResult, label_figures
from shardwright.tuning.tasks.task import Measure, RunStart, SampleSeed
from shardwright.tuning.tasks.text_tasks import PARTS, TextTask
from shardwright.tuning.tasks.tokens import TextExample, padded

if TYPE_CHECKING:
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.step.batches import Batch


@dataclass
class LabelTask(TextTask):
    """A task for a classifier, whose outputs have the numbers in `classes`."""

    learning_rate = 5e-5
    hub_tag = "text-classification"

    classes: dict[str, int]
    format: LabelFormat

    def example(self, row: Text, seed: SampleSeed | None) -> TextExample:
        if row.pair is None:
            return TextExample(self.tokens.encode(row.text or ""), self._wanted(row))
        ids, types = self.tokens.pair(row.text or "", row.pair)
        return TextExample(ids, self._wanted(row), types)

    def _wanted(self, row: Text) -> Any:
        return self.format.values(row.label or "", list(self.classes))

    def batch(self, examples: Sequence[TextExample]) -> Batch:
        batch = self.tokens.inputs([example.ids for example in examples])
        if any(example.types for example in examples):
            batch["token_type_ids"] = padded([each.types or [0] * len(each.ids) for each in examples], 0)
        return batch | {"labels": torch.tensor([example.labels for example in examples])}

    def terms(self, batch: Batch) -> int:
        return len(batch["labels"])  # A score of -100 counts like any other.

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Text]) -> list[RowResult]:
        logits = parallel(**{name: value for name, value in batch.items() if name != "labels"}).logits.float().cpu()
        return [self._result(row, own) for row, own in zip(rows, logits, strict=True)]

    @abc.abstractmethod
    def _result(self, row: Text, logits: Tensor) -> RowResult: ...


@dataclass
class OneLabel(LabelTask):
    """The task of choosing each row's class."""

    measure = Measure("accuracy", "Accuracy", "errors", "rows", falls=False)

    def _wanted(self, row: Text) -> int:
        return class_of(row, self.classes)

    def _result(self, row: Text, logits: Tensor) -> RowResult:
        name = list(self.classes)[int(logits.argmax())]
        return {"reference": row.label, "hypothesis": name, "errors": int(name != row.label), "rows": 1}

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return label_figures(results)


@dataclass
class SeveralLabels(LabelTask):
    """The task of saying, for each label, whether a row has it."""

    measure = Measure("f1", "F1", "errors", "parts", falls=False)

    def _result(self, row: Text, logits: Tensor) -> RowResult:
        wanted = [name for name, value in zip(self.classes, self._wanted(row), strict=True) if value]
        found = [name for name, logit in zip(self.classes, logits.tolist(), strict=True) if logit > 0]
        f1 = _f1(len(set(wanted) & set(found)), len(wanted) + len(found))
        return {"reference": wanted, "hypothesis": found, "errors": round(PARTS * (1 - f1)), "parts": PARTS}

    def figures(self, results: Sequence[RowResult]) -> Figures:
        right = collections.Counter[str]()
        named = collections.Counter[str]()
        for result in results:
            right.update(set(result["reference"]) & set(result["hypothesis"]))
            named.update(result["reference"] + result["hypothesis"])
        return {
            "f1": 1 - sum(result["errors"] for result in results) / (PARTS * len(results)),
            "micro_f1": _f1(right.total(), named.total()),
            "macro_f1": float(np.mean([_f1(right[name], count) for name, count in named.items()] or [1])),
            "accuracy": sum(result["reference"] == result["hypothesis"] for result in results) / len(results),
        }


def _f1(right: int, named: int) -> float:
    """The F-score of `right` labels, if the reference and the hypothesis together have `named`."""
    return 2 * right / named if named else 1.0


@dataclass
class Scores(LabelTask):
    """The task of predicting each row's numbers. A row's error is squared, in parts of the held-out `variances`."""

    measure = Measure("r2", "R²", "errors", "parts", falls=False)

    variances: np.ndarray = field(default_factory=lambda: np.ones(1))

    def begin(self, start: RunStart[Text]) -> dict[str, Any]:
        if held_out := [self._wanted(row) for data in start.held_out for row in data.rows]:
            self.variances = _variances(np.array(held_out))
        return super().begin(start)

    def _result(self, row: Text, logits: Tensor) -> RowResult:
        wanted = self._wanted(row)
        found = logits.tolist()
        errors = PARTS * float(np.mean(np.subtract(found, wanted) ** 2 / self.variances))
        if len(wanted) == 1:
            return {"reference": wanted[0], "hypothesis": found[0], "errors": errors, "parts": PARTS}
        return {"reference": wanted, "hypothesis": found, "errors": errors, "parts": PARTS}

    def figures(self, results: Sequence[RowResult]) -> Figures:
        wanted = np.array([result["reference"] for result in results]).reshape(len(results), -1)
        found = np.array([result["hypothesis"] for result in results]).reshape(len(results), -1)
        squares = (found - wanted) ** 2
        figures = {"r2": 1 - np.mean(squares / _variances(wanted)), "mse": squares.mean()}
        figures["mae"] = np.abs(found - wanted).mean()
        if np.ptp(wanted, axis=0).all() and np.ptp(found, axis=0).all():  # Constants have no correlation.
            columns = list(zip(wanted.T, found.T, strict=True))
            figures["pearson"] = np.mean([np.corrcoef(one, other)[0, 1] for one, other in columns])
            figures["spearman"] = np.mean([np.corrcoef(_ranks(one), _ranks(other))[0, 1] for one, other in columns])
        return {name: float(value) for name, value in figures.items()}


def _variances(scores: np.ndarray) -> np.ndarray:
    """Each column's variance, or 1 where all its scores are equal."""
    return np.where(np.ptp(scores, axis=0) > 0, scores.var(axis=0), 1)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank. Equal values share the mean of theirs."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


TASKS: dict[str, Any] = {ONE: OneLabel, SEVERAL: SeveralLabels, SCORES: Scores}
