"""The order of all transforms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import nn

from shardwright.errors import PolicyError
from shardwright.parallel.comm.axes import uses_fsdp
from shardwright.parallel.comm.mesh import Mesh, offline_mesh
from shardwright.parallel.families.registry import is_shipped
from shardwright.parallel.layers import lockstep, widening, wrappers
from shardwright.parallel.layers.balance import RouterBalance
from shardwright.parallel.layers.batch_norm import BATCH_NORMS, synchronised
from shardwright.parallel.layers.calls import argument_names
from shardwright.parallel.layers.context import Context
from shardwright.parallel.layers.criterion import Criterion
from shardwright.parallel.layers.fsdp_unit import FsdpUnit
from shardwright.parallel.layers.padding import Merger
from shardwright.parallel.layers.regions import Regions, refuse_attention_weights
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.unpadding import skip_padding
from shardwright.parallel.layers.user_code import is_users
from shardwright.parallel.layout import Layout, Options, world_size
from shardwright.parallel.pipeline.relay import Relay
from shardwright.parallel.pipeline.router import Router
from shardwright.parallel.pipeline.runner import Pipeline
from shardwright.parallel.pipeline.stubs import MetaStubs
from shardwright.parallel.policy import Mlp, Policy, ReplaceParameter, RouterLoss
from shardwright.parallel.rewrite import context, frozen, fusion, merging, notes, tensor
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.design import Design, make_design
from shardwright.parallel.rewrite.editor import Editor, set_by_path
from shardwright.parallel.rewrite.param_groups import ParamGroup, layer_groups
from shardwright.parallel.rewrite.quantised import refuse_quantised
from shardwright.parallel.rewrite.rules import apply_rules, converted_parameter
from shardwright.parallel.rewrite.skeleton import body_of, skeleton_of, without_hub_kernels
from shardwright.parallel.rewrite.structure import Layers, ModelStructure
from shardwright.parallel.step.hooks import Hooks, run_within
from shardwright.parallel.step.row_sharing import RowSharing

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MARK = "_shardwright"  # The attribute of a rewritten model that holds its `Rewritten`.


@dataclass
class Rewritten:
    """A model whose modules have been rewritten, and what the passes made for running it.

    Attributes:
        parameter_rules: The policy's rules for each parameter, which whoever supplies the values applies.
        skips_padding: Whether its MLPs can leave out a batch's padding.
        alone: Whether the user will call it, with no `ParallelModel` around it.
        fsdp_units: What FSDP wraps in the layers that this rank runs, each with its parameters.
        layerdrop: The chance of skipping each layer that has one.
        before_generating: A check to make once, before the first `generate`.
        owner: The `ParallelModel` that runs it, if there is one.
    """

    model: PreTrainedModel
    policy: Policy
    alone: bool
    design: Design
    state: RunState
    editor: Editor
    criterion: Criterion | None
    parameter_rules: dict[str, list[ReplaceParameter]]
    hooks: Hooks
    notes: list[str] = field(default_factory=list)
    fsdp_units: dict[FsdpUnit, ParamGroup] = field(default_factory=dict)
    layerdrop: dict[int, float] = field(default_factory=dict)
    router: Router | None = None
    pipeline: Pipeline | None = None
    balance: RouterBalance | None = None
    skips_padding: bool = False
    merger: Merger | None = None
    before_generating: Callable[[], None] | None = None
    owner: Any = None

    def layer(self, index: int) -> nn.Module:
        """A layer, counted over all stacks."""
        return self.model.get_submodule(self.design.structure.stack_of(index).layer_path(index))


def refuse_second_rewrite(model: nn.Module) -> None:
    """Refuse a model that has been rewritten, in whole or in part."""
    for path, module in model.named_modules():
        if MARK in vars(module):
            where = f"{path} in {type(model).__name__}" if path else type(model).__name__
            raise PolicyError(f"{where} has already been rewritten. Call shardwright.restore on it first.")


def rewrite(
    model: PreTrainedModel,
    policy: Policy,
    layout: Layout,
    options: Options,
    mesh: Mesh,
    processes: int | None,
    alone: bool,
) -> Rewritten:
    """Rewrite the modules of `model` and leave its parameters whole, or fail and leave it as it was."""
    if not alone:
        refuse_quantised(model)
    editor = Editor()
    try:
        without_hub_kernels(model, editor)
        pending = apply_rules(model, policy.rules, editor)
        design = make_design(model, policy, layout, options, processes)
        loss = design.structure.loss
        criterion = Criterion(model, loss, design.structure.head) if loss else None
        state = RunState(mesh)
        hooks = Hooks(model, design, state)
        rewritten = Rewritten(model, policy, alone, design, state, editor, criterion, pending, hooks)
        _apply_passes(rewritten)
        converted = {name: converted_parameter(model.get_parameter(name), name, pending[name]) for name in pending}
    except BaseException:
        editor.undo()
        raise
    for placement in design.placements:
        if placement.name in converted:
            for path in placement.paths:
                set_by_path(model, path, converted[placement.name])
    for module in {model, *(model.get_submodule(stack.home) for stack in design.structure.stacks), body_of(model)}:
        editor.set(module, MARK, rewritten)
    if not alone:
        hooks.note_model(fused_attention=fusion.FUSED_ATTENTION in editor.changes)
    return rewritten


def _apply_passes(r: Rewritten) -> None:
    """Run the passes from the inside out: one that wraps a layer goes around those before it."""
    design = r.design
    structure = design.structure
    layout = design.layout
    options = design.options
    r.notes = notes.about(r.model, design)
    if not r.alone and world_size(layout) == 1:
        apply_outside_parameters(r)
    chances = {} if r.alone else _layerdrop_chances(r.model, structure)
    stubs = make_stubs(r.model, design, r.state.mesh) if layout.pp > 1 or chances else None
    regions: dict[Layers, Regions] = {}
    if layout.tp > 1:
        regions = tensor.split_modules(r.model, structure, design.splits, r.state, r.editor)
    elif layout.schedule == "zbv":
        tensor.defer_weight_gradients(r.model, structure, r.state, r.editor)
    tensor.split_experts(r.model, structure, design.splits, regions, r.state, r.editor)
    if structure.loss and structure.loss.router and not r.alone:
        r.balance = apply_router_balance(r, structure.loss.router)
    rows = RowSharing(r.model, r.state, r.editor) if layout.dp > 1 and is_any_module(r.model) else None
    if layout.dp > 1 and rows is None:
        apply_sync_batch_norm(r)
    fusion.convert_head(r.model, structure, design.splits, options, r.state, r.editor)
    if options.fuse:
        r.notes += fusion.fuse_attention(r.model, structure, r.editor)
        fusion.fuse_norms(r.model, structure, r.editor)
        if r.alone and r.criterion:
            fusion.slice_loss(r.model, r.criterion, r.editor)
    if options.precision == "bf16":
        apply_experts_precision(r)
    frozen.widen_modules(r.model, design, r.state, r.editor)
    if options.compile:
        fusion.compile_layers(r.model, structure, r.editor)
    else:
        apply_attention_plans(r)
        r.skips_padding = apply_unpadding(r)
        if options.fuse and not r.alone:
            fusion.save_memory(r.model, structure, r.state, r.editor)
    apply_tp_seeds(r, regions)
    apply_activation_checkpointing(r)
    if options.merge_padding:
        r.merger = merging.weigh_keys(r.model, structure, r.state, r.editor)
    if stubs or uses_fsdp(layout):
        apply_hook_routes(r)
    if is_any_module(r.model):
        apply_any_module(r, rows)
        return
    r.fsdp_units = apply_fsdp(r)
    if stubs:
        r.layerdrop = apply_layerdrop(r, chances, stubs)
    if layout.sequence_parallel:
        apply_sequence_parallel(r, regions)
    positions = context.split_positions(r.model, structure, r.state, r.editor) if layout.cp > 1 else None
    if stubs and layout.pp > 1:
        r.router, r.pipeline = apply_pp(r, stubs)
    apply_stack_entrances(r, regions, positions)


def make_stubs(model: PreTrainedModel, design: Design, mesh: Mesh) -> MetaStubs:
    """Copy the model's shapes, before any wrapper is on it, for the layers that will be passed over."""
    twin = skeleton_of(model).float()
    if design.layout.tp > 1:
        state = RunState(offline_mesh(design.layout, mesh.tp.rank))
        tensor.split_modules(twin, design.structure, design.splits, state, Editor())
        for placement in (placement.unpacked for placement in design.placements if placement.split_axis == "tp"):
            own = nn.Parameter(twin.get_parameter(placement.name).new_empty(placement.local_shape(mesh.tp.rank)))
            for path in placement.paths:
                set_by_path(twin, path, own)
    return MetaStubs(twin, design.structure, mesh.device)


