"""Starting all ranks from rank 0's model. The others may have theirs on the meta device, to save the hosts' memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.common.processes import Group
from shardwright.errors import ModelError
from shardwright.parallel.rewrite.editor import parameter_paths, set_by_path

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Parameter(NamedTuple):
    paths: list[str]
    dtype: torch.dtype
    trains: bool


def follow_first_rank(model: PreTrainedModel, world: Group) -> None:
    """Take rank 0's buffers, and give meta parameters memory, which sharding fills from rank 0. Collective.

    A model that is on the meta device on all ranks stays there.
    """
    absent = world.all_gather_object(first_on_meta(model))
    if all(absent):
        return
    if absent[0]:
        raise lacks_weights(absent[0])
    _require_same_shapes(model, world)
    own = dict(model.named_buffers(remove_duplicate=False))
    first = world.broadcast_object({name: each.cpu() for name, each in own.items()} if world.rank == 0 else None)
    if world.rank != 0:
        for name in first.keys() & own.keys():
            set_by_path(model, name, first[name] if own[name].is_meta else first[name].to(own[name].device))
    if any(absent):
        _become_like_first(model, world, is_empty=absent[world.rank] is not None)


def first_on_meta(model: nn.Module) -> str | None:
    """The name of a parameter or a buffer that has no values, if there is one."""
    return next((name for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta), None)


def lacks_weights(name: str) -> ModelError:
    return ModelError(f"{name} is on the meta device on rank 0, which must have all the weights.")


def _require_same_shapes(model: nn.Module, world: Group) -> None:
    own = {name: list(each.shape) for name, each in model.named_parameters(remove_duplicate=False)}
    first = world.broadcast_object(own)
    differences = (
        f"{name} is {first.get(name, 'missing')} on rank 0, and {own.get(name, 'missing')} on rank {world.rank}"
        for name in first | own
        if first.get(name) != own.get(name)
    )
    if difference := next(filter(None, world.all_gather_object(next(differences, None))), None):
        raise ModelError(f"{difference}. Every rank must build, resize and adapt the model in the same way.")


def _become_like_first(model: PreTrainedModel, world: Group, is_empty: bool) -> None:
    """A model that was built from its config differs from a loaded one in its types, ties, modes and settings."""
    parameters = [_Parameter(list(paths), p.dtype, p.requires_grad) for p, paths in parameter_paths(model).items()]
    modes = {path: module.training for path, module in model.named_modules()}
    generation = getattr(model, "generation_config", None)
    parameters, modes, generation = world.broadcast_object((parameters, modes, generation))
    if not is_empty:
        return
    for path, module in model.named_modules():
        module.training = modes.get(path, module.training)
    if generation is not None:
        model.generation_config = generation
    for paths, dtype, trains in parameters:
        if (empty := model.get_parameter(paths[0])).is_meta:
            parameter = nn.Parameter(_untouched_zeros(empty.shape, dtype), trains)
            for path in paths:
                set_by_path(model, path, parameter)


def _untouched_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """They take no memory until they are written."""
    return torch.from_numpy(np.zeros(shape.numel() * dtype.itemsize, np.uint8)).view(dtype).view(shape)
