"""How a user's model differs from what its class builds from its config.

A difference is an edit unless it cannot matter to any layout: another number in a formula, another activation of one
value, another head or vocabulary, or a part that no code of the class uses.
"""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from shardwright.parallel.layers.criterion import has_own_loss
from shardwright.parallel.layers.user_code import LIBRARIES, is_users, layers_of, name_of, names_in, package_of
from shardwright.parallel.miniature.shrink import configs_in
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.structure import ancestors, join

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OF_ONE_VALUE = {
    *(kind[0] if isinstance(kind, tuple) else kind for kind in ACT2CLS.values()),
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Tanh, nn.Sigmoid),
}
_IN_A_HEAD = {*_OF_ONE_VALUE, nn.Sequential, nn.Linear, nn.LayerNorm, nn.RMSNorm}
# Sizes are read from the tensors, and the rest is kept by torch, or is checked where it is used.
_PASSED_OVER = {
    *vars(nn.Module()),
    *("in_features", "out_features", "num_embeddings", "padding_idx", "vocab_size", "num_labels", "config"),
    *("_requires_grad", "_loss_function", "_kernel_funcs"),
}
_GENERAL = {*transformers.PreTrainedModel.__mro__, *transformers.GenerationMixin.__mro__}
_ABSENT = object()


class Edit(NamedTuple):
    """The module that has been changed, and a clause that says how."""

    path: str
    what: str


def stock_of(model: PreTrainedModel) -> PreTrainedModel | None:
    """What the model's class builds on the meta device, or else the nearest class above it that takes only a config."""
    for kind in type(model).__mro__:
        if issubclass(kind, transformers.PreTrainedModel) and _used_by_forward(kind)[0]:
            try:
                with torch.device("meta"):
                    return kind(copy.deepcopy(model.config))
            except Exception:
                continue
    return None


def find_edits(model: PreTrainedModel, stock: PreTrainedModel | None) -> list[Edit]:
    """The edits of `model`, which has no adapters."""
    if stock is None:
        return [Edit("", f"{type(model).__name__} cannot be built from its config alone")]
    edits = [*_differences("", model, stock, in_list=False), *_new_ties(model, stock)]
    firsts = {type(module): path for path, module in reversed(list(model.named_modules()))}
    edits += [Edit(path, patch) for kind, path in firsts.items() for patch in patches_of(kind)]
    for name in {config._attn_implementation for config in configs_in(model.config)}:
        if is_users_attention(name):
            edits.append(Edit("attention", f"its attention is {name_of(ALL_ATTENTION_FUNCTIONS[name])}"))
    if "loss_function" in _used_by_forward(type(model))[1] and not has_own_loss(model):
        loss = model.loss_function
        if is_users(loss) or loss is not stock.loss_function:
            edits.append(Edit("", f"its loss is {name_of(loss)}"))
    return edits


def is_users_attention(name: str | None) -> bool:
    return name in ALL_ATTENTION_FUNCTIONS and is_users(ALL_ATTENTION_FUNCTIONS[name])


def has_users_classes(model: nn.Module) -> bool:
    """Whether any module runs a method that is not torch's or transformers'."""
    kinds = set(map(type, model.modules()))
    return any(is_users(method) for kind in kinds for method in _used_by_forward(kind)[0].values())


def patches_of(kind: type) -> Iterator[str]:
    """The functions that have replaced those of a library's class, or those that it calls in its own file."""
    for name, method in _used_by_forward(kind)[0].items():
        owner = next(above for above in kind.__mro__ if name in vars(above))
        if package_of(owner) not in ("torch", "transformers"):
            continue
        *_, inner = layers_of(method)
        home = getattr(inner, "__globals__", {}).get("__name__", "")
        is_borrowed = home.startswith("transformers.models.") and home != owner.__module__
        if is_users(method) or is_borrowed:
            yield f"{owner.__name__}.{name} is replaced by {name_of(next(filter(is_users, layers_of(method)), inner))}"
        elif home.startswith("transformers.models."):
            yield from _replaced_globals(inner, set())


def _replaced_globals(function: Any, seen: set[str]) -> Iterator[str]:
    for name in sorted(names_in(function.__code__) & function.__globals__.keys() - seen):
        seen.add(name)
        value = function.__globals__[name]
        if not isinstance(value, types.FunctionType | functools.partial | type):
            continue
        *_, inner = layers_of(value)
        if is_users(value) or isinstance(value, functools.partial) or package_of(inner) not in LIBRARIES:
            source = inspect.getsource(inspect.getmodule(function) or function)
            # The file itself may import or assign it, as it does with an optional package's kernels.
            is_imported = not isinstance(value, functools.partial) and f"from {package_of(inner)}" in source
            is_its_own = is_imported or package_of(inner) == "builtins" or re.search(rf"\b{name} = ", source)
            if not is_its_own or re.search(rf"^(def|class) {name}\(", source, re.MULTILINE):
                yield f"{function.__module__.rpartition('.')[2]}.{name} is replaced by {name_of(value)}"
        elif getattr(inner, "__globals__", None) is function.__globals__:
            yield from _replaced_globals(inner, seen)


