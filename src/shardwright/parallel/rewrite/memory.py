"""What each rank holds, and an estimate of the memory that training needs there."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import TYPE_CHECKING

import torch

from shardwright.common.limits import usable_memory
from shardwright.parallel.comm.axes import axes_of, uses_fsdp
from shardwright.parallel.layout import Layout, microbatch_count
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.fusion import recomputed_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FLOAT = 4


def sums_once_a_step(layout: Layout) -> bool:
    """Whether FSDP keeps whole gradients through a step. A pipeline has too many microbatches to sum after each."""
    return layout.pp > 1


def has_room_for(gradients: float, memory: int) -> bool:
    """Whether FSDP keeps so many bytes of whole gradients through a step's microbatches, to sum them only once."""
    return gradients <= memory / 10


def device_memory(device: torch.device, processes: int) -> int:
    """The bytes of a GPU, or the share of a host's that each of its `processes` has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return usable_memory() // processes


def parameter_counts(model: PreTrainedModel, design: Design) -> list[list[int]]:
    """The parameters that each rank holds, how many of them train, and their bytes."""
    axes = axes_of(design.layout)
    alike = Counter(
        (dataclasses.replace(p, paths=()), model.get_parameter(p.name).requires_grad) for p in design.placements
    )
    counts = [[0, 0, 0] for _ in range(axes["world"].size)]
    for (placement, trains), times in alike.items():
        for rank, count in enumerate(counts):
            if axes["pp"].coordinate(rank) in placement.pp_ranks:
                size = times * math.prod(placement.local_shape(*placement.at(axes, rank)))
                packing = placement.packing
                count[0] += size * math.prod(packing.shape) // math.prod(placement.shape) if packing else size
                count[1] += size * trains
                count[2] += size * placement.dtype.itemsize
    return counts


def gathered_bytes(model: PreTrainedModel, design: Design, pp_rank: int) -> int:
    """What FSDP holds whole during a step, beside the shards."""
    layout = design.layout
    prefixes = tuple(f"{layer}." for layer in design.structure.layers)
    if not uses_fsdp(layout):
        return 0
    sizes = {p.name: math.prod(p.local_shape(0)) for p in design.placements if pp_rank in p.pp_ranks}
    held = sum(sizes.values())
    trained = sum(n for name, n in sizes.items() if model.get_parameter(name).requires_grad)
    outside = sum(size for name, size in sizes.items() if not name.startswith(prefixes))
    own_layers = sum(
        len(run) for run, rank in zip(design.stages.layers, design.stages.ranks, strict=True) if rank == pp_rank
    )
    at_once = min(outside + 2 * (held - outside) // max(own_layers, 1), held)  # One layer, and the next on its way.
    return FLOAT * (
        (held if layout.zero == 2 else at_once) + (trained if sums_once_a_step(layout) else min(at_once, trained))
    )


def activation_bytes(design: Design, pp_rank: int) -> int:
    """What the backward pass keeps, for each row in a microbatch, at each stack's usual length."""
    layout = design.layout
    structure = design.structure
    stages = design.stages
    width = FLOAT if design.options.precision == "fp32" else 2
    recomputed = recomputed_layers(structure, design.options.recompute)
    kept = [0.0] * len(structure.layers)
    inputs = list(kept)
    for block in (block for block in structure.blocks if block.layer < len(kept)):
        positions = structure.stack_of(block.layer).positions / layout.cp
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
