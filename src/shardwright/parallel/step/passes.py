"""The order of all transforms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import nn

from shardwright.errors import ModelError, PolicyError
from shardwright.parallel.comm.mesh import Mesh, offline_mesh
from shardwright.parallel.families.registry import is_shipped
from shardwright.parallel.layers import wrappers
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
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.pipeline.relay import Relay
from shardwright.parallel.pipeline.router import Router
from shardwright.parallel.pipeline.runner import Pipeline
from shardwright.parallel.pipeline.stubs import MetaStubs
from shardwright.parallel.policy import Mlp, Policy, ReplaceParameter
from shardwright.parallel.rewrite import context, frozen, fusion, merging, notes, tensor
from shardwright.parallel.rewrite.design import Design, make_design
from shardwright.parallel.rewrite.editor import Editor, set_by_path
from shardwright.parallel.rewrite.param_groups import ParamGroup, layer_groups
from shardwright.parallel.rewrite.rules import apply_rules, converted_parameter
from shardwright.parallel.rewrite.skeleton import skeleton_of
from shardwright.parallel.rewrite.structure import Layers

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
    notes: list[str] = field(default_factory=list)
    regions: dict[Layers, Regions] = field(default_factory=dict)
    fsdp_units: dict[FsdpUnit, ParamGroup] = field(default_factory=dict)
    layerdrop: dict[int, float] = field(default_factory=dict)
    stubs: MetaStubs | None = None
    router: Router | None = None
    pipeline: Pipeline | None = None
    balance: RouterBalance | None = None
    skips_padding: bool = False
    merger: Merger | None = None
    context: Context | None = None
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
    if not alone and getattr(model.config, "quantization_config", None):
        raise ModelError(
            f"This {type(model).__name__} is quantised, and its codes cannot be cut and trained as fp32 weights. Use "
            "the model's unquantised release."
        )
    editor = Editor()
    try:
        pending = apply_rules(model, policy.rules, editor)
        design = make_design(model, policy, layout, options, processes)
        loss = design.structure.loss
        criterion = Criterion(model, loss, design.structure.head) if loss else None
        rewritten = Rewritten(model, policy, alone, design, RunState(mesh), editor, criterion, pending)
        rewritten.notes += notes.about(model, design)
        for apply in _STEPS:
            apply(rewritten)
        converted = {name: converted_parameter(model.get_parameter(name), name, pending[name]) for name in pending}
    except BaseException:
        editor.undo()
        raise
    for placement in design.placements:
        for path in placement.paths if placement.name in converted else ():
            set_by_path(model, path, converted[placement.name])
    for module in {model, *(model.get_submodule(stack.home) for stack in design.structure.stacks), model.base_model}:
        editor.set(module, MARK, rewritten)
    return rewritten


def make_stubs(r: Rewritten) -> None:
    """Copy the model's shapes, before any wrapper is on it, for the layers that will be passed over."""
    design = r.design
    rank = r.state.mesh.tp.rank
    if design.layout.pp == 1 and not _layerdrop_chances(r):
        return
    twin = skeleton_of(r.model).float()
    if design.layout.tp > 1:
        tensor.split_modules(
            twin, design.structure, design.splits, RunState(offline_mesh(design.layout, rank)), Editor()
        )
        for placement in (placement for placement in design.placements if placement.split_axis == "tp"):
            own = nn.Parameter(twin.get_parameter(placement.name).new_empty(placement.local_shape(rank)))
            for path in placement.paths:
                set_by_path(twin, path, own)
    r.stubs = MetaStubs(twin, design.structure, r.state.mesh.device)


def apply_tp(r: Rewritten) -> None:
    """Column and row linears, with the collectives around them. Zero-bubble pipelines need such linears too."""
    design = r.design
    if design.layout.tp > 1:
        r.regions = tensor.split_modules(r.model, design.structure, design.splits, r.state, r.editor)
    elif design.layout.schedule == "zbv":
        tensor.defer_weight_gradients(r.model, design.structure, r.state, r.editor)


