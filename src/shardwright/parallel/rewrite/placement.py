"""Which part of each parameter each rank holds. A rank stores it as a plain tensor, which FSDP may cut again."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shardwright.parallel.comm.axes import Axes
from shardwright.store.checkpoint_format import Box
from shardwright.store.four_bit import Packing

Ranges = tuple[range, ...]


@dataclass(frozen=True)
class Split:
    """A cut of `dim` along an axis. Each rank on it holds its `ranges`, joined. Ranks may hold the same ones."""

    dim: int
    ranges: tuple[Ranges, ...]
    axis: str = "tp"

    def size(self, part: int) -> int:
        """The length that a rank holds."""
        return sum(map(len, self.ranges[part]))

    @cached_property
    def overlaps(self) -> bool:
        """Whether ranks that hold different things have a range in common."""
        runs = [run for own in set(self.ranges) for run in own]
        return len(set(runs)) < len(runs)

    def replicas_of(self, run: range) -> list[int]:
        """The ranks that hold one of the ranges."""
        return [part for part, runs in enumerate(self.ranges) if run in runs]


@dataclass(frozen=True)
class Shard:
    """FSDP's cut of a rank's tensor: `dim` in `count` chunks, along an axis."""

    axis: str
    count: int
    dim: int = 0


@dataclass(frozen=True)
class Placement:
    """One parameter. In its methods, `part` is a rank's place along the split's axis, and `shard` along FSDP's.

    Attributes:
        paths: All its paths; the first is its name.
        shape: Its whole shape.
        split: How tensor or expert parallelism cuts it, if they do.
        shard: How FSDP cuts that again, if it manages the parameter.
        replicas: The axis along which data-parallel ranks hold the same values.
        summed: The axes along which ranks that hold the same part each have a term of its gradient, FSDP aside.
        pp_ranks: The pipeline ranks that hold it. Each has a term of its gradient.
        may_be_narrow: Whether it is stored in bf16 when it is frozen.
        dtype: What it is stored in at the start.
        packing: How it is stored in 4 bits, if it is. `shape`, `split` and `shard` are then the packed tensor's.
        cut: The split of the matrix that is packed.
    """

    paths: tuple[str, ...]
    shape: tuple[int, ...]
    split: Split | None = None
    shard: Shard | None = None
    replicas: str = "loss"
    summed: tuple[str, ...] = ()
    pp_ranks: tuple[int, ...] = (0,)
    may_be_narrow: bool = False
    dtype: torch.dtype = torch.float32
    packing: Packing | None = None
    cut: Split | None = None

    @property
    def unpacked(self) -> Placement:
        """The parameter as the model computes with it, where no FSDP unit holds it in 4 bits."""
        if self.packing is None:
            return self
        return replace(self, shape=self.packing.shape, split=self.cut, shard=None, packing=None, cut=None)

    @property
    def name(self) -> str:
        """The name that the parameter is saved under."""
        return self.paths[0]

    @property
    def split_axis(self) -> str:
        """The axis that `part` counts along."""
        return self.split.axis if self.split else "tp"

    def at(self, axes: Axes, rank: int) -> tuple[int, int]:
        """A rank's part and shard."""
        return axes[self.split_axis].coordinate(rank), axes[self.shard.axis].coordinate(rank) if self.shard else 0

    def first_replica(self, part: int) -> int:
        """The first part that is the same as `part`."""
        return self.split.ranges.index(self.split.ranges[part]) if self.split else 0

    def owners(self, axes: Axes) -> list[int]:
        """One rank for each distinct tensor that ranks hold."""
        first = axes["pp"].moved(0, self.pp_ranks[0])
        along = axes[self.split_axis]
        ranks = [along.moved(first, part) for part in range(along.size) if self.first_replica(part) == part]
        if self.shard is None:
            return ranks
        return [axes[self.shard.axis].moved(rank, shard) for rank in ranks for shard in range(self.shard.count)]

    def local_shape(self, part: int, shard: int | None = None) -> tuple[int, ...]:
        """The shape of a part, or of one of its shards."""
        shape = list(self.shape)
        if self.split:
            shape[self.split.dim] = self.split.size(part)
        if self.shard and shard is not None:
            shape[self.shard.dim] = len(_chunk(shape[self.shard.dim], shard, self.shard.count))
        return tuple(shape)

    def boxes(self, part: int, shard: int | None = None, owned: bool = False) -> list[Box]:
        """The blocks that such a tensor is made of. Those that are `owned` are in no earlier part."""
        if not self.shape:
            return [Box((), (), ())]
        dim, ranges = (self.split.dim, self.split.ranges[part]) if self.split else (0, (range(self.shape[0]),))
        cut = self.shard.dim if self.shard else 0
        kept = range(self.local_shape(part)[cut])
        if self.shard and shard is not None:
            kept = _chunk(len(kept), shard, self.shard.count)
        boxes = []
        filled = 0
        for run in ranges:
            start = [0] * len(self.shape)
            local = [0] * len(self.shape)
            size = list(self.shape)
            start[dim] = run.start
            local[dim] = filled
            size[dim] = len(run)
            filled += len(run)
            low = max(local[cut], kept.start)
            high = min(local[cut] + size[cut], kept.stop)
            start[cut] = start[cut] + low - local[cut]
            local[cut] = low - kept.start
            size[cut] = max(high - low, 0)
            if math.prod(size) and not (owned and self.split and self.split.replicas_of(run)[0] != part):
                boxes.append(Box(tuple(start), tuple(local), tuple(size)))
        return boxes

    def take(self, whole: Tensor, part: int) -> Tensor:
        if self.split is None:
            return whole
        return torch.cat([whole[box.whole] for box in self.boxes(part)], self.split.dim)


def _chunk(rows: int, shard: int, shards: int) -> range:
    """The rows that FSDP gives to one rank: it cuts as `torch.chunk` does."""
    size = -(-rows // shards)
    return range(min(shard * size, rows), min((shard + 1) * size, rows))
