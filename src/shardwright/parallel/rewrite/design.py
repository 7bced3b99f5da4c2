"""Every decision about one model under one layout, made before any pass runs and the same on every rank."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardwright.errors import OptionError, PolicyError
from shardwright.parallel.comm.axes import Axes, axes_of
from shardwright.parallel.layers.batch_norm import couples_rows, keeping_rows_together
from shardwright.parallel.layout import Layout, Options, axis_sizes, microbatch_count, world_size
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.packing import find_packings, packed_split
from shardwright.parallel.rewrite.partition import Stages, find_stages
from shardwright.parallel.rewrite.placement import Placement, Shard, Split
from shardwright.parallel.rewrite.splits import Splits, find_splits, is_plain_linear, widest_tp
from shardwright.parallel.rewrite.structure import ModelStructure, ancestors, find_structure, is_within

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Design:
    """Where the roles are, how they are cut, and who holds each parameter."""

    layout: Layout
    options: Options
    structure: ModelStructure
    splits: Splits
    stages: Stages
    placements: tuple[Placement, ...]


def make_design(
    model: PreTrainedModel, policy: Policy, layout: Layout, options: Options, processes: int | None
) -> Design:
    """Make the design, or refuse the layout and name others that fit."""
    structure = find_structure(model, policy)
    if not structure.stacks and (options.compile or options.recompute):
        raise OptionError("compile and recompute work on layers, and none were found. Name them in a policy.")
    if layout.cp > 1 and options.merge_padding:
        raise OptionError("merge_padding changes the positions that cp splits. Use one or the other.")
    try:
        if processes is not None and processes != world_size(layout):
            sizes = f"{axis_sizes(layout)} = {world_size(layout)}"
            raise OptionError(
                f"The layout needs {sizes} processes, but there {'is' if processes == 1 else 'are'} {processes}."
            )
        splits = find_splits(model, structure, layout, options.vocab_multiple)
        stages = find_stages(model, structure, layout)
    except OptionError as error:
        count = processes or world_size(layout)
        fitting = "; ".join(_fitting_layouts(count, widest_tp(structure), len(structure.layers)))
        on = "1 process" if count == 1 else f"{count} processes"
        raise OptionError(f"{error} Layouts that fit this model on {on}: {fitting}.") from None
    stage_norms(model, structure, stages)
    layout = keeping_rows_together(model, layout)
    wanted = microbatch_count(layout)
    refuse_coupled_rows(model, layout, wanted)
    if (usable := usable_microbatches(layout, wanted)) != wanted:
        raise OptionError(
            f"The interleaved schedule cannot run microbatches={wanted} on pp={layout.pp}. Use {usable}, or any "
            f"multiple of {layout.pp}."
        )
    return Design(layout, options, structure, splits, stages, _place(model, structure, splits, stages, layout, options))


def refuse_coupled_rows(model: PreTrainedModel, layout: Layout, microbatches: int) -> None:
    """Refuse to run a batch norm on microbatches."""
    if microbatches <= 1:
        return
    for path, module in model.named_modules():
        if couples_rows(module):
            raise OptionError(
                f"{path} is a batch norm, which needs all rows at once, so it cannot train in microbatches. Use dp, "
                f"which synchronises it, {'or pp with one microbatch, ' if layout.pp > 1 else ''}"
                "or put it in evaluation mode."
            )


def stage_norms(model: PreTrainedModel, structure: ModelStructure, stages: Stages) -> dict[nn.Module, int]:
    """Under pp, the rank that runs each batch norm that trains. Refuses one that every stage would run."""
    if len(stages.layers) == 1:
        return {}
    places = {**stages.units, **{path: stages.stage_of(index) for index, path in enumerate(structure.layers)}}
    owners = {}
    for path, module in model.named_modules():
        if couples_rows(module):
            stage = next((stage for place, stage in places.items() if is_within(path, place)), None)
            if stage is None:
                raise OptionError(
                    f"{path} is a batch norm that every stage would run, so it cannot train under pp. Use dp, which "
                    "synchronises it, or put it in evaluation mode."
                )
            owners[module] = stages.ranks[stage]
    return owners


def usable_microbatches(layout: Layout, most: int) -> int:
    """The most microbatches, up to `most`, that the schedule runs. The interleaved one needs equal rounds."""
    rounds = layout.schedule == "interleaved"
    return next(count for count in range(most, 0, -1) if not rounds or count % max(count // layout.pp, 1) == 0)


def _fitting_layouts(processes: int, widest: int, layers: int) -> list[str]:
    fits = [
        (tp, pp, processes // (tp * pp))
        for tp in range(1, min(widest, processes) + 1)
        for pp in range(1, max(layers, 1) + 1)
        if processes % (tp * pp) == 0
    ]
    extremes = [min(fits), max(fits), max(fits, key=lambda fit: fit[1]), min(fits, key=max)]
    return [f"tp={tp} pp={pp} dp={dp}" for tp, pp, dp in dict.fromkeys(extremes)]


def _place(
    model: PreTrainedModel, structure: ModelStructure, splits: Splits, stages: Stages, layout: Layout, options: Options
) -> tuple[Placement, ...]:
    owners = {**stages.units, **{path: stages.stage_of(index) for index, path in enumerate(structure.layers)}}
    axes = axes_of(layout)
    packings = find_packings(model, structure, options)
    placements = []
    for parameter, paths in parameter_paths(model).items():
        cuts = {splits.parameters[path] for path in paths if path in splits.parameters}
        if len(cuts) > 1:
            raise PolicyError(f"{' and '.join(paths)} are tied, but the policy splits them differently.")
        homes = [next((owners[above] for above in ancestors(path) if above in owners), None) for path in paths]
        # What hangs directly on a module that every stage runs is held by every stage.
        ranks = {rank for at in homes for rank in (range(layout.pp) if at is None else [stages.ranks[at]])}
        cut = next(iter(cuts), None)
        packing = packings.get(paths[0])
        split = packed_split(packing, cut) if packing else cut
        shape = packing.packed_shape if packing else tuple(parameter.shape)
        prefix = "expert_" if split and split.axis == "experts" and layout.ep > 1 else ""
        shard = _shard(shape, split, axes, f"{prefix}shard", stacked=parameter.ndim == 3)
        replicas = f"{prefix}replicas" if shard else f"{prefix}loss"
        summed = ["tp"] if any(path in splits.partial for path in paths) else []
        if shard is None and axes[replicas].size > 1:
            summed.append(replicas)
        narrow = packing is None and _is_narrow_if_frozen(model, structure, paths, options)
        dtype = torch.bfloat16 if narrow and not parameter.requires_grad else torch.float32
        where = (split, shard, replicas, tuple(summed), tuple(sorted(ranks)))
        placements.append(Placement(tuple(paths), shape, *where, narrow, dtype, packing, cut if packing else None))
    return tuple(placements)


def bytes_per_weight(model: PreTrainedModel, structure: ModelStructure, options: Options) -> dict[str, float]:
    """The bytes that each number of a parameter is stored in, by the parameter's first path."""
    packings = find_packings(model, structure, options)
    sizes = {}
    for parameter, paths in parameter_paths(model).items():
        if packing := packings.get(paths[0]):
            sizes[paths[0]] = torch.float32.itemsize * math.prod(packing.packed_shape) / parameter.numel()
        else:
            narrow = not parameter.requires_grad and _is_narrow_if_frozen(model, structure, paths, options)
            sizes[paths[0]] = (torch.bfloat16 if narrow else torch.float32).itemsize
    return sizes


