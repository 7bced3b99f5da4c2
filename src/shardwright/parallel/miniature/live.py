"""A copy of an edited model's own modules, at their real widths. An edit may depend on those, or have weights.

Only what no edit is about gets smaller: the vocabulary, long inputs, and the number of layers that are alike.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardwright.parallel.layers.user_code import is_users, layers_of
from shardwright.parallel.miniature.edits import code_of
from shardwright.parallel.miniature.shrink import shorten
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.skeleton import copy_of
from shardwright.parallel.rewrite.structure import ancestors, build_of, is_within, moved

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PLAIN = (bool, int, str, type(None))


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def with_short_tables(skeleton: PreTrainedModel, stock: PreTrainedModel | None) -> PreTrainedModel:
    """A skeleton with few tokens and positions. Outside the layers, it takes each size that its user has left alone."""
    small = copy_of(skeleton)
    if stock is None:
        return small
    shorten(small.config)
    try:
        with torch.device("meta"):
            short = dict(type(stock)(copy.deepcopy(small.config)).named_modules(remove_duplicate=False))
    except Exception:
        return copy_of(skeleton)
    full = dict(stock.named_modules(remove_duplicate=False))
    resized: dict[Tensor, Tensor] = {}
    for path, module in small.named_modules(remove_duplicate=False):
        if path in full and path in short and not any(part.isdigit() for part in path.split(".")):
            _take_sizes(module, full[path], short[path], resized)
    return small


def _take_sizes(module: nn.Module, full: nn.Module, short: nn.Module, resized: dict[Tensor, Tensor]) -> None:
    for name, value in vars(module).items():
        if type(value) is int and vars(full).get(name) == value:
            vars(module)[name] = vars(short).get(name, value)
    for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        was = getattr(full, name, None)
        like = getattr(short, name, None)
        if was is not None and like is not None and was.shape == tensor.shape != like.shape:
            setattr(module, name, resized.setdefault(tensor, copy.deepcopy(like)))


def layers_to_keep(skeleton: nn.Module, design: Design) -> dict[str, list[int]]:
    """For each stack, the first layer of each kind on each stage, and all that share a weight."""
    kept = {}
    tied = {parameter for parameter, paths in parameter_paths(skeleton).items() if len(paths) > 1}
    for stack in (*design.structure.stacks, *design.structure.towers):
        kinds = [
            (None if stack.role.tower else design.stages.stage_of(index), _kind_of(layer))
            if tied.isdisjoint(layer.parameters())
            else index
            for index, layer in zip(stack.indices, skeleton.get_submodule(stack.path).children(), strict=True)
        ]
        kept[stack.path] = sorted(set(map(kinds.index, kinds)))
    return kept


def _kind_of(layer: nn.Module) -> Hashable:
    """What layers have in common if they are built and edited alike."""
    settings = tuple(
        (name, _setting(value))
        for module in layer.modules()
        for name, value in vars(module).items()
        if name not in ("layer_idx", "training") and (isinstance(value, (*_PLAIN, float)) or callable(value))
    )
    return build_of(layer), settings


def _setting(value: Any) -> Hashable:
    """A function is known by its code, and by the plain values that it holds. A factor is on or off."""
    if not callable(value):
        return value if isinstance(value, _PLAIN) else bool(value)
    held: list[Any] = []
    for each in filter(is_users, layers_of(value)):
        held += [cell.cell_contents for cell in getattr(each, "__closure__", None) or ()]
        held += [*(getattr(each, "__defaults__", None) or ()), *getattr(each, "args", ())]
        held += getattr(each, "keywords", {}).values()
    return code_of(value), tuple(map(_held_setting, held))


def _held_setting(value: object) -> Hashable:
    if isinstance(value, float):
        return bool(value)
    return value if isinstance(value, _PLAIN) else code_of(value)


def keep_layers(skeleton: nn.Module, kept: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Remove the other layers. Returns the former path of each that is left."""
    former: dict[str, str] = {}
    for path, indices in kept.items():
        layers: Any = skeleton.get_submodule(path)
        for index in reversed(range(len(layers))):
            if index not in indices:
                del layers[index]
        former |= {f"{path}.{place}": f"{path}.{index}" for place, index in enumerate(indices)}
    return former


def renumbered(policy: Policy, former: Mapping[str, str]) -> Policy:
    """`policy` for the layers that are left. A derived one names each block by its whole path."""
    moves = {f"^{old}": f"^{new}" for new, old in former.items()}
    lists = {ancestors(path)[0] for path in moves}

    def left(roles: Sequence[Any]) -> list[Any]:
        return [
            dataclasses.replace(role, path=moved(role.path, moves))
            for role in roles
            if any(is_within(role.path, layer) for layer in moves)
            or "*" in role.path
            or not any(is_within(role.path, path) for path in lists)
        ]

    roles: dict[str, Any] = {name: left(getattr(policy, name)) for name in ("attention", "mlp", "experts")}
    return dataclasses.replace(policy, **roles)
