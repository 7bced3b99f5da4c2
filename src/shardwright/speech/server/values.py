"""A client's named values, from a form, a query or JSON. Each is honoured, or refused by name."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shardwright.common.options import Option
from shardwright.errors import OptionError
from shardwright.speech.server.limits import Refusal

PART_BYTES = 64
"""What a value counts for beside its text, so that empty ones have a limit too."""

# The bytes of all of a field's values together. Programs pass all their earlier text as the prompt.
_MAX_BYTES = {"prompt": 300_000, "initial_prompt": 300_000, "keywords": 20_000, "hotwords": 20_000}
_MAX_OTHER_BYTES = 4_000
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


class Values:
    """Texts by name. An empty one counts as not given. OpenAI's client sends a list's items under `name[]`."""

    def __init__(self, pairs: Iterable[tuple[str, object]]) -> None:
        self._pairs = [(name, str(value)) for name, value in pairs if value != ""]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Values:
        """The values that a form would have for these, within the same limits."""
        pairs = []
        for name, value in fields.items():
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, list | dict) for item in items):
                raise Refusal(400, f"{name} must be text, a number or a list of those.", param=name)
            texts = [item if isinstance(item, str) else json.dumps(item) for item in items if item is not None]
            check_size(name, sum(len(text.encode(errors="replace")) + PART_BYTES for text in texts))
            pairs += [(f"{name}[]" if items is value else name, text) for text in texts]
        return cls(pairs)

    def texts(self, *names: str) -> list[str]:
        """All values under any of `names`."""
        return [value for sent, value in self._pairs if sent in names or sent.removesuffix("[]") in names]

    def single(self, *names: str) -> str | None:
        """The one value under any of `names`, if there is one."""
        values = set(self.texts(*names))
        if len(values) > 1:
            raise Refusal(400, f"Give one {names[0]} or none, not {len(values)}.", param=names[0])
        return next(iter(values), None)

    def items(self, name: str) -> list[str]:
        """The items of a list, which may also be typed as one value with commas, in brackets or not."""
        items = (item.strip("[]() \"'") for text in self.texts(name) for item in text.split(","))
        return list(filter(None, items))

    def choices(self, name: str, allowed: tuple[str, ...]) -> list[str]:
        """The items of a list, which must be among those `allowed`."""
        values = [value.lower() for value in self.items(name)]
        if wrong := [value for value in values if value not in allowed]:
            raise Refusal(400, f"{name} must be one of {', '.join(allowed)}, not {wrong[0]!r}.", param=name)
        return values

    def choice(self, name: str, allowed: tuple[str, ...]) -> str:
        """One of those `allowed`. The default is the first."""
        chosen = set(self.choices(name, allowed))
        if len(chosen) > 1:
            raise Refusal(400, f"Give one {name} or none, not {len(chosen)}.", param=name)
        return next(iter(chosen), allowed[0])

    def options(self, declarations: Mapping[str, Option], spelling: str = "{}") -> dict[str, Any]:
        """Those of the declared options that were given, parsed and checked. `spelling` makes a field's name."""
        given = {name: sent for name in declarations if self.texts(sent := spelling.format(name))}
        return {name: self._option(sent, declarations[name]) for name, sent in given.items()}

    def _option(self, name: str, option: Option) -> object:
        value: object
        if option.listed:
            items = [_parse(name, option, item) for item in self.items(name)]
            is_list = len(items) != 1 or self.texts(f"{name}[]") or self.texts(name)[0].startswith("[")
            value = items if is_list or not option.single else items[0]
        else:
            value = _parse(name, option, str(self.single(name)))
        try:
            return option.accept(name, value)
        except OptionError as error:
            raise Refusal(400, str(error), param=name) from None


def _parse(name: str, option: Option, text: str) -> object:
    word = text.strip().lower()
    if option.item not in _KINDS:
        return word if option.choices else text
    if option.optional and word in ("none", "null"):
        return None
    try:
        return {"true": True, "false": False}[word] if option.item is bool else option.item(word)
    except (KeyError, ValueError):
        raise Refusal(400, f"{name} must be {_KINDS[option.item]}, not {text!r}.", param=name) from None


def check_size(sent: str, size: int) -> None:
    """Refuse the field that was `sent` under this name, if its values so far have too many bytes."""
    name = sent.removesuffix("[]")
    if size > (most := _MAX_BYTES.get(name, _MAX_OTHER_BYTES)):
        message = f"{sent} is over this server's limit of {most} bytes for all its values together. Shorten it."
        raise Refusal(400, message, code="field_too_large", param=name)


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    """A field that was passed over might have changed the result."""
    for name in (name.removesuffix("[]")[:100] for name in names):
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise Refusal(400, f"This server does not support {name!r} here. {hint}", param=name)
