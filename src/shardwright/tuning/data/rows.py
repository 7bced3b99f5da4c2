"""What the readers give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

# A row's number, and either its fields by role or the reason why it has none. Fields are text, except that Parquet's
# audio may be `Embedded`, and subtitles give `cues`.
RawRow: TypeAlias = tuple[int, dict[str, Any] | str]


class Nested(str):
    """A cell that was a list or an object, in JSON."""


class Listed(Protocol):
    """A row, which knows where it stands."""

    @property
    def listed_in(self) -> str: ...

    @property
    def row(self) -> int: ...


Row = TypeVar("Row", bound=Listed)


@dataclass(frozen=True)
class Listing(Generic[Row]):
    """The rows of a data set that could be read, in order, and the problems of those that could not.

    Attributes:
        doubts: Why these rows may not be what the user meant. Each names the flag that settles it.
    """

    path: Path
    rows: Sequence[Row]
    problems: Sequence[Problem]
    doubts: Sequence[str] = ()


class Problem(NamedTuple):
    """Why a row cannot be used. Rows are numbered as an editor numbers lines; those of Parquet and cues, from 1."""

    listed_in: str
    row: int
    cause: str

    def __str__(self) -> str:
        return f"{self.listed_in}, row {self.row}: {self.cause}"