def apply_outside_parameters(r: Rewritten) -> None:
    """On one device a user's `forward` may use parameters from outside the model. The self-check refuses it on more."""
    if any(is_users(vars(module).get("forward")) for module in r.model.modules()):
        r.editor.wrap(r.model, r.hooks.find_outside_parameters)


def apply_router_balance(r: Rewritten, role: RouterLoss) -> RouterBalance:
    """Routers count their choices over the global batch."""
    balance = RouterBalance(r.model, role, r.state)
    for index, path in enumerate(r.design.structure.routers):
        r.editor.wrap(r.model.get_submodule(path), balance.watch, index)
    return balance


def apply_sync_batch_norm(r: Rewritten) -> None:
    """Batch norms take their statistics over all data-parallel ranks."""
    for module in r.model.modules():
        if isinstance(module, BATCH_NORMS):
            r.editor.note(type(module).__name__, "synchronised over the dp ranks")
            r.editor.wrap(module, synchronised, r.state, module)


def apply_experts_precision(r: Rewritten) -> None:
    """transformers' grouped products of experts pass autocast by, so their weights are cast for them."""
    for mixture in r.design.structure.mixtures:
        module = r.model.get_submodule(mixture.base)
        r.editor.wrap(module, widening.with_autocast_weights, module)


