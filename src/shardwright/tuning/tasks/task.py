"""What a run needs of a task."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from shardwright.tuning.data.rows import Listing, Problem, Row
from shardwright.tuning.tasks.scores import Figures, Verdict

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from shardwright.common.processes import Group
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.layout import Options
    from shardwright.parallel.step.batches import Batch
    from shardwright.tuning.data.checks import OnProgress
    from shardwright.tuning.data.clips import Clip


T = TypeVar("T")
Example = TypeVar("Example")
IGNORED = -100


@dataclass(frozen=True)
class DataSet(Generic[Row]):
    """The usable rows of one data set, which only the task looks into."""

    name: str
    rows: list[Row]


class Draw(NamedTuple):
    """One showing of a row in training. All chance follows from it, so layouts and resumes agree."""

    seed: int
    step: int
    place: int


class Measure(NamedTuple):
    """The figure that models are ranked by, and the fields of a verdict that give the error rate behind it."""

    figure: str
    title: str
    errors: str
    size: str
    falls: bool = True


class Broadcast(Protocol):
    """Gives every rank the value that rank 0 passes."""

    def __call__(self, value: T, /) -> T: ...


class Task(Protocol[Row, Example]):
    """One kind of thing to learn."""

    @property
    def model_class(self) -> str:
        """The class in `transformers`."""

    @property
    def head(self) -> Sequence[str]:
        """The new modules, which train whole even with LoRA."""

    @property
    def learning_rate(self) -> float:
        """The default peak."""

    @property
    def hub_tag(self) -> str:
        """What the hub calls such a model."""

    @property
    def measure(self) -> Measure:
        """What models are ranked by."""

    def check(self, row: Row) -> None:
        """Raise what is wrong with a row's target."""

    def begin(
        self,
        parallel: ParallelModel,
        share: Broadcast,
        training: Sequence[DataSet[Row]],
        held_out: Sequence[DataSet[Row]],
        saved: dict[str, Any],
    ) -> dict[str, Any]:
        """Settle what takes the model. Returns what a resume gets back as `saved`."""

    def example(self, row: Row, draw: Draw | None) -> Example:
        """One row, ready for `batch`. With no `draw` it is held out, and shown as it is. Threads call this."""

    def batch(self, examples: Sequence[Example]) -> Batch:
        """The model's inputs and `labels`, for any number of examples."""

    def judge(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Row]) -> list[Verdict]:
        """A verdict on the model's answer for each row. Collective."""

    def figures(self, verdicts: Sequence[Verdict]) -> Figures:
        """The scores of some rows."""

    def describe(self, folder: Path, trained: bool) -> None:
        """Write what a saved model needs beside its weights and its config."""


class Trainable(NamedTuple):
    """Which parts of a model train: a pattern for the parameters that do not, and one for the linears that get LoRA."""

    frozen: str | None
    adapted: str


@dataclass(frozen=True)
class Subject(abc.ABC, Generic[Row]):
    """What a run learns, and from which rows, be they recordings or texts. The rows are yet to be checked.

    Attributes:
        unit: What a row is called, in the plural.
    """

    config: PreTrainedConfig
    task: Task[Row, Any]
    labelled: bool
    training: Sequence[Listing[Row]]
    held_out: Sequence[Listing[Row]]
    trainable: Trainable
    unit: str

    @abc.abstractmethod
    def problems(self, rows: Sequence[Row], on_progress: OnProgress | None, world: Group) -> list[Problem]:
        """What is wrong with each row. Collective."""

    @abc.abstractmethod
    def digest(self, sets: Sequence[Sequence[Row]]) -> str:
        """Of the rows and their order."""

    @abc.abstractmethod
    def identity(self, row: Row) -> object:
        """Equal for two rows that the model cannot tell apart."""

    def recordings(self, rows: Sequence[Row]) -> Sequence[Clip]:
        """The rows whose content lies in files of its own."""
        return ()

    def advise(self, rows: Sequence[Row], options: Options) -> None:
        """Say what would make a run on these rows faster."""
        return None