def _is_narrow_if_frozen(model: PreTrainedModel, structure: ModelStructure, paths: list[str], options: Options) -> bool:
    """What nf4 does not quantise keeps its values, as in transformers: it is in bf16 only if it came so."""
    if options.frozen_dtype == "nf4" and model.get_parameter(paths[0]).dtype != torch.bfloat16:
        return False
    return bool(options.frozen_dtype) and may_be_narrow(model, structure, paths)


def may_be_narrow(model: PreTrainedModel, structure: ModelStructure, paths: list[str]) -> bool:
    """Whether `frozen_dtype` applies to a parameter."""
    return model.get_parameter(paths[0]).ndim > 1 and all(_can_widen(model, structure, path) for path in paths)


def _can_widen(model: PreTrainedModel, structure: ModelStructure, path: str) -> bool:
    """Linears, token embeddings and experts hold nearly all of a model's bytes."""
    owner = ancestors(path)[0]
    known = owner in structure.embeddings or any(owner == mixture.path for mixture in structure.mixtures)
    return known or (is_plain_linear(model.get_submodule(owner)) and ".lora_" not in path)


def _shard(shape: tuple[int, ...], split: Split | None, axes: Axes, axis: str, stacked: bool) -> Shard | None:
    """FSDP takes no scalars. It pads the rows that it cuts, so a few large experts go by their second dimension."""
    if axes["shard"].size == 1 or not shape:
        return None
    count = axes[axis].size
    rows = split.size(0) if split and split.dim == 0 else shape[0]
    by_second = stacked and rows % count and shape[1] % count == 0 and not (split and split.dim == 1)
    return Shard(axis, count, 1 if by_second else 0)
