"""The hidden states in a call: a layer or block takes them first and returns them first."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

Forward = Callable[..., Any]
CallArgs = tuple[tuple[Any, ...], dict[str, Any]]


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The hidden states that a call passes."""
    return args[0] if args else kwargs[_hidden_name(kwargs)]


def _hidden_name(kwargs: dict[str, object]) -> str:
    tensors = (name for name, value in kwargs.items() if isinstance(value, Tensor))
    return "hidden_states" if "hidden_states" in kwargs else next(tensors, "hidden_states")


def with_hidden_input(hidden: Tensor, args: tuple[object, ...], kwargs: dict[str, object]) -> CallArgs:
    """The call, passing `hidden` instead."""
    return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, _hidden_name(kwargs): hidden})


def argument_names(module: nn.Module) -> list[str]:
    """The names of a module's arguments, in order."""
    return list(inspect.signature(module.forward).parameters)


def argument(name: str, names: Sequence[str], call: CallArgs) -> Any:
    """What a call passes for `name`, or None. `names` are the function's arguments."""
    return dict(zip(names, call[0], strict=False)).get(name, call[1].get(name))


def map_argument(function: Callable[[Tensor], Tensor], name: str, names: Sequence[str], call: CallArgs) -> CallArgs:
    """The call, with `function` applied to the argument `name` if it is a tensor."""
    args, kwargs = call
    if not isinstance(value := argument(name, names, call), Tensor):
        return call
    if name in kwargs:
        return args, {**kwargs, name: function(value)}
    place = names.index(name)
    return (*args[:place], function(value), *args[place + 1 :]), kwargs


def map_hidden_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """A layer's `output`, with `function` applied to its hidden states."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def no_cache(model: nn.Module) -> dict[str, bool]:
    """The argument that stops a model from making a key/value cache, if it has one."""
    if not isinstance(model, PreTrainedModel):
        return {}
    taken = inspect.signature(model.forward).parameters
    passes_on = "kwargs" in taken and "use_cache" in vars(model.config) and model.can_generate()
    return {"use_cache": False} if "use_cache" in taken or passes_on else {}


def cache_in(args: tuple[object, ...], kwargs: dict[str, object]) -> Cache | None:
    """The key/value cache that a call passes, or None. Its name differs between releases of transformers."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)


def without_cache(args: tuple[object, ...], kwargs: dict[str, object]) -> CallArgs:
    """The call, with None for its cache."""
    return (
        tuple(None if isinstance(value, Cache) else value for value in args),
        {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()},
    )
