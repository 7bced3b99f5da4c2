"""Scoring the held-out rows, and what a run remembers of its scores."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright.common.processes import Group
from shardwright.parallel.api.model import ParallelModel
from shardwright.tuning.data.rows import Row
from shardwright.tuning.run.batches import load_ahead
from shardwright.tuning.run.prepare import Job
from shardwright.tuning.tasks.adapters import silenced
from shardwright.tuning.tasks.scores import RowResult, by_group
from shardwright.tuning.tasks.task import Example, Subset, Task


@dataclass(frozen=True)
class Score:
    """The model's held-out score after `step`.

    Attributes:
        figures: The figures by their names in metrics.jsonl, less the prefix.
        rank: The error rate of the task's measure, and the loss to break ties. Lower is better.
        errors: Each row's errors, which are counted out of `sizes`. Both are emptied once no summary needs them.
    """

    step: int
    figures: dict[str, float]
    rank: tuple[float, float]
    errors: list[int]
    sizes: list[int]


@dataclass
class History:
    """A run's scores on the rows that `digest` identifies. It is saved in each checkpoint.

    Attributes:
        bests: The steps that were each the best so far, and so got a checkpoint from --keep-best.
    """

    digest: str
    scores: list[Score] = field(default_factory=list)
    bests: list[int] = field(default_factory=list)

    @classmethod
    def restored(cls, saved: dict[str, Any] | None, digest: str, keep_best: bool) -> History:
        """The history in `saved` if it is about the same rows, or else an empty one."""
        if saved is None or saved["digest"] != digest:
            return cls(digest)
        return cls(digest, [Score(**score) for score in saved["scores"]], saved["bests"] if keep_best else [])

    def at(self, step: int) -> Score | None:
        """The score after `step`, if it has one."""
        return next((score for score in reversed(self.scores) if score.step == step), None)

    def add(self, score: Score) -> None:
        """Add the newest score. Only the first and the best of the older ones keep their rows' errors."""
        needed = {self.scores[0].step, *self.bests[-1:]} if self.scores else set()
        self.scores = [s if s.step in needed else dataclasses.replace(s, errors=[], sizes=[]) for s in self.scores]
        self.scores.append(score)

    def keep_if_best(self, step: int) -> bool:
        """Whether `step` has a score that beats every step kept so far. If so, it is now the best."""
        score = self.at(step)
        best = self.at(self.bests[-1]) if self.bests else None
        if score is None or (best is not None and score.rank >= best.rank):
            return False
        self.bests.append(step)
        return True

    @property
    def stale(self) -> int:
        """The number of scores since the last one that improved on all before it."""
        ranks = [score.rank for score in self.scores]
        return len(ranks) - 1 - ranks.index(min(ranks)) if ranks else 0


def evaluate_sets(
    task: Task[Row, Example],
    sets: Sequence[Subset[Row]],
    parallel: ParallelModel,
    world: Group,
    size: int,
    workers: int,
    interrupted: Callable[[int], object],
) -> tuple[float, list[RowResult]] | None:
    """The mean loss and each row's result. None if `interrupted`, which is told the rows so far. Collective."""
    rows = [row for data in sets for row in data.rows]
    order = ((None, rows[start : start + size]) for start in range(0, len(rows), size))
    losses = []
    terms = []
    by_place: dict[int, RowResult] = {}
    parallel.eval()
    batches = load_ahead(task, order, 0, parallel.dp_rank, parallel.dp_size, workers)
    # transformers warns of how `generate` is called, which no user can change.
    with contextlib.closing(batches), silenced(logging.getLogger("transformers")):
        for number, batch in enumerate(batches):
            if interrupted(number * size):
                return None
            losses.append(task.mean_loss(float(parallel.loss(batch.inputs)), len(batch.all_rows)))
            terms.append(task.terms(batch.inputs))
            # A rank with no rows still has to take part, so it evaluates one that is not its own.
            own = batch.rows or batch.all_rows[:1]
            all_have_rows = len(batch.all_rows) >= parallel.dp_size
            inputs = batch.inputs if all_have_rows else task.batch([task.example(own[0], None)])
            places = range(number * size + parallel.dp_rank, number * size + len(batch.all_rows), parallel.dp_size)
            by_place.update(zip(places, task.evaluate(parallel, inputs, own), strict=False))
    shares = dict(world.all_gather_object((parallel.dp_rank, (terms, by_place)))).values()
    terms = [sum(counts) for counts in zip(*(counts for counts, _ in shares), strict=True)]
    by_place = {place: result for _, share in shares for place, result in share.items()}
    names = (data.name for data in sets for _ in data.rows)
    loss = sum(mean * count for mean, count in zip(losses, terms, strict=True)) / sum(terms)
    return loss, [by_place[place] | {"set": name} for place, name in enumerate(names)]


def score(job: Job, parallel: ParallelModel, world: Group, step: int, interrupted: Callable[[], int]) -> Score | None:
    """The loss and the task's figures, in all and for each set and language. None if `interrupted`. Collective."""
    task = job.task
    settings = job.settings
    found = evaluate_sets(
        task, job.held_out, parallel, world, settings.batch_size, settings.workers, lambda _: interrupted()
    )
    if found is None:
        return None
    loss, results = found
    figures = {"loss": loss, **task.figures(results)}
    for key, prefix in (("set", "set"), ("spoken_language", "language")):
        groups = by_group(results, key, task.figures)
        if len(groups) < 2:
            continue
        for name, own_figures in groups.items():
            shown = (figure for figure in (task.measure.figure, "language_accuracy") if figure in own_figures)
            figures |= {f"{prefix}/{name}/{figure}": own_figures[figure] for figure in shown}
    errors = [result[task.measure.errors] for result in results]
    sizes = [result[task.measure.size] for result in results]
    rank = (sum(errors) / max(sum(sizes), 1), loss) if math.isfinite(loss) else (math.inf, math.inf)
    return Score(step, figures, rank, errors, sizes)
