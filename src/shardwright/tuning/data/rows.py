"""What the readers give."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

# A row's number, and either its fields by role or the reason why it has none. Fields are text, except that Parquet's
# audio may be `Embedded`, and subtitles give `cues`.
Record: TypeAlias = tuple[int, dict[str, Any] | str]


class Listed(Protocol):
    """A row, which knows where it stands."""

    @property
    def listed_in(self) -> str: ...

    @property
    def row(self) -> int: ...


Row = TypeVar("Row", bound=Listed)
Row_co = TypeVar("Row_co", bound=Listed, covariant=True)


class Listing(Protocol[Row_co]):
    """A data set's rows that could be read, and the others' problems."""

    @property
    def path(self) -> Path: ...

    @property
    def rows(self) -> Sequence[Row_co]: ...

    @property
    def problems(self) -> Sequence[Problem]: ...


class Problem(NamedTuple):
    """Why a row cannot be used. Rows are numbered as an editor numbers lines; those of Parquet and cues, from 1."""

    listed_in: str
    row: int
    cause: str

    def __str__(self) -> str:
        return f"{self.listed_in}, row {self.row}: {self.cause}"
