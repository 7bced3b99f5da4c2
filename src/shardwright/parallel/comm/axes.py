"""The named axes of a layout. Ranks count fastest along `tp`, whose traffic is heaviest, and slowest along `pp`.

| Axis | Its ranks differ in |
| --- | --- |
| `tp`, `cp`, `dp`, `pp` | What the layout's fields say |
| `ep` | Their experts. They are neighbours along `dp` |
| `experts` | Their experts, which `tp` ranks share out again |
| `loss` | Their tokens: `dp` and `cp` together. Each has a term of every gradient |
| `shard`, `replicas` | `loss` in two: their FSDP shard, and nothing but their tokens |
| `expert_shard`, `expert_replicas`, `expert_loss` | The same three, among the ranks that hold the same experts |
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardwright.parallel.layout import Layout, world_size


@dataclass(frozen=True)
class Axis:
    """Some digits of a rank's number, each as its stride and its base, the slowest first."""

    digits: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        return math.prod(base for _, base in self.digits)

    def coordinate(self, rank: int) -> int:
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
    tp = layout.tp
    cp = layout.cp
    dp = layout.dp
    ep = layout.ep
    row = tp * cp  # The stride of dp.
    sharding_cp, sharding_dp = (cp, dp // layout.replicas) if layout.zero else (1, 1)
    expert_dp = sharding_dp // math.gcd(sharding_dp, ep)
    digits = {
        "world": [(1, world_size(layout))],
        "tp": [(1, tp)],
        "cp": [(tp, cp)],
        "dp": [(row, dp)],
        "pp": [(row * dp, layout.pp)],
        "ep": [(row, ep)],
        "experts": [(row, ep), (1, tp)],
        "loss": [(row, dp), (tp, cp)],
        "shard": [(row, sharding_dp), (tp, sharding_cp)],
        "replicas": [(row * sharding_dp, dp // sharding_dp), (tp, cp // sharding_cp)],
        "expert_loss": [(row * ep, dp // ep), (tp, cp)],
        "expert_shard": [(row * ep, expert_dp), (tp, sharding_cp)],
        "expert_replicas": [(row * ep * expert_dp, dp // ep // expert_dp), (tp, cp // sharding_cp)],
    }
    return {name: Axis(tuple(digit for digit in each if digit[1] > 1)) for name, each in digits.items()}


def uses_fsdp(layout: Layout) -> bool:
    """Whether data-parallel ranks shard the parameters."""
    return axes_of(layout)["shard"].size > 1
