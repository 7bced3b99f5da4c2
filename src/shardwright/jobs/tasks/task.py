"""What a run needs of a task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from shardwright.jobs.scores import Figures, Verdict

if TYPE_CHECKING:
    from shardwright.training.model import ParallelModel

IGNORED = -100


class DataSet(NamedTuple):
    """The usable rows of one data set, which only the task looks into."""

    name: str
    rows: list[Any]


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


class Task(Protocol):
    """One kind of thing to learn.

    Attributes:
        model_class: The class in `transformers`.
        head: The new modules, which train whole even with LoRA.
        learning_rate: The default peak.
        hub_tag: What the hub calls such a model.
    """

    model_class: ClassVar[str]
    head: ClassVar[Sequence[str]]
    learning_rate: ClassVar[float]
    hub_tag: ClassVar[str]
    measure: ClassVar[Measure]

    def check(self, row: Any) -> None:
        """Raise what is wrong with a row's target."""

    def begin(
        self,
        parallel: ParallelModel,
        share: Callable[[Any], Any],
        training: Sequence[DataSet],
        held_out: Sequence[DataSet],
        saved: dict[str, Any],
    ) -> dict[str, Any]:
        """Settle what takes the model. Returns what a resume gets back as `saved`. `share` gives rank 0's value."""

    def example(self, row: Any, draw: Draw | None) -> Any:
        """One row, ready for `batch`. With no `draw` it is held out, and shown as it is. Threads call this."""

    def batch(self, examples: Sequence[Any]) -> dict[str, Any]:
        """The model's inputs and `labels`, for any number of examples."""

    def judge(self, parallel: ParallelModel, batch: dict[str, Any], rows: Sequence[Any]) -> list[dict[str, Any]]:
        """A verdict on the model's answer for each row. Collective."""

    def figures(self, verdicts: Sequence[Verdict]) -> Figures:
        """The scores of some rows."""

    def describe(self, folder: Path, trained: bool) -> None:
        """Write what a saved model needs beside its weights and its config."""
