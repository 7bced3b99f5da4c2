"""The named axes of a layout. Ranks count fastest along `tp`, whose traffic is heaviest, and slowest along `pp`.

| Axis | Its ranks differ in |
| --- | --- |
| `tp`, `pp`, `dp` | What the layout's fields say |
| `ep` | Their experts. They are neighbours along `dp` |
| `experts` | Their experts, which `tp` ranks share out again |
| `loss` | The tokens that they compute the loss of, so that each has a term of every gradient |
| `shard`, `replicas` | `loss` in two: their FSDP shard, and nothing but their tokens |
| `expert_shard`, `expert_replicas`, `expert_loss` | The same three, among the ranks that hold the same experts |
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardwright.config import Layout, world_size


@dataclass(frozen=True)
class Axis:
    """Some digits of a rank's number, each as its stride and its base, the slowest first."""

    digits: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        """The number of ranks along it."""
        return math.prod(base for _, base in self.digits)

    def coordinate(self, rank: int) -> int:
        """A rank's place along it."""
        place = 0
        for stride, base in self.digits:
            place = place * base + rank // stride % base
        return place

    def moved(self, rank: int, coordinate: int) -> int:
        """The rank at `coordinate` that is like `rank` in all else."""
        for stride, base in reversed(self.digits):
            coordinate, digit = divmod(coordinate, base)
            rank += (digit - rank // stride % base) * stride
        return rank

    def lanes(self, world: int) -> list[list[int]]:
        """Every set of ranks that differ along this axis alone."""
        firsts = (rank for rank in range(world) if self.coordinate(rank) == 0)
        return [[self.moved(first, place) for place in range(self.size)] for first in firsts]


Axes = dict[str, Axis]


def axes_of(layout: Layout) -> Axes:
    """The axes in the table above, and `world`."""
    tp, pp, dp, ep = layout.tp, layout.pp, layout.dp, layout.ep
    shards = dp if layout.zero else 1
    expert_shards = shards // math.gcd(shards, ep)
    digits = {
        "world": [(1, world_size(layout))],
        "tp": [(1, tp)],
        "dp": [(tp, dp)],
        "pp": [(tp * dp, pp)],
        "ep": [(tp, ep)],
        "experts": [(tp, ep), (1, tp)],
        "loss": [(tp, dp)],
        "shard": [(tp, shards)],
        "replicas": [(tp * shards, dp // shards)],
        "expert_loss": [(tp * ep, dp // ep)],
        "expert_shard": [(tp * ep, expert_shards)],
        "expert_replicas": [(tp * ep * expert_shards, dp // ep // expert_shards)],
    }
    return {name: Axis(tuple(digit for digit in each if digit[1] > 1)) for name, each in digits.items()}


def uses_fsdp(layout: Layout) -> bool:
    """Whether data-parallel ranks shard the parameters."""
    return axes_of(layout)["shard"].size > 1
