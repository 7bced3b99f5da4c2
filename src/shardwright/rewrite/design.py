"""Every decision about one model under one layout, made before any pass runs and the same on every rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from shardwright.config import Layout, Options, microbatch_count, world_size
from shardwright.errors import OptionError, PolicyError
from shardwright.policy import Policy
from shardwright.rewrite.anatomy import Anatomy, ancestors, find_anatomy
from shardwright.rewrite.editor import parameter_paths
from shardwright.rewrite.partition import Stages, find_stages
from shardwright.rewrite.placement import Placement
from shardwright.rewrite.splits import Splits, find_splits, widest_tp


@dataclass(frozen=True)
class Design:
    """Where the roles are, how they are cut, and who holds each parameter."""

    layout: Layout
    options: Options
    anatomy: Anatomy
    splits: Splits
    stages: Stages
    placements: tuple[Placement, ...]


def make_design(model: Any, policy: Policy, layout: Layout, options: Options, processes: int | None) -> Design:
    """The design, or a refusal that names layouts which do fit."""
    anatomy = find_anatomy(model, policy)
    if not anatomy.stacks and (options.compile or options.recompute):
        raise OptionError("compile and recompute work on layers, and need a policy that names a stack of them.")
    try:
        if processes is not None and processes != world_size(layout):
            sizes = f"tp={layout.tp} x pp={layout.pp} x dp={layout.dp} = {world_size(layout)}"
            raise OptionError(
                f"The layout needs {sizes} processes, but there {'is' if processes == 1 else 'are'} {processes}."
            )
        splits = find_splits(model, anatomy, layout, options.vocab_multiple)
        stages = find_stages(model, anatomy, layout)
    except OptionError as error:
        count = processes or world_size(layout)
        fitting = "; ".join(_fitting_layouts(count, widest_tp(model, anatomy), len(anatomy.layers)))
        raise OptionError(f"{error} Layouts that fit this model on {count} process(es): {fitting}.") from None
    wanted = microbatch_count(layout)
    if (usable := usable_microbatches(layout, wanted)) != wanted:
        raise OptionError(
            f"The interleaved schedule cannot run microbatches={wanted} on pp={layout.pp}. Use {usable}, or any "
            f"multiple of {layout.pp}."
        )
    return Design(layout, options, anatomy, splits, stages, _place(model, anatomy, splits, stages, layout))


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


def _place(model: Any, anatomy: Anatomy, splits: Splits, stages: Stages, layout: Layout) -> tuple[Placement, ...]:
    owners = {**stages.units, **{path: stages.stage_of(index) for index, path in enumerate(anatomy.layers)}}
    placements = []
    for parameter, paths in parameter_paths(model).items():
        cuts = {splits.parameters[path] for path in paths if path in splits.parameters}
        if len(cuts) > 1:
            raise PolicyError(f"{' and '.join(paths)} are one weight, but their roles split it differently.")
        holders = [next((owners[above] for above in ancestors(path) if above in owners), None) for path in paths]
        # What hangs directly on a module that every stage runs is held by every stage.
        ranks = {rank for h in holders for rank in (range(layout.pp) if h is None else [stages.ranks[h]])}
        partial = any(path in splits.partial for path in paths)
        split = next(iter(cuts), None)
        placements.append(Placement(tuple(paths), tuple(parameter.shape), split, partial, tuple(sorted(ranks))))
    return tuple(placements)