def apply_ep(r: Rewritten) -> None:
    """Tokens go to the ranks with their experts, and routers count their choices over the global batch."""
    structure = r.design.structure
    tensor.split_experts(r.model, structure, r.design.splits, r.regions, r.state, r.editor)
    if structure.loss and structure.loss.router and not r.alone:
        r.balance = RouterBalance(r.model, structure.loss.router, r.state)
        for index, path in enumerate(structure.routers):
            r.editor.wrap(r.model.get_submodule(path), r.balance.watch, index)


def apply_sync_batch_norm(r: Rewritten) -> None:
    """Batch norms take their statistics over all data-parallel ranks."""
    for module in r.model.modules() if r.design.layout.dp > 1 else ():
        if isinstance(module, BATCH_NORMS):
            r.editor.note(type(module).__name__, "synchronised")
            r.editor.wrap(module, synchronised, r.state, module)


def apply_fusion(r: Rewritten) -> None:
    """Fused attention and norms, and a head that takes part in the loss."""
    structure = r.design.structure
    options = r.design.options
    fusion.convert_head(r.model, structure, r.design.splits, options, r.state, r.editor)
    if options.fuse:
        r.notes += fusion.fuse_attention(r.model, structure, r.editor)
        fusion.fuse_norms(r.model, structure, r.editor)
        if r.alone and r.criterion:
            fusion.slice_loss(r.model, r.criterion, r.editor)


def apply_frozen_dtype(r: Rewritten) -> None:
    """Modules whose weights may be stored in bf16 widen them as they compute."""
    if r.design.options.frozen_dtype:
        frozen.widen_modules(r.model, r.design, r.state, r.editor)


def apply_compile(r: Rewritten) -> None:
    """`torch.compile` for each layer."""
    if r.design.options.compile:
        fusion.compile_layers(r.model, r.design.structure, r.editor)


def apply_attention_plans(r: Rewritten) -> None:
    """On a GPU, only a shape that is likely to repeat goes to cuDNN. Compiled layers choose when they are compiled."""
    if r.state.mesh.device.type == "cuda" and not r.design.options.compile:
        for index in range(len(r.design.structure.layers)):
            r.editor.wrap(r.layer(index), wrappers.plan_one_shape, [])


def apply_unpadding(r: Rewritten) -> None:
    """For a rank with whole rows and one microbatch at a time, of a family that mixes positions in attention alone."""
    structure, layout, options = r.design.structure, r.design.layout, r.design.options
    whole_rows = layout.tp * layout.pp * layout.cp == 1 and len(structure.stacks) == 1
    if whole_rows and options.fuse and not options.compile and is_shipped(r.policy) and not r.alone:
        for block in structure.blocks:
            if isinstance(block.role, Mlp) and block.path not in structure.layers:
                r.editor.wrap(r.model.get_submodule(block.path), skip_padding, r.state)
                r.skips_padding = True


def apply_tp_seeds(r: Rewritten) -> None:
    """Each layer seeds its own dropout, so that ranks agree on it where they replicate a tensor."""
    for stack, region in r.regions.items():
        for index in stack.indices:
            r.editor.wrap(r.layer(index), region.seed_layer)


def apply_activation_checkpointing(r: Rewritten) -> None:
    """Some layers recompute their activations."""
    fusion.recompute_layers(r.model, r.design.structure, r.design.options.recompute, r.state, r.editor)


def apply_key_weights(r: Rewritten) -> None:
    """Attention weighs each merged position by the size of its group."""
    if r.design.options.merge_padding:
        r.merger = merging.weigh_keys(r.model, r.design.structure, r.state, r.editor)


def apply_fsdp(r: Rewritten) -> None:
    """This rank's layers run through FSDP units, for `Sharding` to hand to FSDP."""
    for group in layer_groups(r.design, r.state.mesh.pp.rank):
        assert group.layer is not None
        r.fsdp_units[unit := FsdpUnit(r.layer(group.layer))] = group
        r.editor.wrap(r.layer(group.layer), unit.run)


