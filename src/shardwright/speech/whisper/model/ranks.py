"""Tensor parallelism for the engine: each rank's share of a weight, and the sums that join the shares."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.common.processes import Group, join_processes, process_count
from shardwright.common.ranges import even_ranges
from shardwright.errors import OptionError
from shardwright.speech.kernels.weight import Weight
from shardwright.speech.whisper.model.shape import WeightSpec


@dataclass(frozen=True)
class Ranks(Group):
    """The processes that split a model."""

    @classmethod
    def join(cls, size: int, device: torch.device) -> Ranks:
        """Join the process group that exists, or start one from torchrun's environment."""
        if size == 1:
            return cls()
        if size != process_count():
            raise OptionError(
                f"tp={size} needs {size} processes, but there are {process_count()}. "
                f"Start it with torchrun --nproc-per-node {size}, or use tp={process_count()}."
            )
        join_processes(device)
        group = Group.of(torch.distributed.group.WORLD)
        return cls(group.rank, group.size, group.process_group)

    def portion(self, units: int) -> range:
        """This rank's heads, hidden units or tokens. Shares differ by one at most."""
        return even_ranges(units, self.size)[self.rank]

    def cut(self, part: WeightSpec, weight: Weight, group_size: int | None) -> Weight:
        """This rank's share of `weight`. `group_size` is given if it is int4."""
        if self.size == 1 or part.split is None:
            return weight
        units = part.units
        length = part.size[part.split]
        if group_size and ".mlp_" in part.name:
            units //= group_size
        if units < self.size:
            raise OptionError(f"tp={self.size} is more than the {units} parts of {part.sources[0]}. Use tp={units}.")
        share = self.portion(units)
        step = length // units
        start = share.start * step
        stop = share.stop * step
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
