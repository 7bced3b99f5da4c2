"""A model whose weights are on rank 0 alone, and on the meta device elsewhere, as saves the hosts' memory."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from shardwright.common.processes import world_group
from shardwright.errors import ModelError
from shardwright.parallel.rewrite.editor import parameter_paths, set_by_path


def make_room_for_weights(model: nn.Module) -> None:
    """Give meta parameters memory, which sharding fills from rank 0, and meta buffers rank 0's values. Collective."""
    world = world_group()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    absent = world.all_gather_object([name for name, tensor in tensors if tensor.is_meta])
    if absent[0]:
        raise ModelError(f"{absent[0][0]} is on the meta device on rank 0, which must have all the weights.")
    if not any(absent):
        return
    buffers = model.named_buffers(remove_duplicate=False)
    first = (list(parameter_paths(model).values()), {name: each.cpu() for name, each in buffers if world.rank == 0})
    ties, values = world.broadcast_object(first)
    for name, value in values.items():
        if model.get_buffer(name).is_meta:
            set_by_path(model, name, value)
    for paths in ties:  # Rank 0's, as some releases of transformers tie nothing on the meta device.
        if (empty := model.get_parameter(paths[0])).is_meta:
            untouched = np.zeros(empty.nbytes, np.uint8)  # It takes no memory until it is written.
            zeros = torch.from_numpy(untouched).view(empty.dtype).view(empty.shape)
            parameter = nn.Parameter(zeros, empty.requires_grad)
            for path in paths:
                set_by_path(model, path, parameter)
