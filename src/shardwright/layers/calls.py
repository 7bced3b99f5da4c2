"""The hidden states in a call: a layer or block takes them first and returns them first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

Forward = Callable[..., Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The hidden states that a call passes."""
    return args[0] if args else kwargs["hidden_states"]


def with_hidden_input(hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call, passing `hidden` instead."""
    return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})


def map_hidden_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """A layer's `output`, with `function` applied to its hidden states."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The key/value cache that a call passes, or None. Its name differs between releases of transformers."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)


def without_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call, with None for its cache."""
    return (
        tuple(None if isinstance(value, Cache) else value for value in args),
        {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()},
    )
