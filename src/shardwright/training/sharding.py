"""Giving this rank its share of the parameters, and running FSDP2 over them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from shardwright.layers.wrappers import Holder
from shardwright.rewrite.editor import set_by_path
from shardwright.rewrite.memory import sums_once_a_step
from shardwright.rewrite.placement import Placement, dp_shards
from shardwright.training.transforms import Rewritten

# What FSDP leaves on the modules whose parameters it manages.
_FSDP_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_FSDP_FLAGS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")


class Sharding:
    """Cuts a rewritten model's parameters down to this rank's. With `allocate`, those on the meta device get memory."""

    def __init__(self, rewritten: Rewritten, allocate: bool) -> None:
        self._allocate = allocate
        self._model, self._mesh, self._layout = rewritten.model, rewritten.state.mesh, rewritten.design.layout
        self._holders: list[Any] = []
        pending = {self._model.get_parameter(p.name): p for p in rewritten.design.placements}
        for name, buffer in self._model.named_buffers(remove_duplicate=False):
            set_by_path(self._model, name, buffer if buffer.is_meta else buffer.to(self._mesh.device))
        if dp_shards(self._layout) > 1:
            self._shard_fully(rewritten, pending)
        self._cut(list(pending), pending)

    def _cut(self, parameters: list[Any], pending: dict[Any, Placement]) -> None:
        mesh = self._mesh
        while parameters:
            whole = parameters.pop(0)
            if (placement := pending.pop(whole, None)) is None:
                continue
            held = mesh.pp.rank in placement.pp_ranks
            # Other stages' parameters stay, empty: they still tell the model its device and us whether they train.
            device = whole.device if whole.is_meta and not self._allocate else mesh.device
            own = torch.empty(placement.local_shape(mesh.tp.rank) if held else 0, device=device)
            if not whole.is_meta:
                values = mesh.world.share(whole.detach().to(mesh.device, torch.float32).contiguous())
                own = placement.take(values, mesh.tp.rank) if held else own
            parameter = nn.Parameter(own, whole.requires_grad)
            for path in placement.paths:
                set_by_path(self._model, path, parameter)

    def _shard_fully(self, rewritten: Rewritten, pending: dict[Any, Placement]) -> None:
        assert self._mesh.devices is not None
        for module in self._model.modules():
            for name in _FSDP_HOOKS:
                rewritten.editor.set(module, name, getattr(module, name).copy())
            for name in _FSDP_FLAGS:
                rewritten.editor.set(module, name, False)
        options: dict[str, Any] = {"mesh": self._mesh.devices["dp"]}
        holders = {holder.held[0]: holder for holder in rewritten.holders}
        # Layer by layer, so that only one is ever whole here. All ranks go in one order, as `_cut` is collective.
        for layer in map(self._model.get_submodule, rewritten.design.anatomy.layers):
            self._cut(list(layer.parameters()), pending)
            if layer in holders:
                fully_shard(holders[layer], reshard_after_forward=self._layout.zero == 3, **options)
        self._cut(list(pending), pending)
        root = Holder(*rewritten.holders, self._model)
        absent = {p for p in rewritten.design.placements if self._mesh.pp.rank not in p.pp_ranks}
        ignored = {self._model.get_parameter(placement.name) for placement in absent}
        fully_shard(root, reshard_after_forward=False, ignored_params=ignored | self._in_layers(rewritten), **options)
        self._holders = [root, *rewritten.holders]

    def _in_layers(self, rewritten: Rewritten) -> set[Any]:
        return {parameter for holder in rewritten.holders for parameter in holder.parameters()}

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`, which runs the model. Data-parallel ranks must make the same calls."""
        if not self._holders:
            return function()
        results = []

        def keep() -> Any:
            # FSDP needs to see only a tensor to differentiate, and may not keep other results as they are.
            results.append(function())
            return results[0] if isinstance(results[0], Tensor) else None

        seen = self._holders[0](keep)
        return results[0] if seen is None else seen

    def run_gathered(self, function: Callable[[], Any]) -> Any:
        """`run` with all parameters gathered first, for work whose length differs between data-parallel ranks."""

        def gathered() -> Any:
            for holder in self._holders[1:]:
                holder.unshard()
                holder.gathered = True
            return function()

        return self.run(gathered)

    @contextlib.contextmanager
    def step(self, backward: bool) -> Iterator[None]:
        """Around all the passes of one step. Afterwards the parameters and their gradients are shards again."""
        late = backward and sums_once_a_step(self._layout)
        try:
            self._hold_back(late)
            yield
            if late and self._holders:
                # At the end of any backward pass, FSDP sums all the gradients that it has not summed yet.
                self._hold_back(False)
                self.run(lambda: torch.zeros((), device=self._mesh.device, requires_grad=True).clone()).backward()
        finally:
            for holder in self._holders:
                holder.gathered = False
                holder.reshard()

    def _hold_back(self, hold: bool) -> None:
        for holder in self._holders:
            holder.set_requires_gradient_sync(not hold, recurse=False)
            keep = hold and (self._layout.zero == 2 or holder is self._holders[0])
            holder.set_reshard_after_backward(not keep, recurse=False)
