"""Tensor parallelism for the engine: each rank's share of a weight, and the sums that join the shares."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.engine.runtime.shape import Part
from shardwright.errors import OptionError
from shardwright.kernels.weight import Weight


def launched_ranks() -> int:
    """The number of ranks that torchrun started, or 1."""
    return int(os.environ.get("WORLD_SIZE", "1"))


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that split a model."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, size: int, device: torch.device) -> Ranks:
        """Join the process group that exists, or start one from torchrun's environment."""
        if size == 1:
            return cls()
        world = dist.get_world_size() if dist.is_initialized() else launched_ranks()
        if size != world:
            raise OptionError(
                f"tp={size} needs {size} processes, but there are {world}. "
                f"Start it with torchrun --nproc-per-node {size}, or use tp={world}."
            )
        if not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        return cls(dist.get_rank(), size)

    def share(self, units: int) -> range:
        """This rank's heads, hidden units or tokens. Shares differ by one at most."""
        return range(units * self.rank // self.size, units * (self.rank + 1) // self.size)

    def sum(self, x: Tensor) -> Tensor:
        """Add `x` up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def cut(self, part: Part, weight: Weight, group_size: int | None) -> Weight:
        """This rank's share of `weight`. `group_size` is that of the weights on its side of the model."""
        if self.size == 1 or part.split is None:
            return weight
        units, length = part.units, part.size[part.split]
        if group_size and ".mlp_" in part.name:
            units //= group_size
        if units < self.size:
            raise OptionError(f"tp={self.size} is more than the {units} parts of {part.sources[0]}. Use tp={units}.")
        share, step = self.share(units), length // units
        start, stop = share.start * step, share.stop * step
        if part.split == 0:
            return weight.map(lambda tensor: tensor.unflatten(0, (-1, length))[:, start:stop].flatten(0, 1).clone())
        if group_size and step % group_size:
            raise OptionError(
                f"group_size={group_size} conflicts with tp={self.size}: a group would span heads of {step} "
                "on different ranks. Use a group_size that divides the head, or tp=1."
            )

        def columns(tensor: Tensor) -> Tensor:
            if tensor.dim() == 1:
                return tensor
            return tensor[:, start * tensor.shape[1] // length : stop * tensor.shape[1] // length].clone()

        cut = weight.map(columns)
        return cut if self.rank == 0 else Weight(cut.data, None, cut.scale, cut.zero)  # The bias is added once.
