"""Which rows each step sees, and loading them. Both follow from the seed and the step alone, under any layout."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

import numpy as np

from shardwright.tuning.data.rows import Row
from shardwright.tuning.tasks.task import Example, SampleSeed, Task

if TYPE_CHECKING:
    from shardwright.parallel.step.batches import Batch

_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class StepBatch(Generic[Row]):
    """This data-parallel rank's rows and the model's inputs for them, and the rows of all ranks."""

    rows: Sequence[Row]
    inputs: Batch
    all_rows: Sequence[Row]


class RowOrder(Generic[Row]):
    """The rows of each step.

    Without `weights` the sets are one, and each epoch is a new permutation of it. With them, each set is drawn from
    in its share, in permutations of its own, and an epoch is one pass over the first set.
    """

    def __init__(self, sets: Sequence[Sequence[Row]], weights: Sequence[float], batch_size: int, seed: int) -> None:
        self._sets = sets if weights else [[row for rows in sets for row in rows]]
        self._weights = weights
        self._batch_size = batch_size
        self._permutation = functools.lru_cache(2 * len(self._sets))(functools.partial(_permutation, seed))
        share = weights[0] / sum(weights) if weights else 1
        self.steps_per_epoch = math.ceil(round(len(self._sets[0]) / share / batch_size, 9))

    def rows(self, step: int) -> list[Row]:
        """The global batch of `step`, counted from 1. Without weights, an epoch's last may be short."""
        if not self._weights:
            (rows,) = self._sets
            epoch, batch = divmod(step - 1, self.steps_per_epoch)
            start = batch * self._batch_size
            return [rows[index] for index in self._permutation(len(rows), epoch)[start : start + self._batch_size]]
        drawn = zip(self._sets, self._drawn(step - 1), self._drawn(step), strict=True)
        return [
            rows[self._permutation(len(rows), place // len(rows), number + 1)[place % len(rows)]]
            for number, (rows, start, stop) in enumerate(drawn)
            for place in range(start, stop)
        ]

    def _drawn(self, steps: int) -> list[int]:
        """How many rows each set has given after `steps`. No count ever falls, and each keeps to its share."""
        counts = []
        left = steps * self._batch_size
        for number, weight in enumerate(self._weights):
            counts.append(math.floor(left * (weight / sum(self._weights[number:])) + 0.5))
            left -= counts[-1]
        return counts


def _permutation(seed: int, count: int, *stream: int) -> np.ndarray:
    return np.random.default_rng([seed, *stream]).permutation(count)


def load_ahead(
    task: Task[Row, Example],
    batches: Iterable[tuple[int | None, Sequence[Row]]],
    seed: int,
    dp_rank: int,
    dp_size: int,
    workers: int,
) -> Generator[StepBatch[Row], None, None]:
    """This rank's share of each batch, made by `workers` while earlier ones train.

    Each of `batches` is a step, or None if it is held out, and its rows. The workers are threads: decoding and the
    transform release the interpreter's lock, and a thread needs no shared memory and cannot outlive its rank.
    """
    queue: collections.deque[tuple[Sequence[Row], list[Future[Example]]]] = collections.deque()

    def oldest() -> StepBatch[Row]:
        rows, examples = queue.popleft()
        return StepBatch(rows[dp_rank::dp_size], task.batch([example.result() for example in examples]), rows)

    pool = ThreadPoolExecutor(workers, thread_name_prefix="loader")
    try:
        for step, rows in batches:
            examples = []
            for place in range(dp_rank, len(rows), dp_size):
                sample_seed = None if step is None else SampleSeed(seed, step, place)
                examples.append(pool.submit(task.example, rows[place], sample_seed))
            queue.append((rows, examples))
            if len(queue) > _BATCHES_AHEAD:
                yield oldest()
        while queue:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