def _used_by_forward(kind: type) -> tuple[dict[str, Any], set[str]]:
    """The methods that a call of such a module may run, and all the names that they read."""
    methods: dict[str, Any] = {}
    names = {"forward", "__call__"}
    pending = sorted(names)
    for name in pending:
        for owner in kind.__mro__:
            method = vars(owner).get(name)
            if owner in _GENERAL or name == "__init__" or not callable(method) or isinstance(method, type):
                continue
            methods.setdefault(name, method)
            for each in layers_of(method):
                if isinstance(each, types.FunctionType):
                    pending += sorted(names_in(each.__code__) - names)
                    names.update(pending)
    return methods, names


def _differences(path: str, live: nn.Module, stock: nn.Module, in_list: bool) -> Iterator[Edit]:
    shown = path or type(live).__name__
    if path and repr(type(live)) != repr(type(stock)):  # torch makes a class for each parametrised module.
        if not _is_harmless_swap(live, stock, in_list):
            yield Edit(path, f"{shown} is a {type(live).__name__} in place of a {type(stock).__name__}")
        return
    if not path and type(live) is not type(stock) and has_users_classes(live):
        yield Edit(path, f"{shown} has its own forward, and cannot be built from its config alone")
    ours = _members(live)
    theirs = _members(stock)
    for name in {**theirs, **ours}:
        mine = ours.get(name, _ABSENT)
        other = theirs.get(name, _ABSENT)
        if isinstance(mine, nn.Module) and isinstance(other, nn.Module):
            yield from _differences(join(path, name), mine, other, in_list or isinstance(live, nn.ModuleList))
        elif not _is_alike(mine, other, in_list) and _matters(live, name, mine, other, in_list):
            change = "removed" if mine is _ABSENT else "changed" if hasattr(stock, name) else "added"
            yield Edit(path, f"{shown}.{name} has been {change}")


def _matters(module: nn.Module, name: str, mine: object, other: object, in_list: bool) -> bool:
    """Whether the model's code may depend on a member that differs from the stock one."""
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.ParameterList) and name != "forward":
        return isinstance(mine, nn.Module | Tensor) or isinstance(other, nn.Module | Tensor)
    if isinstance(other, nn.Module):  # Without a pooler or a tower, less of the same code runs.
        return in_list or callable(mine)
    methods, read = _used_by_forward(type(module))
    functions = (each for method in methods.values() for each in layers_of(method) if hasattr(each, "__code__"))
    if any(step.opname == "STORE_ATTR" and step.argval == name for each in functions for step in dis.Bytecode(each)):
        return False  # The module keeps some state there, such as the longest input so far.
    is_read_from_above = other is not _ABSENT and not isinstance(module, transformers.PreTrainedModel)
    return name in read or (is_read_from_above and not name.startswith("_"))


def _members(module: nn.Module) -> dict[str, Any]:
    plain = {name: vars(module)[name] for name in vars(module).keys() - _PASSED_OVER if "checkpointing" not in name}
    forward = plain.get("forward")
    if inspect.ismethod(forward) and forward.__self__ is module and forward.__func__ is type(module).forward:
        del plain["forward"]  # transformers 5.0 leaves the class's own there, after it has recorded outputs.
    return dict(sorted(plain.items())) | module._parameters | module._buffers | module._modules


def _is_alike(mine: Any, other: Any, in_list: bool) -> bool:
    if isinstance(mine, Tensor) and isinstance(other, Tensor):
        return mine.shape == other.shape or not in_list
    if isinstance(mine, Tensor) or isinstance(other, Tensor):  # Such as a head's bias.
        return not in_list and (mine is None or other is None)
    if {type(mine), type(other)} in ({float}, {float, int}):
        return True
    if isinstance(mine, list | tuple) and isinstance(other, list | tuple):
        return len(mine) == len(other) and all(_is_alike(*pair, in_list) for pair in zip(mine, other, strict=True))
    if isinstance(other, bool | int | str | None):
        return type(mine) is type(other) and mine == other
    if isinstance(other, types.FunctionType | types.BuiltinFunctionType | types.MethodType | functools.partial):
        return code_of(mine) == code_of(other)
    return type(mine) is type(other)


def code_of(function: object) -> tuple[object, ...]:
    """What two functions that were made by the same lines have in common."""
    inner = (each for each in layers_of(function) if not isinstance(each, functools.partial | types.MethodType))
    return tuple(getattr(each, "__code__", each if inspect.isroutine(each) else type(each)) for each in inner)


def _is_harmless_swap(live: nn.Module, stock: nn.Module, in_list: bool) -> bool:
    modules = list(live.modules())
    if any("forward" in vars(module) for module in modules):
        return False
    if type(live) in _OF_ONE_VALUE and not list(live.parameters()):
        return not list(stock.children())
    return not in_list and type(stock) is nn.Linear and all(type(module) in _IN_A_HEAD for module in modules)


def _new_ties(model: nn.Module, stock: nn.Module) -> Iterator[Edit]:
    """Weights of layers that have been tied, and so are wrapped or cut twice."""
    known = {tuple(paths) for paths in parameter_paths(stock).values()}
    for paths in parameter_paths(model).values():
        if len(paths) > 1 and tuple(paths) not in known and any(re.search(r"\.\d+\.", f".{path}") for path in paths):
            yield from (Edit(ancestors(path)[0], f"{paths[1]} is tied to {paths[0]}") for path in paths)