def apply_layerdrop(r: Rewritten) -> None:
    """One draw for all ranks decides which layers a step skips."""
    for stack, chance in _layerdrop_chances(r).items():
        assert r.stubs and stack.role.layerdrop
        home = r.model.get_submodule(stack.home)
        above, _, name = stack.role.layerdrop.rpartition(".")
        r.editor.wrap(home, wrappers.without_own_layerdrop, attrgetter(above)(home) if above else home, name)
        for index in stack.indices:
            r.layerdrop[index], layer = chance, r.layer(index)
            if stack.role.hands_on:
                r.editor.wrap(
                    layer, wrappers.drop_handing_on, r.state, index, argument_names(layer), stack.role.hands_on
                )
            else:
                r.editor.wrap(
                    layer, wrappers.drop_layer, r.state, index, partial(r.stubs.layer, stack.layer_path(index))
                )


def apply_sequence_parallel(r: Rewritten) -> None:
    """Each stack's positions are scattered before its first layer, and gathered after its last."""
    for stack in r.design.structure.stacks if r.design.layout.sequence_parallel else ():
        for index in stack.indices:
            r.editor.note(type(r.layer(index)).__name__, "split by position")
            first = index == stack.indices[0]
            last = index == stack.indices[-1]
            r.editor.wrap(r.layer(index), r.regions[stack].split_layer, first, last)


def apply_cp(r: Rewritten) -> None:
    """Each rank runs the layers on its own positions, and attention on its own heads."""
    if r.design.layout.cp > 1:
        r.context = context.split_positions(r.model, r.design.structure, r.state, r.editor)


def apply_pp(r: Rewritten) -> None:
    """A route decides what each module does on each stage."""
    design = r.design
    if design.layout.pp > 1:
        assert r.stubs
        r.router = Router(r.model, design, Relay(design, r.state), r.editor)
        r.pipeline = Pipeline(r.model, design, r.state, r.router, r.stubs)
        for path in design.stages.replicated:
            r.editor.wrap(r.model.get_submodule(path), wrappers.same_on_all_stages, r.state, path)


def apply_stack_entrances(r: Rewritten) -> None:
    """What every stage does on entering a stack, also one that only stands in for its first layer."""
    structure = r.design.structure
    layout = r.design.layout
    for stack in structure.stacks if layout.sequence_parallel else ():
        r.editor.wrap(r.layer(stack.indices[0]), r.regions[stack].note_length)
    if r.context:
        r.editor.wrap(r.layer(0), r.context.note_length)
    if r.merger:
        merging.merge_positions(r.model, structure, r.merger, r.editor)
    for stack in structure.stacks if layout.dp > 1 and (structure.towers or structure.replicated) else ():
        r.editor.wrap(r.layer(stack.indices[0]), wrappers.always_differentiated)
    for stack in (*structure.stacks, *structure.towers) if layout.tp * layout.pp * layout.cp > 1 else ():
        r.editor.wrap(r.model.get_submodule(stack.home), refuse_attention_weights, r.model.config)


def _layerdrop_chances(r: Rewritten) -> dict[Layers, float]:
    stacks = [stack for stack in r.design.structure.stacks if not r.alone]
    chances = {s: attrgetter(s.role.layerdrop)(r.model.get_submodule(s.home)) for s in stacks if s.role.layerdrop}
    return {stack: chance for stack, chance in chances.items() if chance}


# From the inside out: a step that wraps a layer goes around those before it.
_STEPS = (
    make_stubs,
    apply_tp,
    apply_ep,
    apply_sync_batch_norm,
    apply_fusion,
    apply_frozen_dtype,
    apply_compile,
    apply_attention_plans,
    apply_unpadding,
    apply_tp_seeds,
    apply_activation_checkpointing,
    apply_key_weights,
    apply_fsdp,
    apply_layerdrop,
    apply_sequence_parallel,
    apply_cp,
    apply_pp,
    apply_stack_entrances,
)
