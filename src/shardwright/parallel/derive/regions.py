"""Finding, in a trace, the linears that could be a column-parallel group and its row-parallel partner.

A linear whose input is computed from other linears' results alone, with no way back to the layer's input that does
not pass through them, closes a region that ranks can share out. Names play no part in it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from shardwright.parallel.derive.trace import Edge, ModuleCall, Sources, Trace
from shardwright.parallel.rewrite.splits import is_plain_linear
from shardwright.parallel.rewrite.structure import ancestors, is_within
from shardwright.parallel.trees import tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MIXES_POSITIONS = re.compile("Softmax|ScaledDotProduct|Bmm|Baddbmm")


@dataclass(frozen=True)
class Region:
    """A column-parallel group and its row-parallel partner. Paths are whole.

    Attributes:
        path: The nearest module that has all its linears, and `parent` the one that has the columns.
        call: The parent's first call.
        inner: The parameters that are used between the columns and the row.
        attends: Whether it mixes positions.
        residual: Whether the parent does more with its input than this region's work.
        side: The parent's further arguments with a gradient that the region uses; `direct` those not through a column.
        handed: Its arguments that a module of its own class has made, as with a position bias that layers share.
    """

    path: str
    parent: str
    columns: tuple[str, ...]
    row: str
    call: ModuleCall
    inner: frozenset[str]
    attends: bool
    residual: bool
    side: tuple[str, ...]
    direct: tuple[str, ...]
    handed: tuple[str, ...]


def is_expert(path: str) -> bool:
    """Whether `path` is in the routed experts of a mixture."""
    return any("experts" in part and "shared" not in part for part in path.split("."))


def find_regions(model: PreTrainedModel, lists: Sequence[str], trace: Trace) -> list[Region]:
    """The regions in the layers of `lists`. They may overlap."""
    layers = [f"{path}.{index}" for path in lists for index in range(len(model.get_submodule(path)))]
    linears = {path: module for path, module in model.named_modules() if is_plain_linear(module) and trace.calls[path]}
    makers = {call.result: path for path in linears for call in trace.calls[path] if call.result}
    entries = {c.inputs[c.hidden] for layer in layers for c in trace.calls.get(layer, []) if c.hidden in c.inputs}
    stops = {*makers, *entries}
    feeds = {path: trace.sources(_inputs(trace, path), stops) for path in linears}
    feeders = {path: {makers[edge] for edge in found.edges if edge in makers} for path, found in feeds.items()}
    regions = []
    for row, found in feeds.items():
        layer = next((layer for layer in layers if is_within(row, layer)), None)
        fed = feeders[row]
        if layer is None or is_expert(row) or not fed or found.edges & entries - makers.keys():
            continue
        # A linear that also feeds another of them is computed by every rank, as latent attention's first ones are.
        columns = [path for path in linears if path in fed and not any(path in feeders[other] for other in fed)]
        leaks = any(column in others for column in columns for path, others in feeders.items() if path != row)
        read_twice = any(trace.uses[f"{path}.weight"] > len(trace.calls[path]) for path in (*columns, row))
        parents = {ancestors(path)[0] for path in columns}
        if leaks or read_twice or len(parents) != 1 or row in fed or not is_within(parent := parents.pop(), layer):
            continue
        if trace.calls[parent] and (region := _describe(model, trace, parent, columns, row, fed, found)):
            regions.append(region)
    return regions


def _inputs(trace: Trace, path: str) -> list[Edge]:
    return [edge for call in trace.calls[path] for edge in call.inputs.values()]


def _describe(
    model: nn.Module, trace: Trace, parent: str, columns: list[str], row: str, fed: set[str], found: Sources
) -> Region | None:
    call = trace.calls[parent][0]
    into_row = _inputs(trace, row)[:1]
    arguments = set(call.inputs.values())
    projected = {each.result for path in fed for each in trace.calls[path] if each.result}
    inner = trace.sources(into_row, arguments | projected)
    whole = trace.sources(into_row, arguments)
    if not all(is_within(path, parent) for path in inner.parameters):
        return None
    after = Sources()
    if is_within(row, parent):
        after = trace.sources([call.result], arguments | {each.result for each in trace.calls[row] if each.result})
    hidden = call.inputs.get(call.hidden or "")
    stray = not all(is_within(path, parent) for path in whole.parameters) or hidden not in whole.edges
    names = (name for name, _ in model.get_submodule(parent).named_parameters(prefix=parent))
    stray |= any(trace.uses[name] and name not in whole.parameters and not is_within(name, row) for name in names)
    residual = stray or bool(after.parameters or after.edges & whole.edges)
    if residual and len(fed) > len(columns):
        return None
    kin = [path for path, module in model.named_modules() if type(module) is type(model.get_submodule(parent))]
    made = [
        t for path in kin for each in trace.calls[path] if each.end < call.start for t in tensors_in(each.returned)[1:]
    ]
    others = {name: edge for name, edge in call.inputs.items() if name != call.hidden}
    return Region(
        path=next(above for above in ancestors(row) if is_within(parent, above)),
        parent=parent,
        columns=tuple(sorted(columns, key=lambda path: trace.calls[path][0].start)),
        row=row,
        call=call,
        inner=frozenset(inner.parameters),
        attends=any(map(_MIXES_POSITIONS.search, found.operations)),
        residual=residual,
        side=tuple(name for name, edge in others.items() if edge in whole.edges),
        direct=tuple(name for name, edge in others.items() if edge in inner.edges),
        handed=tuple(name for name in call.values if any(call.given[name] is tensor for tensor in made)),
    )
