"""Checks on the values that callers give."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TypeVar

from shardwright.errors import OptionError

T = TypeVar("T")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a `value` that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Refuse a `value` that is not one of `choices`."""
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def require_number(name: str, value: object, low: float, high: float) -> None:
    """Refuse all but a number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def from_keywords(kind: type[T], keywords: Mapping[str, object], known: Sequence[str] | None = None) -> T:
    """Build a dataclass from a caller's keywords, refusing any but the `known` ones: by default, its fields."""
    known = known or [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in keywords.keys() - set(known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
        raise OptionError(f"There is no option {name!r} here. {hint}")
    return kind(**keywords)
