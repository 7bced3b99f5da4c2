"""Which part of each parameter each rank holds. A rank stores it as a plain tensor, which FSDP may cut by rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.config import Layout

Ranges = tuple[range, ...]


def even_ranges(count: int, parts: int) -> list[range]:
    """`count` things in `parts` runs whose lengths differ by at most one, the longer ones first."""
    starts = [part * (count // parts) + min(part, count % parts) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]


def dp_shards(layout: Layout) -> int:
    """The parts that data parallelism cuts each parameter into."""
    return layout.dp if layout.zero else 1


@dataclass(frozen=True)
class Split:
    """A cut along `dim`. Each tensor-parallel rank holds its `ranges`, joined. Ranks may hold the same ones."""

    dim: int
    ranges: tuple[Ranges, ...]

    def size(self, rank: int) -> int:
        """The length that a rank holds."""
        return sum(map(len, self.ranges[rank]))


@dataclass(frozen=True)
class Box:
    """A block of a parameter: where it starts in the whole, where in the rank's tensor, and its size."""

    start: tuple[int, ...]
    local_start: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def whole(self) -> tuple[slice, ...]:
        """Its index in the whole parameter."""
        return tuple(slice(at, at + length) for at, length in zip(self.start, self.size, strict=True))

    @property
    def local(self) -> tuple[slice, ...]:
        """Its index in the rank's tensor."""
        return tuple(slice(at, at + length) for at, length in zip(self.local_start, self.size, strict=True))


@dataclass(frozen=True)
class Placement:
    """One parameter.

    Attributes:
        paths: All its paths; the first is its name.
        shape: Its whole shape.
        split: How tensor parallelism cuts it, if it does.
        partial: Whether tensor-parallel ranks that hold the same part each get only a term of its gradient.
        pp_ranks: The pipeline ranks that hold it. Each gets a term of its gradient.
    """

    paths: tuple[str, ...]
    shape: tuple[int, ...]
    split: Split | None = None
    partial: bool = False
    pp_ranks: tuple[int, ...] = (0,)

    @property
    def name(self) -> str:
        """The name that it is saved under."""
        return self.paths[0]

    def first_holder(self, tp_rank: int) -> int:
        """The first tensor-parallel rank that holds the same part as `tp_rank`."""
        return self.split.ranges.index(self.split.ranges[tp_rank]) if self.split else 0

    def local_shape(self, tp_rank: int, shard: int = 0, shards: int = 1) -> tuple[int, ...]:
        """The shape of a tensor-parallel rank's tensor, or of one of its data-parallel shards."""
        shape = list(self.shape)
        if self.split:
            shape[self.split.dim] = self.split.size(tp_rank)
        if shards > 1:
            shape[0] = len(_chunk(shape[0], shard, shards))
        return tuple(shape)

    def boxes(self, tp_rank: int, shard: int = 0, shards: int = 1) -> list[Box]:
        """The blocks that such a tensor is made of."""
        if not self.shape:
            return [Box((), (), ())]
        dim, ranges = (self.split.dim, self.split.ranges[tp_rank]) if self.split else (0, (range(self.shape[0]),))
        rows = _chunk(self.local_shape(tp_rank)[0], shard, shards)
        boxes, filled = [], 0
        for run in ranges:
            start, local, size = [0] * len(self.shape), [0] * len(self.shape), list(self.shape)
            start[dim], local[dim], size[dim] = run.start, filled, len(run)
            filled += len(run)
            low, high = max(local[0], rows.start), min(local[0] + size[0], rows.stop)
            start[0], local[0], size[0] = start[0] + low - local[0], low - rows.start, max(high - low, 0)
            if math.prod(size):
                boxes.append(Box(tuple(start), tuple(local), tuple(size)))
        return boxes

    def take(self, whole: Tensor, tp_rank: int) -> Tensor:
        """A tensor-parallel rank's part of `whole`."""
        if self.split is None:
            return whole
        return torch.cat([whole[box.whole] for box in self.boxes(tp_rank)], self.split.dim)


def _chunk(rows: int, shard: int, shards: int) -> range:
    """The rows that FSDP gives to one rank: it cuts as `torch.chunk` does."""
    size = -(-rows // shards)
    return range(min(shard * size, rows), min((shard + 1) * size, rows))
