"""Cutting the layers into pipeline stages, and giving every other module to one of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from shardwright.common.ranges import even_ranges
from shardwright.errors import OptionError
from shardwright.parallel.layout import Layout, stage_count
from shardwright.parallel.policy import Attention
from shardwright.parallel.rewrite.structure import ModelStructure, is_within, outside

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Stages:
    """How a model is cut into pipeline stages.

    Attributes:
        layers: Each stage's layers, counted over all stacks.
        ranks: Each stage's pipeline rank.
        costs: Each stage's estimated multiplications for one row.
        units: The stage of each module with parameters that neither is nor contains a layer.
        replicated: Those that have no stage, as all hold and run them.
    """

    layers: tuple[range, ...]
    ranks: tuple[int, ...]
    costs: tuple[float, ...]
    units: dict[str, int]
    replicated: list[str]

    def stage_of(self, layer: int) -> int:
        return next(stage for stage, layers in enumerate(self.layers) if layer in layers)


def balance(costs: Sequence[float], parts: int) -> list[int]:
    """The lengths of `parts` runs of `costs` whose largest sum is least, and which are otherwise most even."""
    sums = [0.0, *itertools.accumulate(costs)]

    def best(limit: float | None) -> tuple[float, list[int]]:
        # With no limit this minimises the largest sum; with one, the sum of squares under it.
        table: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
        for _ in range(parts):
            table = {
                stop: min(options)
                for stop in range(1, len(sums))
                if (
                    options := [
                        (max(score, run) if limit is None else score + run**2, [*lengths, stop - start])
                        for start, (score, lengths) in table.items()
                        if start < stop and (run := sums[stop] - sums[start]) <= (sums[-1] if limit is None else limit)
                    ]
                )
            }
        return table[len(costs)]

    return best(best(None)[0])[1]


def fill_counts(wanted: Sequence[int], layers: int, stages: int) -> list[int]:
    """`layers_per_stage`, with each -1 given an equal share of the rest."""
    shown = f"layers_per_stage={list(wanted)}"
    if len(wanted) != stages:
        raise OptionError(f"{shown} has {len(wanted)} entries, but this layout has {stages} stages.")
    if any(not isinstance(count, int) or count == 0 or count < -1 for count in wanted):
        raise OptionError(f"{shown} must give each stage at least 1 layer, or -1 for a share of the rest.")
    fixed = sum(count for count in wanted if count > 0)
    free = list(wanted).count(-1)
    if fixed + free > layers or (not free and fixed != layers):
        needs = f"needs at least {fixed + free}" if free else f"adds up to {fixed}"
        raise OptionError(f"{shown} {needs} layers, but the model has {layers}.")
    shares = iter(even_ranges(layers - fixed, free) if free else [])
    return [count if count > 0 else len(next(shares)) for count in wanted]


def find_stages(model: nn.Module, structure: ModelStructure, layout: Layout) -> Stages:
    count = stage_count(layout)
    layers = len(structure.layers)
    if layout.pp == 1:
        return Stages((range(layers),), (0,), (sum(_layer_costs(model, structure)),), {}, [])
    if count > layers:
        raise OptionError(
            f"pp={layout.pp} with {layout.schedule!r} makes {count} stages, but there are {layers} layers."
        )
    if len({stack.home for stack in structure.stacks}) < len(structure.stacks):
        raise OptionError("A pipeline needs each of the policy's stacks in a transformers model of its own.")
    costs = _layer_costs(model, structure)
    wanted = layout.layers_per_stage
    stops = list(itertools.accumulate(balance(costs, count) if wanted is None else fill_counts(wanted, layers, count)))
    runs = tuple(itertools.starmap(range, itertools.pairwise([0, *stops])))
    # The zero-bubble schedule folds its stages into a V, so that the first and the last share a rank.
    ranks = [min(stage, count - 1 - stage) if layout.schedule == "zbv" else stage % layout.pp for stage in range(count)]
    stages = Stages(runs, tuple(ranks), tuple(sum(costs[run.start : run.stop]) for run in runs), {}, [])
    for stack in structure.stacks:
        for paths, layer in ((stack.stem, stack.indices[0]), (stack.tail, stack.indices[-1])):
            # What has no parameters, such as a rotary embedding, runs on every stage.
            stages.units.update({path: stages.stage_of(layer) for path in paths if _has_parameters(model, path)})
    named = {*stages.units, *(stack.path for stack in structure.stacks)}
    stages.units.update(dict.fromkeys(outside(model, named), count - 1))
    everywhere = (*structure.replicated, *(tower.path for tower in structure.towers))
    for unit in list(stages.units):
        if any(is_within(path, unit) or is_within(unit, path) for path in everywhere):
            del stages.units[unit]
            stages.replicated.append(unit)
    return stages


def experts_per_token(model: PreTrainedModel) -> int:
    """How many of a mixture's experts a token meets, for estimates."""
    count = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    return count if isinstance(count, int) else 2


def _has_parameters(model: nn.Module, path: str) -> bool:
    return next(model.get_submodule(path).parameters(), None) is not None


def _layer_costs(model: nn.Module, structure: ModelStructure) -> list[float]:
    """Multiplications for one row, with each stem counted in its first layer and the head in the last of all."""
    costs = [0.0] * len(structure.layers)
    for stack in structure.stacks:
        length = stack.positions
        memory = next((other.positions for other in structure.stacks if other.role.path == stack.role.reads), 0)
        for index in stack.indices:
            layer = model.get_submodule(stack.layer_path(index))
            costs[index] = length * sum(parameter.numel() for parameter in layer.parameters())
            for mixture in (mixture for mixture in structure.mixtures if mixture.layer == index):
                idle = 1 - min(experts_per_token(model) / mixture.count, 1)
                costs[index] -= length * idle * sum(p.numel() for p in model.get_submodule(mixture.path).parameters())
            attention = [b for b in structure.blocks if b.layer == index and isinstance(b.role, Attention)]
            # Scores and their use cost about half as much again as other products of the same size.
            costs[index] += sum(3 * length * length * block.row.inputs for block in attention[:1])
            if memory:
                for block in attention[1:]:
                    costs[index] += 3 * length * memory * block.row.inputs
                    costs[index] += 2 * (memory - length) * block.columns[-1].inputs * block.row.inputs
        for module in (m for path in stack.stem for m in model.get_submodule(path).modules()):
            if not isinstance(module, nn.Embedding):
                costs[stack.indices[0]] += length * sum(p.numel() for p in module.parameters(recurse=False))
    if structure.head and costs:
        head = model.get_submodule(structure.head)
        costs[-1] += structure.stacks[-1].positions * sum(p.numel() for p in head.parameters())
    return costs
