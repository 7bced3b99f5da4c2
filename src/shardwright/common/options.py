"""Each option is declared once, as a field of a dataclass. Its check and its flag follow from that declaration.

@dataclass(frozen=True, kw_only=True)
class Shouting:
    times: int = option(1, "How often.", low=1, high=9)
    tone: Literal["kind", "stern"] | None = option(None, "How it sounds. Default: as the words suggest.")

    def __post_init__(self) -> None:
        check_options(self)
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from shardwright.common.validation import require_choice, require_count
from shardwright.errors import OptionError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option:
    """One declaration. The first five attributes come from the field and its annotation, and the others from `option`.

    Attributes:
        item: The type of its value or, for a list, of each item.
        optional: Whether it may be None.
        single: Whether it may be one value.
        listed: Whether it may be a list.
        help: What it does. If the default is None or a list, this also says what that means.
        choices: The only values that it takes. A `Literal` annotation gives them too.
        low: The least that a number may be.
        high: The most that a number may be.
        example: A list to show to someone who gave something else.
        checked: False leaves the check to the code that reads the value.
    """

    default: object
    item: type
    optional: bool
    single: bool
    listed: bool
    help: str
    choices: tuple[object, ...] = ()
    low: float = 0
    high: float = math.inf
    example: tuple[object, ...] = ()
    checked: bool = True

    @property
    def repeats(self) -> bool:
        """Whether it is a list whose items may hold commas, so that its flag is given once for each."""
        return not self.single and self.item in (Path, str) and not (self.choices or self.example)

    def accept(self, name: str, value: object) -> object:
        """Return `value`, with a list as a tuple and a path as a `Path`. A bad one is refused under `name`."""
        if not self.checked or (value is None and self.optional):
            return value
        if self.listed and isinstance(value, Sequence) and not isinstance(value, str):
            return tuple(self._accept_item(name, item, "each be") for item in value)
        if self.single:
            return self._accept_item(name, value, "be")
        if self.repeats:
            return (self._accept_item(name, value, "be"),)
        items = "names" if self.item is str else "numbers"
        raise OptionError(f"{name} is a list of {items}, such as {list(self.example or self.choices)}, not {value!r}.")

    def _accept_item(self, name: str, value: Any, be: str) -> object:
        if self.choices:
            require_choice(name, value, self.choices)
        if self.item is int:
            require_count(name, value, int(self.low))
        if self.item in (int, float):
            if isinstance(value, bool) or not isinstance(value, Real):
                raise OptionError(f"{name} must {be} a number, not {value!r}.")
            if value < self.low or not value <= self.high:  # A NaN fails the second comparison.
                raise OptionError(f"{name} must {be} from {self.low:.10g} to {self.high:.10g}, not {value!r}.")
        elif self.item is Path:
            if not isinstance(value, str | os.PathLike):
                raise OptionError(f"{name} must {be} a path, not {value!r}.")
            return Path(value)
        elif self.item is str and not isinstance(value, str):
            raise OptionError(f"{name} must {be} text, not {value!r}.")
        return value


def option(default: object, help: str, **limits: Any) -> Any:
    """Declare a dataclass's field as an option, with `Option`'s keywords. `MISSING` as the default requires it."""
    metadata = {"option": {"help": help, **limits}}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def declared(kind: type) -> Mapping[str, Option]:
    """Return the options of a dataclass by name, in the order of their declarations."""
    hints = get_type_hints(kind)
    return {
        field.name: Option(default=field.default, **_read_annotation(hints[field.name]) | field.metadata["option"])
        for field in dataclasses.fields(kind)
        if "option" in field.metadata
    }


def _read_annotation(hint: Any) -> dict[str, Any]:
    """Of a union, the first member gives the type."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    starts_with_list = get_origin(members[0]) is Sequence
    item = get_args(members[0])[0] if starts_with_list else members[0]
    choices: tuple[object, ...] = (True, False) if item is bool else ()
    if get_origin(item) is Literal:
        choices = get_args(item)
        item = type(choices[0])
    return {
        "item": item,
        "choices": choices,
        "optional": NoneType in members,
        "single": not starts_with_list,
        "listed": any(get_origin(member) is Sequence for member in members),
    }


def check_options(options: object, spell: Callable[[str], str] = str) -> None:
    """Hold each field of a frozen dataclass to its declaration. `spell` gives a field's name in an error."""
    kind: type = type(options)
    for name, declaration in declared(kind).items():
        value = getattr(options, name)
        if value is not declaration.default:
            object.__setattr__(options, name, declaration.accept(spell(name), value))


def flag(name: str) -> str:
    """Return the command-line flag for a keyword."""
    return "--" + name.replace("_", "-")
