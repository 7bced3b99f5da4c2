"""What a run needs of a task."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from shardwright.tuning.data.rows import Listing, Problem, Row
from shardwright.tuning.tasks.scores import Figures, RowResult

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from shardwright.common.processes import Group
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.layout import Options
    from shardwright.parallel.step.batches import Batch
    from shardwright.tuning.data.checks import OnProgress
    from shardwright.tuning.data.clips import Clip
    from shardwright.tuning.data.uncued import Uncued
    from shardwright.tuning.settings import Settings


Example = TypeVar("Example")
IGNORED = -100


@dataclass(frozen=True)
class Subset(Generic[Row]):
    """The usable rows of one named data set, which only the task looks into."""

    name: str
    rows: list[Row]


@dataclass(frozen=True)
class RunStart(Generic[Row]):
    """What a task is given before the first step. `saved` is what its `begin` returned before a resume."""

    parallel: ParallelModel
    world: Group
    training: Sequence[Subset[Row]]
    held_out: Sequence[Subset[Row]]
    saved: dict[str, Any]


class SampleSeed(NamedTuple):
    """The seed of one training sample. All that is random in it follows from this, so layouts and resumes agree."""

    seed: int
    step: int
    place: int


class Measure(NamedTuple):
    """The figure that models are ranked by, and the fields of a result that give the error rate behind it."""

    figure: str
    title: str
    errors: str
    size: str
    falls: bool = True


class Task(abc.ABC, Generic[Row, Example]):
    """One kind of thing to learn.

    Attributes:
        model_class: The name of the model's class in `transformers`.
        head: The new modules, which train whole even with LoRA.
        learning_rate: The default peak of the schedule.
        hub_tag: What the hub calls such a model.
        measure: The figure that models are ranked by.
    """

    model_class: str
    head: Sequence[str]
    learning_rate: float
    hub_tag: str
    measure: Measure

    def begin(self, start: RunStart[Row]) -> dict[str, Any]:
        """Settle what needs the loaded model, and return what checkpoints must keep of it."""
        return {}

    def blocks(self, row: Row) -> Sequence[Row]:
        """The rows that a checked row is learned as: itself, or the blocks of one that is too long."""
        return (row,)

    @abc.abstractmethod
    def check(self, row: Row) -> None:
        """Raise what is wrong with a row's target."""

    @abc.abstractmethod
    def example(self, row: Row, seed: SampleSeed | None) -> Example:
        """Make a row ready for `batch`. A held-out row has no `seed`, and is not augmented. Threads call this."""

    @abc.abstractmethod
    def batch(self, examples: Sequence[Example]) -> Batch:
        """The model's inputs and `labels`, for any number of examples. All ranks call it in step."""

    def terms(self, batch: Batch) -> int:
        """The weight of a batch's loss in the mean over all held-out rows."""
        return int((batch["labels"] != IGNORED).sum())

    def mean_loss(self, loss: float, rows: int) -> float:
        """The model's `loss` on a batch of so many `rows`, as a mean over its terms."""
        return loss

    @abc.abstractmethod
    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Row]) -> list[RowResult]:
        """The model's result on each row. Collective."""

    @abc.abstractmethod
    def figures(self, results: Sequence[RowResult]) -> Figures:
        """The scores of some rows."""

    @abc.abstractmethod
    def describe(self, folder: Path, trained: bool) -> None:
        """Write what a saved model needs beside its weights and its config."""


class Trainable(NamedTuple):
    """Which parts of a model train: a pattern for the parameters that do not, and one for the linears that get LoRA."""

    frozen: str | None
    adapted: str


@dataclass(frozen=True)
class Dataset(abc.ABC, Generic[Row]):
    """A run's training and held-out rows, not yet checked, with the task and the model config that they call for.

    Attributes:
        unit: What a row is called, in the plural.
        uncued: For each subtitled training recording, its speech without cues.
    """

    config: PreTrainedConfig
    task: Task[Row, Any]
    labelled: bool
    training: Sequence[Listing[Row]]
    held_out: Sequence[Listing[Row]]
    trainable: Trainable
    unit: str
    uncued: Sequence[Uncued] = field(default=(), kw_only=True)

    @abc.abstractmethod
    def problems(self, rows: Sequence[Row], on_progress: OnProgress | None, world: Group) -> list[Problem]:
        """What is wrong with each row. Collective."""

    @abc.abstractmethod
    def digest(self, sets: Sequence[Sequence[Row]], version: int) -> str:
        """A digest of the rows and their order, as a run.json of that `version` has it."""

    @abc.abstractmethod
    def shared(self, held_out: Sequence[Row], training: Sequence[Row]) -> list[bool]:
        """Whether each of the `held_out` rows is among the `training` rows."""

    @abc.abstractmethod
    def doubts(self, settings: Settings) -> list[str]:
        """Why the training rows, taken together, may not teach what the user meant."""

    def recordings(self, rows: Sequence[Row]) -> Sequence[Clip]:
        """The rows whose content lies in files of its own."""
        return ()

    def advise(self, rows: Sequence[Row], options: Options) -> None:
        """Say what would make a run on these rows faster."""
        return None
