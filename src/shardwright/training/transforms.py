"""The order of all transforms."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from shardwright.comm.mesh import Mesh, offline_mesh
from shardwright.config import Layout, Options
from shardwright.errors import ModelError, PolicyError
from shardwright.layers.criterion import Criterion
from shardwright.layers.padding import Merger
from shardwright.layers.regions import refuse_attention_weights
from shardwright.layers.state import RunState
from shardwright.layers.wrappers import Holder, drop_layer
from shardwright.pipeline.ghosts import Ghosts
from shardwright.pipeline.relay import Relay
from shardwright.pipeline.router import Router
from shardwright.pipeline.runner import Pipeline
from shardwright.policy import Policy, ReplaceParameter
from shardwright.rewrite import fusion, merging, tensor
from shardwright.rewrite.design import Design, make_design
from shardwright.rewrite.editor import Editor, set_by_path
from shardwright.rewrite.placement import dp_shards
from shardwright.rewrite.rules import apply_rules, converted_parameter
from shardwright.rewrite.skeleton import skeleton_of

MARK = "_shardwright"  # The attribute of a rewritten model that holds its `Rewritten`.


@dataclass
class Rewritten:
    """A model whose modules have been rewritten, and what the passes made for running it.

    Attributes:
        parameter_rules: The policy's rules for each parameter, which whoever supplies the values applies.
        holders: What FSDP wraps, for each layer that this rank runs.
        layerdrop: The chance of skipping each layer that has one.
        owner: The `ParallelModel` that runs it, if there is one.
    """

    model: Any
    design: Design
    state: RunState
    editor: Editor
    criterion: Criterion | None
    parameter_rules: dict[str, list[ReplaceParameter]]
    notes: list[str] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    layerdrop: dict[int, float] = field(default_factory=dict)
    pipeline: Pipeline | None = None
    merger: Merger | None = None
    owner: Any = None


def refuse_second_rewrite(model: nn.Module) -> None:
    """Refuse a model that has been rewritten, in whole or in part."""
    for path, module in model.named_modules():
        if MARK in vars(module):
            where = f"{path} in {type(model).__name__}" if path else type(model).__name__
            raise PolicyError(f"{where} has already been rewritten. Call shardwright.restore on it first.")


def rewrite(
    model: Any, policy: Policy, layout: Layout, options: Options, mesh: Mesh, processes: int | None, alone: bool
) -> Rewritten:
    """Rewrite the modules of `model` and leave its parameters whole, or fail and leave it as it was.

    `alone` is for a model that the user will call, with no `ParallelModel` around it.
    """
    if not alone and getattr(model.config, "quantization_config", None):
        raise ModelError(
            f"This {type(model).__name__} is quantised, and its codes cannot be cut and trained as fp32 weights. Use "
            "the model's unquantised release."
        )
    editor = Editor()
    try:
        pending = apply_rules(model, policy.rules, editor)
        design = make_design(model, policy, layout, options, processes)
        loss = design.anatomy.loss
        criterion = Criterion(model, loss, design.anatomy.head) if loss else None
        rewritten = Rewritten(model, design, RunState(mesh), editor, criterion, pending)
        _run_passes(rewritten, alone)
        converted = {name: converted_parameter(model.get_parameter(name), name, pending[name]) for name in pending}
    except BaseException:
        editor.undo()
        raise
    for placement in design.placements:
        for path in placement.paths if placement.name in converted else ():
            set_by_path(model, path, converted[placement.name])
    for module in {model, *(model.get_submodule(stack.home) for stack in design.anatomy.stacks), model.base_model}:
        editor.set(module, MARK, rewritten)
    return rewritten


def _run_passes(rewritten: Rewritten, alone: bool) -> None:
    """Each pass that wraps a layer goes around those before it."""
    model, design, state, editor = rewritten.model, rewritten.design, rewritten.state, rewritten.editor
    layout, options, anatomy = design.layout, design.options, design.anatomy
    layers = [model.get_submodule(path) for path in anatomy.layers]
    chances = {
        stack: chance
        for stack in anatomy.stacks
        if not alone
        and stack.role.layerdrop
        and (chance := getattr(model.get_submodule(stack.home), stack.role.layerdrop))
    }
    ghosts = _ghosts(model, design, state.mesh) if layout.pp > 1 or chances else None

    # Inside the layers.
    regions = tensor.split_modules(model, anatomy, design.splits, state, editor) if layout.tp > 1 else {}
    if layout.tp == 1 and layout.schedule == "zbv":
        tensor.defer_weight_gradients(model, anatomy, state, editor)
    if layout.tp > 1 and (anatomy.embeddings or anatomy.head) and not design.splits.tokens:
        rewritten.notes.append("The vocabulary is not split: its modules have adapters, or differ in size.")
    fusion.convert_head(model, anatomy, design.splits, options, state, editor)
    if options.fuse:
        rewritten.notes += fusion.fuse_attention(model, anatomy, editor)
        fusion.fuse_norms(model, anatomy, editor)
        if alone and rewritten.criterion:
            fusion.slice_loss(model, rewritten.criterion, editor)
        if anatomy.head and not rewritten.criterion:
            rewritten.notes.append(f"The logits are whole: the policy has no Loss for {type(model).__name__}.")

    # Around the layers.
    if options.compile:
        fusion.compile_layers(model, anatomy, editor)
    for stack, region in regions.items():
        for index in stack.indices:
            editor.wrap(layers[index], region.seed_layer)
    fusion.recompute_layers(model, anatomy, options.recompute, editor)
    if options.merge_padding:
        rewritten.merger = merging.weigh_keys(model, anatomy, state, editor)
    for index, layer in enumerate(layers if dp_shards(layout) > 1 else []):
        if design.stages.ranks[design.stages.stage_of(index)] == state.mesh.pp.rank:
            rewritten.holders.append(Holder(layer))
            editor.wrap(layer, rewritten.holders[-1].run)
    for stack, chance in chances.items():
        # The model's own draw would differ between ranks, and would skip the stand-ins too.
        assert ghosts is not None and stack.role.layerdrop
        editor.set(model.get_submodule(stack.home), stack.role.layerdrop, 0.0)
        for index in stack.indices:
            rewritten.layerdrop[index] = chance
            editor.wrap(layers[index], drop_layer, state, index, partial(ghosts.layer, stack.layer_path(index)))
    for stack, region in regions.items() if layout.sequence_parallel else ():
        for index in stack.indices:
            editor.note(type(layers[index]).__name__, "split by position")
            editor.wrap(layers[index], region.split_layer, index == stack.indices[0], index == stack.indices[-1])
    if ghosts is not None and layout.pp > 1:
        rewritten.pipeline = Pipeline(model, design, state, Router(model, design, Relay(design, state), editor), ghosts)
    for stack, region in regions.items() if layout.sequence_parallel else ():
        editor.wrap(layers[stack.indices[0]], region.note_length)
    if rewritten.merger:
        merging.merge_positions(model, anatomy, rewritten.merger, editor)
    for stack in anatomy.stacks if layout.tp * layout.pp > 1 else ():
        editor.wrap(model.get_submodule(stack.home), refuse_attention_weights, model.config)


def _ghosts(model: Any, design: Design, mesh: Mesh) -> Ghosts:
    twin = skeleton_of(model).float()
    if design.layout.tp > 1:
        offline = RunState(offline_mesh(design.layout, mesh.tp.rank))
        tensor.split_modules(twin, design.anatomy, design.splits, offline, Editor())
        for placement in design.placements:
            own = nn.Parameter(twin.get_parameter(placement.name).new_empty(placement.local_shape(mesh.tp.rank)))
            for path in placement.paths:
                set_by_path(twin, path, own)
    return Ghosts(twin, mesh.device)