def apply_attention_plans(r: Rewritten) -> None:
    """On a GPU, only a shape that is likely to repeat goes to cuDNN. Compiled layers choose when they are compiled."""
    if r.state.mesh.device.type == "cuda":
        for index in range(len(r.design.structure.layers)):
            r.editor.wrap(r.layer(index), wrappers.plan_one_shape, [])


def apply_unpadding(r: Rewritten) -> bool:
    """Make the MLPs skip padding, and return whether any does.

    A rank needs whole rows and one microbatch at a time, of a family that mixes positions in attention alone.
    """
    structure = r.design.structure
    layout = r.design.layout
    whole_rows = layout.tp * layout.pp * layout.cp == 1 and len(structure.stacks) == 1
    if r.alone or not (whole_rows and r.design.options.fuse and is_shipped(r.policy)):
        return False
    mlps = [block for block in structure.blocks if isinstance(block.role, Mlp) and block.path not in structure.layers]
    for block in mlps:
        r.editor.wrap(r.model.get_submodule(block.path), skip_padding, r.state)
    return bool(mlps)


def apply_tp_seeds(r: Rewritten, regions: dict[Layers, Regions]) -> None:
    """Each layer seeds its own dropout, so that ranks agree on it where they replicate a tensor."""
    for stack, region in regions.items():
        for index in stack.indices:
            r.editor.wrap(r.layer(index), region.seed_layer)


def apply_activation_checkpointing(r: Rewritten) -> None:
    for index in sorted(fusion.recomputed_layers(r.design.structure, r.design.options.recompute)):
        layer = r.layer(index)
        if next(layer.parameters(), None) is None:  # Such as an activation, which may write to its input.
            continue
        r.editor.note(type(layer).__name__, "recomputed in the backward pass")
        r.editor.wrap(layer, wrappers.recompute, r.state, layer)


def apply_hook_routes(r: Rewritten) -> None:
    """Hooks go inside the wrappers that gather a module's parameters, or that decide whether it runs."""
    for module in dict.fromkeys(map(r.model.get_submodule, (*r.design.structure.layers, *r.design.stages.units))):
        r.hooks.routed.add(module)
        r.editor.wrap(module, run_within, module)


def apply_fsdp(r: Rewritten) -> dict[FsdpUnit, ParamGroup]:
    """This rank's layers run through FSDP units, for `Sharding` to hand to FSDP."""
    units = {}
    for group in layer_groups(r.design, r.state.mesh.pp.rank):
        assert group.layer is not None
        unit = FsdpUnit(r.layer(group.layer))
        r.editor.wrap(r.layer(group.layer), unit.run)
        units[unit] = group
    return units


