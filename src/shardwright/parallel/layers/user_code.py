"""Telling a user's functions and hooks from those of the libraries, and copying them along with a model."""

from __future__ import annotations

import contextlib
import copy
import os
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
LIBRARIES = ("torch", "transformers", "kernels", "shardwright")
# These act on each token alone, or only pass on what they see.
_KNOWN_HOOKS = (
    "output_capturing_hook",
    "make_inputs_require_grads",
    "make_inputs_require_grad",
    "neftune_post_forward_hook",
)


def layers_of(function: Any) -> Iterator[Any]:
    """`function`, and all that it wraps."""
    while function is not None:
        yield function
        inner = function.func if isinstance(function, partial) else getattr(function, "__func__", None)
        function = inner or getattr(function, "__dict__", {}).get("__wrapped__")


def package_of(value: object) -> str:
    """The package that defines a function or a class. `functools.wraps` does not hide it."""
    name = value.__globals__.get("__name__") if isinstance(value, types.FunctionType) else None
    return str(name or getattr(value, "__module__", "")).partition(".")[0]


def is_users(function: object) -> bool:
    """Whether `function` is, or wraps, Python code from outside the libraries."""
    functions = (each for each in layers_of(function) if isinstance(each, types.FunctionType))
    return any(package_of(each) not in (*LIBRARIES, "contextlib", "functools") for each in functions)


def is_users_hook(hook: object) -> bool:
    """Whether nothing is known of what `hook` does."""
    *_, inner = layers_of(hook)
    package = package_of(inner)
    if package in ("transformers", "peft"):
        return getattr(inner, "__name__", "") not in _KNOWN_HOOKS
    if package == "torch":  # Such as pruning, which makes a weight, and the count of operations.
        return not inner.__module__.startswith(("torch.nn.utils", "torch.utils", "torch.distributed"))
    return not (str(getattr(inner, "__module__", "")).startswith("shardwright.") or _only_asks_for_gradient(hook))


def _only_asks_for_gradient(hook: object) -> bool:
    """Whether `hook` is what scripts for adapters write in place of `enable_input_require_grads`."""

    def usual(module: nn.Module, inputs: object, output: Any) -> None:
        output.requires_grad_(True)

    code = getattr(hook, "__code__", None)
    return code is not None and (code.co_code, code.co_names) == (usual.__code__.co_code, usual.__code__.co_names)


def has_users_hooks(module: nn.Module) -> bool:
    return any(is_users_hook(hook) for kind in FORWARD_HOOKS + BACKWARD_HOOKS for hook in vars(module)[kind].values())


def name_of(function: object) -> str:
    """What a message calls `function`, with its place in the source."""
    *_, inner = layers_of(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    code = getattr(inner, "__code__", None)
    return f"{name} ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})" if code else name


def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that `code` may read."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union((each for each in code.co_consts if isinstance(each, str)), *inner)


def rebound(function: Callable[..., Any], copies: dict[int, Any]) -> Any:
    """A copy of `function` that has `copies[id(value)]` wherever it held a `value`, and lists and dicts of its own.

    `copy.deepcopy` leaves a closure as it is, so a copied model would go on running the modules of the original.
    """
    if isinstance(function, types.MethodType):
        return types.MethodType(rebound(function.__func__, copies), _with_own_state(function.__self__, copies))
    if isinstance(function, partial):
        again = partial(rebound(function.func, copies), *_held(function.args, copies))
        again.keywords.update(_held(function.keywords, copies))
        vars(again).update(vars(function))
        return again
    if not isinstance(function, types.FunctionType):
        return _with_own_state(function, copies)
    if id(function) in copies or not is_users(function):
        return copies.get(id(function), function)
    space = dict(function.__globals__)
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    copies[id(function)] = new = types.FunctionType(function.__code__, space, function.__name__, None, cells)
    new.__defaults__ = _held(function.__defaults__, copies)
    new.__kwdefaults__ = _held(function.__kwdefaults__, copies)
    vars(new).update(_held(vars(function), copies))
    for cell, old in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = _held(old.cell_contents, copies)
    for name in names_in(function.__code__) & space.keys():
        imported = isinstance(space[name], types.FunctionType) and space[name].__globals__ is not function.__globals__
        if not imported:
            space[name] = _held(space[name], copies)
    return new


def _held(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, types.FunctionType | types.MethodType | partial):
        return rebound(value, copies)
    if type(value) is tuple:
        return tuple(_held(each, copies) for each in value)
    if not isinstance(value, list | dict):
        return value
    new: Any = copy.copy(value)
    copies[id(value)] = new
    for key in range(len(value)) if isinstance(value, list) else value:
        new[key] = _held(value[key], copies)
    return new


def _with_own_state(owner: Any, copies: dict[int, Any]) -> Any:
    if id(owner) in copies or isinstance(owner, nn.Module | type) or not hasattr(owner, "__dict__"):
        return copies.get(id(owner), owner)
    copies[id(owner)] = new = copy.copy(owner)
    vars(new).update(_held(vars(owner), copies))
    return new
