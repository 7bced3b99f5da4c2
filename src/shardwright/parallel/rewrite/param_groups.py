"""The groups of parameters that FSDP gathers together. Each group has one mesh and one type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.rewrite.structure import ancestors


@dataclass(frozen=True)
class ParamGroup:
    """Some parameters of a `layer`, or else all that are left, which stay whole through a step."""

    layer: int | None
    axis: str
    in_bf16: bool
    placements: tuple[Placement, ...]


def layer_groups(design: Design, pp_rank: int) -> list[ParamGroup]:
    """The groups in a pipeline rank's layers. Linears are gathered in bf16 if autocast would round them anyway."""
    # A queued weight gradient is added up in the parameter's own type.
    rounds = design.options.precision == "bf16" and design.layout.schedule != "zbv"
    rounds &= not any(placement.packing for placement in design.placements)  # Rounding would spoil their codes.
    linears = {linear.path for block in design.structure.blocks for linear in (*block.columns, block.row) if rounds}
    layers = {path: index for index, path in enumerate(design.structure.layers)}
    by_key: dict[tuple[int, str, bool], list[Placement]] = defaultdict(list)
    for placement in design.placements:
        homes = {next((layers[at] for at in ancestors(path) if at in layers), None) for path in placement.paths}
        if placement.shard and pp_rank in placement.pp_ranks and len(homes) == 1 and (layer := homes.pop()) is not None:
            by_key[layer, placement.shard.axis, not linears.isdisjoint(ancestors(placement.name))].append(placement)
    groups = [ParamGroup(*key, tuple(placements)) for key, placements in by_key.items()]
    # A layer's norms alone are not worth collectives of their own.
    rounded = {group.layer for group in groups if group.in_bf16}
    return [group for group in groups if group.layer not in rounded or any(len(p.shape) > 1 for p in group.placements)]


def root_group(design: Design, pp_rank: int, others: Iterable[ParamGroup]) -> ParamGroup:
    """The group of all parameters that the rank holds and `others` lack."""
    taken = {placement.name for group in others for placement in group.placements}
    left = [p for p in design.placements if p.shard and pp_rank in p.pp_ranks and p.name not in taken]
    return ParamGroup(None, "shard", False, tuple(left))
