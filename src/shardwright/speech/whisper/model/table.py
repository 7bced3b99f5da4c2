"""State that has a row for each slot of a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T", bound="Table")


@dataclass(frozen=True)
class Table:
    """A dataclass of tensors whose first dimension is the slot. They change in place, so a CUDA graph can use them."""

    def __getitem__(self: T, slots: int | slice) -> T:
        """Views of some slots."""
        return type(self)(**{name: column[slots] for name, column in vars(self).items()})

    def copy_(self: T, source: T) -> None:
        """Take the values of `source`, which has as many slots."""
        for name, column in vars(self).items():
            column.copy_(getattr(source, name))
