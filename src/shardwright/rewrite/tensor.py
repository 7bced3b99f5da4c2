"""The tensor- and sequence-parallel pass: it readies the modules to compute on the parts that `splits` gives them."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from shardwright.layers.linear import ColumnLinear, DeferringLinear, RowLinear
from shardwright.layers.regions import Regions, fan_out_memory
from shardwright.layers.state import RunState
from shardwright.layers.vocabulary import look_up_own_tokens
from shardwright.policy import Attention
from shardwright.rewrite.anatomy import Anatomy, Block, Layers, Projection
from shardwright.rewrite.editor import Editor
from shardwright.rewrite.splits import Splits, require_plain_linear


def split_modules(
    model: Any, anatomy: Anatomy, splits: Splits, state: RunState, editor: Editor
) -> dict[Layers, Regions]:
    """Rewrite the blocks and the embeddings. Returns each stack's regions, for the passes around whole layers."""
    rank = state.mesh.tp.rank
    regions = {stack: Regions(state, model.get_submodule(stack.path)) for stack in anatomy.stacks}
    for block in anatomy.blocks:
        for projection in (*block.columns, block.row):
            kind = RowLinear if projection is block.row else ColumnLinear
            _convert(model, projection, kind, state, editor)
        _mark_region(model, block, regions[anatomy.stack_of(block.layer)], editor)
        if isinstance(block.role, Attention):
            _count_own_heads(model.get_submodule(block.parent), block.role, splits.heads[block.path], rank, editor)
    for stack in anatomy.stacks:
        home = model.get_submodule(stack.home)
        if stack.role.memory in (signature := inspect.signature(home.forward)).parameters:
            editor.wrap(home, fan_out_memory, state, signature, stack.role.memory)
    if splits.tokens:
        own = splits.tokens[rank]
        for embedding in dict.fromkeys(map(model.get_submodule, anatomy.embeddings)):
            editor.note(type(embedding).__name__, "split by token")
            editor.wrap(embedding, look_up_own_tokens, state, own, splits.tokens[-1].stop)
            padding = embedding.padding_idx
            editor.set(embedding, "padding_idx", padding - own.start if padding in own else None)
    return regions


def defer_weight_gradients(model: nn.Module, anatomy: Anatomy, state: RunState, editor: Editor) -> None:
    """Give the blocks linears that can queue their weight gradients. Column and row linears can already."""
    for block in anatomy.blocks:
        for projection in (*block.columns, block.row):
            require_plain_linear(model, projection.base)
            _convert(model, projection, DeferringLinear, state, editor)


def _convert(model: nn.Module, projection: Projection, kind: type, state: RunState, editor: Editor) -> None:
    editor.become(
        model.get_submodule(projection.base),
        kind,
        state=state,
        transposed=projection.transposed,
        in_features=projection.inputs,
        out_features=projection.outputs,
    )


def _mark_region(model: nn.Module, block: Block, regions: Regions, editor: Editor) -> None:
    """Put the collectives outside any adapter, whose partial results then travel with the linear's."""
    entries = [column.path for column in block.columns]
    children = {f"{block.parent}.{name}" for name, _ in model.get_submodule(block.parent).named_parameters()}
    inside = tuple(f"{path}." for path in (*entries, block.row.path))
    # Entering at the parent sums the gradient once for all projections. Attention also reads its input's shape there.
    if isinstance(block.role, Attention) or (len(entries) > 1 and all(path.startswith(inside) for path in children)):
        entries = [block.parent]
    for path in entries:
        editor.wrap(model.get_submodule(path), regions.enter, path)
    editor.wrap(model.get_submodule(block.row.path), regions.leave, block.row.path)
    for column in block.columns:
        for name, module in model.get_submodule(column.path).named_modules(prefix=column.path):
            if isinstance(module, nn.Dropout):
                editor.wrap(module, regions.drop_replicated, name)


def _count_own_heads(
    attention: nn.Module, role: Attention, heads: list[tuple[range, range]], rank: int, editor: Editor
) -> None:
    (queries, keys), total = heads[rank], heads[-1][0].stop
    for name in role.per_head:
        if hasattr(attention, name):
            editor.set(attention, name, getattr(attention, name) * len(queries) // total)
    if hasattr(attention, role.queries_per_key):
        editor.set(attention, role.queries_per_key, len(queries) // len(keys))