def apply_any_module(r: Rewritten, rows: RowSharing | None) -> None:
    """Ranks share out the rows of what calls they can. Only with zero=3 must they run the same layers."""
    layout = r.design.layout
    layers = [r.layer(index) for index in range(len(r.design.structure.layers))]
    if layout.zero == 3 and uses_fsdp(layout):
        for index in {group.layer for group in layer_groups(r.design, 0) if group.layer is not None}:
            r.editor.wrap(layers[index], lockstep.with_own_outputs)
        r.fsdp_units = apply_fsdp(r)
    for unit, group in r.fsdp_units.items():
        assert group.layer is not None
        r.editor.wrap(layers[group.layer], lockstep.in_lockstep, r.state, unit, group.layer)
    if r.fsdp_units:
        r.editor.wrap(r.model, lockstep.in_lockstep, r.state, next(iter(r.fsdp_units)), lockstep.END)
    if rows:
        rows.wrap_calls(set(layers), r.editor)


def apply_layerdrop(r: Rewritten, chances: dict[Layers, float], stubs: MetaStubs) -> dict[int, float]:
    """One draw for all ranks decides which layers a step skips. Returns each layer's chance."""
    for stack in chances:
        assert stack.role.layerdrop
        home = r.model.get_submodule(stack.home)
        above, _, name = stack.role.layerdrop.rpartition(".")
        r.editor.wrap(home, wrappers.without_own_layerdrop, attrgetter(above)(home) if above else home, name)
        for index in stack.indices:
            layer = r.layer(index)
            if handed := stack.role.hands_on:
                r.editor.wrap(layer, wrappers.drop_handing_on, r.state, index, argument_names(layer), handed)
            else:
                r.editor.wrap(layer, wrappers.drop_layer, r.state, index, partial(stubs.layer, stack.layer_path(index)))
    return {index: chance for stack, chance in chances.items() for index in stack.indices}


def apply_sequence_parallel(r: Rewritten, regions: dict[Layers, Regions]) -> None:
    """Each stack's positions are scattered before its first layer, and gathered after its last."""
    for stack in r.design.structure.stacks:
        for index in stack.indices:
            r.editor.note(type(r.layer(index)).__name__, "sequence-parallel")
            first = index == stack.indices[0]
            last = index == stack.indices[-1]
            r.editor.wrap(r.layer(index), regions[stack].split_layer, first, last)


def apply_pp(r: Rewritten, stubs: MetaStubs) -> tuple[Router, Pipeline]:
    """A route decides what each module does on each stage."""
    router = Router(r.model, r.design, Relay(r.design, r.state), r.editor)
    for path in r.design.stages.replicated:
        r.editor.wrap(r.model.get_submodule(path), wrappers.same_on_all_stages, r.state, path)
    return router, Pipeline(r.model, r.design, r.state, router, stubs)


def apply_stack_entrances(r: Rewritten, regions: dict[Layers, Regions], positions: Context | None) -> None:
    """Add what every stage does on entering a stack, also a stage that only stands in for its first layer."""
    structure = r.design.structure
    layout = r.design.layout
    if layout.sequence_parallel:
        for stack in structure.stacks:
            r.editor.wrap(r.layer(stack.indices[0]), regions[stack].note_length)
    if positions:
        r.editor.wrap(r.layer(0), positions.note_length)
    if r.merger:
        merging.merge_positions(r.model, structure, r.merger, r.editor)
    if layout.dp > 1 and (structure.towers or structure.replicated):
        for stack in structure.stacks:
            r.editor.wrap(r.layer(stack.indices[0]), wrappers.always_differentiated)
    if layout.tp * layout.pp * layout.cp > 1:
        for stack in (*structure.stacks, *structure.towers):
            r.editor.wrap(r.model.get_submodule(stack.home), refuse_attention_weights, r.model.config)


def _layerdrop_chances(model: PreTrainedModel, structure: ModelStructure) -> dict[Layers, float]:
    chances = {
        s: attrgetter(s.role.layerdrop)(model.get_submodule(s.home)) for s in structure.stacks if s.role.layerdrop
    }
    return {stack: chance for stack, chance in chances.items() if chance}
