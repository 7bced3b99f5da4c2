"""Which rank steps each parameter whole, and keeps its state, for an optimiser that needs whole matrices."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.optim import Optimizer

from shardwright.errors import OptionError
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.optim.trial import Needs, needs_of
from shardwright.parallel.optim.twins import parameters_of
from shardwright.parallel.rewrite.placement import Placement


class Shards(Protocol):
    """A model whose parameters are cut as `placements` say. This rank has some of those that are `held`."""

    model: Any
    placements: Sequence[Placement]
    held: list[Placement]
    mesh: Mesh


@dataclass
class Stewards:
    """The stewards of a pipeline stage's parameters. A weight that stages share has one in each.

    Attributes:
        ranks: Each parameter's steward. Of a parameter that is not listed, each rank steps its own part.
        in_turns: Whether the optimiser has stewards at all. It is the same on every stage.
    """

    ranks: dict[str, int] = field(default_factory=dict)
    in_turns: bool = False
    seen: set[str] = field(default_factory=set)
    size: int = -1  # How many parameters the optimiser had, when it was last looked at.


_known = weakref.WeakKeyDictionary[Optimizer, dict[str, Stewards]]()


def stewards_of(optimizer: Optimizer, shards: Shards) -> Stewards:
    """Deal out the optimiser's parameters, once. Refuse it if its steps would be wrong under this layout."""
    stewards = _known.setdefault(optimizer, {}).setdefault(shards.mesh.name, Stewards())
    parameters = set(parameters_of(optimizer))
    if shards.mesh.world.size == 1 or len(parameters) == stewards.size:
        return stewards
    ours = [p for p in shards.placements if shards.model.get_parameter(p.name) in parameters]
    needs = needs_of(optimizer) if ours else Needs()
    _refuse(type(optimizer).__name__, needs, any(p.split or p.shard for p in ours), shards.mesh.pp.size > 1)
    stewards.size = len(parameters)
    stewards.in_turns = needs.matrices and not needs.model and not needs.obstacle
    if stewards.in_turns:
        _deal(stewards, shards, {placement.name for placement in ours} - stewards.seen)
    return stewards


def _refuse(name: str, needs: Needs, is_cut: bool, is_staged: bool) -> None:
    if needs.model and (is_cut or is_staged):
        raise OptionError(
            f"{name} needs the whole model, and this rank holds only a part, so its steps would be wrong. Use one that "
            "takes each parameter alone, such as AdamW, Muon or Adafactor, and clip outside it. Or use dp with zero=0."
        )
    if needs.matrices and needs.obstacle and is_cut:
        raise OptionError(
            f"{name} may need whole matrices, and cannot be given them, as {needs.obstacle}. Use a plain optimiser "
            "for one process, such as torch.optim.Muon, or a layout that splits no matrix: pp, or dp with zero=0."
        )


def stage_ranks(shards: Shards) -> range:
    """The ranks of this rank's pipeline stage."""
    size = shards.mesh.world.size // shards.mesh.pp.size
    return range(shards.mesh.pp.rank * size, (shards.mesh.pp.rank + 1) * size)


def _deal(stewards: Stewards, shards: Shards, names: set[str]) -> None:
    """The largest goes first, each to the rank that has least so far. Frozen ones go last, as they cost nothing."""
    sizes = {placement.name: math.prod(placement.shape) for placement in shards.held}
    loads = dict.fromkeys(stage_ranks(shards), 0)
    for name, rank in stewards.ranks.items():
        loads[rank] += sizes[name]
    new = [name for name in sizes if name in names]
    for name in sorted(new, key=lambda name: (not shards.model.get_parameter(name).requires_grad, -sizes[name])):
        stewards.ranks[name] = min(loads, key=loads.__getitem__)
        loads[stewards.ranks[name]] += sizes[name]
    stewards.seen |= names
