"""The tensor- and expert-parallel passes: they ready the modules to compute on the parts that `splits` gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from shardwright.parallel.layers import heads
from shardwright.parallel.layers.calls import argument_names
from shardwright.parallel.layers.experts import Dispatcher
from shardwright.parallel.layers.linear import ColumnLinear, DeferringLinear, RowLinear
from shardwright.parallel.layers.regions import Regions, copy_memory_to_region
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.vocabulary import look_up_own_tokens
from shardwright.parallel.policy import Attention
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.splits import Splits, require_plain_linear
from shardwright.parallel.rewrite.structure import Block, Layers, ModelStructure, Projection, ancestors, is_within, join

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IN_WORDS: dict[type, str] = {
    ColumnLinear: "column-parallel",
    RowLinear: "row-parallel",
    DeferringLinear: "split in the backward pass (zero bubble)",
}


def split_modules(
    model: PreTrainedModel, structure: ModelStructure, splits: Splits, state: RunState, editor: Editor
) -> dict[Layers, Regions]:
    """Rewrite the blocks and the embeddings. Returns each stack's regions, for the passes around whole layers."""
    rank = state.mesh.tp.rank
    stacks = (*structure.stacks, *structure.towers)
    regions = {stack: Regions(state, model.get_submodule(stack.path), stack.role.tower) for stack in stacks}
    for block in structure.blocks:
        split_block_modules(model, block, splits, regions[structure.stack_of(block.layer)], editor)
    norms = dict(structure.norms)
    for path, shares in splits.across.items():
        module = model.get_submodule(path)
        editor.note(type(module).__name__, "computed across the tp ranks")
        if norm := norms.get(path):
            editor.wrap(
                module, heads.rms_norm_across_ranks, state, shares, module, getattr(module, norm.eps), norm.offset
            )
        else:
            editor.wrap(module, heads.across_ranks, state, shares)
    for path, split in splits.overlapping.items():
        module = model.get_submodule(ancestors(path)[0])
        name = path.rpartition(".")[2]
        editor.set(module, "defers", False)  # A queued gradient would pass the hook by.
        editor.wrap(module, heads.sum_overlap, state, module, name, split.dim, split.ranges)
    for stack in stacks:
        home = model.get_submodule(stack.home)
        if stack.role.memory in (names := argument_names(home)):
            editor.wrap(home, copy_memory_to_region, state, names, stack.role.memory)
    if splits.tokens:
        own = splits.tokens[rank]
        for embedding in dict.fromkeys(map(model.get_submodule, structure.embeddings)):
            editor.note(type(embedding).__name__, "split by vocabulary")
            editor.wrap(embedding, look_up_own_tokens, state, own, splits.tokens[-1].stop)
            padding = embedding.padding_idx
            editor.set(embedding, "padding_idx", padding - own.start if padding in own else None)
    return regions


def split_block_modules(model: nn.Module, block: Block, splits: Splits, regions: Regions, editor: Editor) -> None:
    state = regions.state
    role = block.role
    parent = model.get_submodule(block.parent)
    queries, keys = splits.heads[block.row.path][state.mesh.tp.rank]
    for projection in (*block.columns, block.row):
        _convert(model, projection, RowLinear if projection is block.row else ColumnLinear, state, editor)
    _mark_region(model, block, len(queries), regions, editor)
    if not isinstance(role, Attention):
        _scale_numbers(parent, dict.fromkeys(role.per_unit, (len(queries), block.units[0])), editor)
        return
    shares = dict.fromkeys(role.per_head, (len(queries), block.units[0]))
    _scale_numbers(parent, shares | dict.fromkeys(role.per_key, (len(keys), block.units[1])), editor)
    if hasattr(parent, role.queries_per_key):
        editor.set(parent, role.queries_per_key, len(queries) // len(keys))
    for name in role.head_arguments:
        editor.wrap(parent, heads.take_own_heads, state, queries, block.units[0], argument_names(parent), name)
    for name in role.memory:
        editor.wrap(parent, copy_memory_to_region, state, argument_names(parent), name)


def split_experts(
    model: PreTrainedModel,
    structure: ModelStructure,
    splits: Splits,
    regions: dict[Layers, Regions],
    state: RunState,
    editor: Editor,
) -> None:
    """Make each mixture run this rank's experts, on the tokens that choose them."""
    for mixture in structure.mixtures:
        if owned := splits.experts.get(mixture.path):
            module = model.get_submodule(mixture.path)
            region = regions.get(structure.stack_of(mixture.layer))
            editor.note(type(module).__name__, "expert-parallel")
            editor.set(module, mixture.role.count, len(owned[state.mesh["experts"].rank]))
            editor.wrap(module, Dispatcher(state, region, owned, argument_names(module)).run)


def defer_weight_gradients(model: nn.Module, structure: ModelStructure, state: RunState, editor: Editor) -> None:
    """Give the blocks linears that can queue their weight gradients. Column and row linears can already."""
    for block in structure.blocks:
        for projection in (*block.columns, block.row):
            require_plain_linear(model, projection.base)
            _convert(model, projection, DeferringLinear, state, editor)


def _convert(model: nn.Module, projection: Projection, kind: type, state: RunState, editor: Editor) -> None:
    module = model.get_submodule(projection.base)
    editor.note(type(module).__name__, _IN_WORDS[kind])
    editor.become(
        module,
        kind,
        state=state,
        transposed=projection.transposed,
        in_features=projection.inputs,
        out_features=projection.outputs,
    )


def _mark_region(model: nn.Module, block: Block, units: int, regions: Regions, editor: Editor) -> None:
    """Put the collectives outside any adapter, whose partial results then travel with the linear's."""
    role = block.role
    parent = model.get_submodule(block.parent)
    columns = [column.path for column in block.columns]
    shared = [join(block.parent, name) for name in role.shared]
    known = (*columns, block.row.path, *shared, *(join(block.parent, name) for name in role.across))
    nothing_else = all(any(is_within(join(block.parent, n), p) for p in known) for n, _ in parent.named_parameters())
    if isinstance(role, Attention) and role.reads_width:
        editor.wrap(parent, regions.enter_narrowed, block.parent, block.row.inputs // block.units[0] * units)
        for path in columns:
            editor.wrap(model.get_submodule(path), regions.widen)
    # Attention reads its input's shape before it projects it, so positions must be gathered by then.
    elif not role.residual and (isinstance(role, Attention) or (len(columns) > 1 and nothing_else)):
        editor.wrap(parent, regions.enter, block.parent)
    else:
        for path in columns:
            editor.wrap(model.get_submodule(path), regions.enter, path)
    editor.wrap(model.get_submodule(block.row.path), regions.leave, block.row.path)
    for name, module in parent.named_modules(prefix=block.parent):
        if isinstance(module, nn.Dropout) and any(is_within(name, path) for path in (*columns, *shared)):
            editor.wrap(module, regions.drop_replicated, name)


def _scale_numbers(module: nn.Module, shares: dict[str, tuple[int, int]], editor: Editor) -> None:
    """Multiply each attribute by its share. Those of the config change for this module alone."""
    fields = {}
    for name, (own, total) in shares.items():
        field = name.removeprefix("config.")
        if (value := getattr(module if field == name else getattr(module, "config", None), field, None)) is None:
            continue
        if field == name:
            editor.set(module, name, value * own // total)
        else:
            fields[field] = value * own // total
    if fields:
        editor.set(module, "config", heads.ConfigView(module.config, fields))
