"""The printable account of a rewrite."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwright.parallel.comm.axes import axes_of
from shardwright.parallel.layout import Layout, Options, axis_sizes, microbatch_count
from shardwright.parallel.rewrite import memory
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.editor import Editor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Replacement:
    """One kind of change, and how often it is made over the whole model."""

    old: str
    new: str
    count: int


@dataclass(frozen=True)
class Stage:
    """A pipeline stage: its rank, what it runs, and its share of the estimated cost."""

    stage: int
    pp_rank: int
    layers: tuple[str, ...]
    others: tuple[str, ...]
    cost: float


@dataclass(frozen=True)
class Rank:
    """What one rank holds. `training_bytes` is for AdamW, and one row in each microbatch."""

    rank: int
    pp: int
    dp: int
    tp: int
    cp: int
    parameters: int
    parameter_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    training_bytes: int


@dataclass(frozen=True)
class Plan:
    """What a rewrite will do. Print it, or read its fields, which `to_dict` gives as JSON data.

    Attributes:
        model: The model's class.
        layout: The layout.
        options: The options.
        parameters: The whole model's parameters.
        replacements: Each with `old`, `new` and `count`.
        stages: Each with `stage`, `pp_rank`, `layers`, `others` and `cost`.
        ranks: Each with `rank`, its `pp`, `dp`, `tp` and `cp` coordinates, `parameters`, `parameter_bytes`,
            `optimizer_bytes`, `activation_bytes` (for one row in each microbatch) and `training_bytes`.
        notes: What could not be done as asked.
    """

    model: str
    layout: Layout
    options: Options
    parameters: int
    replacements: tuple[Replacement, ...]
    stages: tuple[Stage, ...]
    ranks: tuple[Rank, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The plan's fields, as plain data."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        layout = self.layout
        title = f"{self.model}, {self.parameters:,} parameters, on {axis_sizes(layout)}"
        within = [f", with {name}={count}" for name in ("ep", "replicas") if (count := getattr(layout, name)) > 1]
        parts = ["".join([title, *within]), replacement_table(self)]
        if layout.pp > 1:
            rows = [
                (s.stage, s.pp_rank, f"{s.cost:.0%}", ", ".join((*_runs(s.layers), *s.others))) for s in self.stages
            ]
            heading = f"Schedule {layout.schedule}, {microbatch_count(layout)} microbatches"
            parts.append(f"{heading}\n{table_text(('Stage', 'pp rank', 'Work', 'Modules'), rows)}")
        parts.append(_rank_table(self))
        parts.append("The total is an estimate. It includes gradients, and activations for one row in each microbatch.")
        return "\n\n".join(parts)


def make_plan(model: PreTrainedModel, design: Design, editor: Editor, notes: Sequence[str]) -> Plan:
    """The plan, from a skeleton that has been rewritten but still has whole parameters."""
    layout = design.layout
    stages = design.stages
    ranks = []
    axes = axes_of(layout)
    in_step = [
        (memory.activation_bytes(design, pp), memory.gathered_bytes(model, design, pp)) for pp in range(layout.pp)
    ]
    for rank, (held, trained, weights) in enumerate(memory.parameter_counts(model, design)):
        pp, dp, tp, cp = (axes[name].coordinate(rank) for name in ("pp", "dp", "tp", "cp"))
        moments = 2 * memory.FLOAT * trained
        total = weights + moments + memory.FLOAT * trained + sum(in_step[pp])
        ranks.append(Rank(rank, pp, dp, tp, cp, held, weights, moments, in_step[pp][0], total))
    paths = design.structure.layers
    return Plan(
        model=type(model).__name__,
        layout=layout,
        options=design.options,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        replacements=tuple(Replacement(old, new, count) for (old, new), count in editor.changes.items()),
        stages=tuple(
            Stage(
                stage,
                stages.ranks[stage],
                tuple(paths[index] for index in layers),
                tuple(path for path, owner in stages.units.items() if owner == stage),
                stages.costs[stage] / (sum(stages.costs) or 1),
            )
            for stage, layers in enumerate(stages.layers)
        ),
        ranks=tuple(ranks),
        notes=tuple(notes),
    )


def replacement_table(plan: Plan) -> str:
    rows = [(change.old, change.new, change.count) for change in plan.replacements]
    return "\n".join(
        [table_text(("Module", "Becomes", "Count"), rows) if rows else "Nothing is replaced.", *plan.notes]
    )


def _rank_table(plan: Plan) -> str:
    axes = ("pp", "dp", "cp", "tp") if plan.layout.cp > 1 else ("pp", "dp", "tp")
    rows = []
    for rank in plan.ranks:
        # Data-parallel ranks differ by a few rows at most, so a large mesh lists only the first of them.
        if rank.dp == 0 or len(plan.ranks) <= 16:
            sizes = (rank.parameter_bytes, rank.optimizer_bytes, rank.activation_bytes, rank.training_bytes)
            coordinates = (getattr(rank, axis) for axis in axes)
            rows.append((rank.rank, *coordinates, f"{rank.parameters:,}", *map(size_text, sizes)))
    return table_text(("Rank", *axes, "Parameters", "Weights", "AdamW", "Activations", "Total"), rows)


def _runs(layers: Sequence[str]) -> list[str]:
    numbers: dict[str, list[str]] = {}
    for layer in layers:
        stack, _, number = layer.rpartition(".")
        numbers.setdefault(stack, []).append(number)
    return [f"{stack}.{'-'.join(dict.fromkeys((run[0], run[-1])))}" for stack, run in numbers.items()]


def size_text(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def table_text(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
