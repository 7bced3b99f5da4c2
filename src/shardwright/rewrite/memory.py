"""What each rank holds, and an estimate of the memory that training needs there."""

from __future__ import annotations

import math
from typing import Any

from shardwright.config import Layout, microbatch_count
from shardwright.rewrite.design import Design
from shardwright.rewrite.fusion import recomputed_layers
from shardwright.rewrite.placement import dp_shards

FLOAT = 4


def sums_once_a_step(layout: Layout) -> bool:
    """Whether FSDP keeps whole gradients through a step. A pipeline has too many microbatches to sum after each."""
    return layout.pp > 1


def parameter_counts(model: Any, design: Design, pp_rank: int, tp_rank: int) -> list[tuple[int, int]]:
    """The parameters that each data-parallel rank at these coordinates holds, and how many of them train."""
    shards = dp_shards(design.layout)
    counts = [[0, 0] for _ in range(shards)]
    for placement in design.placements:
        if pp_rank in placement.pp_ranks:
            trains = model.get_parameter(placement.name).requires_grad
            for shard, count in enumerate(counts):
                size = math.prod(placement.local_shape(tp_rank, shard, shards))
                count[0] += size
                count[1] += size * trains
    return [(held, trained) for held, trained in counts] * (design.layout.dp // shards)


def gathered_bytes(design: Design, counts: list[tuple[int, int]], pp_rank: int) -> int:
    """What FSDP holds whole during a step, beside the shards that `counts` lists."""
    layout, layers = design.layout, design.anatomy.layers
    if dp_shards(layout) == 1:
        return 0
    held, trained = map(sum, zip(*counts, strict=True))
    prefixes = tuple(f"{layer}." for layer in layers)
    own = [p for p in design.placements if pp_rank in p.pp_ranks]
    outside = sum(math.prod(p.local_shape(0)) for p in own if not p.name.startswith(prefixes))
    own_layers = sum(
        len(run) for run, rank in zip(design.stages.layers, design.stages.ranks, strict=True) if rank == pp_rank
    )
    at_once = min(outside + 2 * (held - outside) // max(own_layers, 1), held)  # One layer, and the next on its way.
    return FLOAT * (
        (held if layout.zero == 2 else at_once) + (trained if sums_once_a_step(layout) else min(at_once, trained))
    )


def activation_bytes(design: Design, pp_rank: int) -> int:
    """What the backward pass keeps, for each row in a microbatch, at each stack's usual length."""
    layout, anatomy, stages = design.layout, design.anatomy, design.stages
    width = FLOAT if design.options.precision == "fp32" else 2
    recomputed = recomputed_layers(anatomy, design.options.recompute)
    kept = [0.0] * len(anatomy.layers)
    inputs = list(kept)
    for block in anatomy.blocks:
        positions = anatomy.stack_of(block.layer).positions
        residual = positions * block.row.outputs * FLOAT / (layout.tp if layout.sequence_parallel else 1)
        inner = (sum(column.outputs for column in block.columns) + block.row.inputs) / layout.tp
        kept[block.layer] += residual + positions * (block.row.outputs + inner) * width
        inputs[block.layer] = residual
    total = 0.0
    for stage, layers in enumerate(stages.layers):
        if stages.ranks[stage] == pp_rank:
            in_flight = microbatch_count(layout)
            if layout.schedule != "gpipe":
                in_flight = min(in_flight, len(stages.layers) - stage)
            total += in_flight * sum(inputs[index] if index in recomputed else kept[index] for index in layers)
    return int(total + max((kept[index] for index in recomputed), default=0))
