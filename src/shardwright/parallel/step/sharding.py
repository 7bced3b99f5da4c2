"""Giving this rank its share of the parameters, and running FSDP2 over them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from shardwright.common.processes import local_process_count
from shardwright.parallel.comm.axes import uses_fsdp
from shardwright.parallel.families.registry import is_shipped
from shardwright.parallel.layers.fsdp_unit import FsdpUnit
from shardwright.parallel.rewrite.editor import set_by_path
from shardwright.parallel.rewrite.frozen import as_stored
from shardwright.parallel.rewrite.memory import FLOAT, device_memory, has_room_for, sums_once_a_step
from shardwright.parallel.rewrite.param_groups import ParamGroup, root_group
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.rewrite.structure import ancestors
from shardwright.parallel.step import fsdp_state
from shardwright.parallel.step.optimizers import retire
from shardwright.parallel.step.passes import Rewritten
from shardwright.parallel.trees import map_tensors, tensors_in

if TYPE_CHECKING:
    from torch import Tensor


T = TypeVar("T")
# What FSDP leaves on the modules whose parameters it manages.
_FSDP_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_FSDP_FLAGS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
_IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


class Sharding:
    """This rank's share of a rewritten model's parameters. With `allocate`, those on the meta device get memory."""

    def __init__(self, rewritten: Rewritten, allocate: bool) -> None:
        self._allocate = allocate
        self._model = rewritten.model
        self._editor = rewritten.editor
        self._mesh = rewritten.state.mesh
        self._layout = rewritten.design.layout
        self._units: list[Any] = []
        self._watched: list[str] = []
        self._trained: list[bool] = []
        self._in_step = False
        self._in_root = False
        pending = {self._model.get_parameter(p.name): p for p in rewritten.design.placements}
        for name, buffer in self._model.named_buffers(remove_duplicate=False):
            set_by_path(self._model, name, buffer if buffer.is_meta else buffer.to(self._mesh.device))
        if uses_fsdp(self._layout):
            self._shard_fully(rewritten, pending)
        self._cut(list(pending), pending)

    def _cut(self, parameters: list[Any], pending: dict[Any, Placement]) -> None:
        mesh = self._mesh
        while parameters:
            whole = parameters.pop(0)
            if (placement := pending.pop(whole, None)) is None:
                continue
            whole = as_stored(self._model, placement, mesh.device, self._editor)
            held = mesh.pp.rank in placement.pp_ranks
            part = mesh[placement.split_axis].rank
            # Other stages' parameters stay, empty: they still tell the model its device and us whether they train.
            device = whole.device if whole.is_meta and not self._allocate else mesh.device
            dtype = placement.dtype
            shape = placement.local_shape(part) if held else (0,) * max(whole.ndim, 1)
            own = torch.empty(shape, device=device, dtype=dtype)
            if not whole.is_meta:
                values = mesh.world.broadcast(whole.detach().to(mesh.device, dtype).contiguous())
                own = placement.take(values, part) if held else own
            # A parameter that stays as it is stays the same object, so an optimiser that has it already still trains.
            alike = (own.shape, own.dtype, own.device) == (whole.shape, whole.dtype, whole.device)
            if alike and not whole.is_meta and not placement.shard and own.data_ptr() == whole.data_ptr():
                whole.grad = None
                continue
            parameter = nn.Parameter(own, whole.requires_grad)
            for path in placement.paths:
                set_by_path(self._model, path, parameter)
            if whole.requires_grad and not whole.is_meta:
                retire(whole, placement.name)

    def _shard_fully(self, rewritten: Rewritten, pending: dict[Any, Placement]) -> None:
        for module in self._model.modules():
            for name in _FSDP_HOOKS:
                rewritten.editor.set(module, name, getattr(module, name).copy())
            for name in _FSDP_FLAGS:
                rewritten.editor.set(module, name, False)
        design = rewritten.design
        units = rewritten.fsdp_units
        axes = sorted({("shard", "replicas"), *((p.shard.axis, p.replicas) for p in design.placements if p.shard)})
        meshes = {pair[0]: self._mesh.fsdp_mesh(*pair) for pair in axes}
        sure = always_used(rewritten)

        def shard(unit: FsdpUnit, group: ParamGroup) -> None:
            cuts = {self._model.get_parameter(p.name): p.shard for p in group.placements if p.shard}
            fully_shard(
                unit,
                mesh=meshes[group.axis],
                reshard_after_forward=group.layer is not None and self._layout.zero == 3,
                shard_placement_fn=lambda parameter: Shard(cuts[parameter].dim),
                mp_policy=_IN_BF16 if group.in_bf16 else MixedPrecisionPolicy(),
                ignored_params={parameter for parameter in unit.parameters() if parameter not in cuts},
            )
            unit.watch(self._model, watched := [p.name for p in group.placements if not sure(p)])
            self._watched += watched

        # Layer by layer, so that only one is ever whole here. All ranks go in one order, as `_cut` is collective.
        for index in range(len(design.structure.layers)):
            self._cut(list(rewritten.layer(index).parameters()), pending)
            for unit, group in units.items():
                if group.layer == index:
                    shard(unit, group)
        self._cut(list(pending), pending)
        root = FsdpUnit(*units, self._model)
        shard(root, root_group(design, self._mesh.pp.rank, units.values()))
        self._units = [root, *units]
        self._gradient_bytes = {p.name: FLOAT * math.prod(p.local_shape(0)) for p in design.placements}
        self._memory = min(self._mesh.world.all_gather_object(device_memory(self._mesh.device, local_process_count())))

    def run(self, function: Callable[[], T]) -> T:
        """Call `function`, which runs the model. Data-parallel ranks must make the same calls."""
        if not self._units or self._in_root:
            return function()
        results = []

        def keep() -> list[Tensor]:
            # FSDP needs to see only the tensors to differentiate, and may not keep other results as they are.
            self._in_root = True
            try:
                results.append(function())
            finally:
                self._in_root = False
            return [tensor for tensor in tensors_in(results) if tensor.requires_grad]

        seen = iter(tensors := self._units[0](keep))
        return map_tensors(lambda t: next(seen) if t.requires_grad else t, results[0]) if tensors else results[0]

    def run_gathered(self, function: Callable[[], T]) -> T:
        """`run` with all parameters gathered first, for work whose length differs between data-parallel ranks."""

        def gathered() -> T:
            for unit in self._units[1:]:
                unit.unshard()
                unit.gathered = True
            try:
                return function()
            finally:
                for unit in self._units:
                    unit.gathered = False

        return self.run(gathered)

    @contextlib.contextmanager
    def step(self, backward: bool) -> Iterator[None]:
        """Enclose all the passes of one step. Afterwards the parameters and their gradients are shards again."""
        if self._in_step:  # A loss_fn runs the model again.
            yield
            return
        late = backward and sums_once_a_step(self._layout)
        self._in_step = True
        try:
            if self._units and (trains := list(map(self._trains, self._gradient_bytes))) != self._trained:
                self._trained = trains
                fsdp_state.find_gradient_types(self._units)
            self._hold_back(late)
            yield
            if late and self._units:
                # At the end of any backward pass, FSDP sums all the gradients that it has not summed yet.
                self._hold_back(False)
                self.run(lambda: torch.zeros((), device=self._mesh.device, requires_grad=True).clone()).backward()
            if backward and self._watched:
                self._drop_unused()
        except BaseException:
            fsdp_state.forget_step(self._units)
            raise
        finally:
            self._in_step = False
            for unit in self._units:
                unit.used.clear()
                unit.reshard()

    def before_backward(self, last: bool) -> None:
        """With no pipeline and room for whole gradients, only the `last` microbatch's pass sums them."""
        if self._units:
            trained = sum(size for name, size in self._gradient_bytes.items() if self._trains(name))
            self._hold_back(not last and has_room_for(trained, self._memory))

    def _trains(self, name: str) -> bool:
        return self._model.get_parameter(name).requires_grad

    def _drop_unused(self) -> None:
        """A parameter that no rank's rows used has no gradient, as in the stock model, rather than zeros."""
        used = set().union(*(unit.used for unit in self._units))
        counts = self._mesh["loss"].sum_counts([name in used for name in self._watched], self._mesh.device)
        for name, count in zip(self._watched, counts, strict=True):
            if not count:
                self._model.get_parameter(name).grad = None

    def _hold_back(self, hold: bool) -> None:
        for unit in self._units:
            unit.set_requires_gradient_sync(not hold, recurse=False)
            keep = hold and (self._layout.zero == 2 or unit is self._units[0])
            unit.set_reshard_after_backward(not keep, recurse=False)


def always_used(rewritten: Rewritten) -> Callable[[Placement], bool]:
    """A test for the parameters that all rows use or none, so that ranks have the same gradients anyway."""
    structure = rewritten.design.structure
    blocks = [block for block in structure.blocks if block.layer < len(structure.layers)]
    modules = {projection.path for block in blocks for projection in (*block.columns, block.row)}
    modules |= {*structure.embeddings, structure.head or "", *(mixture.path for mixture in structure.mixtures)} - {""}
    if is_shipped(rewritten.policy):
        modules |= set(structure.layers)
    return lambda placement: any(path in modules for path in ancestors(placement.name))
