"""A user's hooks on parameters. The backward pass has only terms and shares, so they run when it is over."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import PolicyError
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.layers.user_code import is_users_hook
from shardwright.parallel.rewrite.hook_sites import require_whole_parameter
from shardwright.parallel.rewrite.placement import Placement

_ON_GRADIENT = "_backward_hooks"
_AFTER_ADDING = "_post_accumulate_grad_hooks"


class GradientHooks:
    """The hooks on a model's parameters, and on those that sharding has replaced. Make one before that."""

    def __init__(self, model: nn.Module, placements: Sequence[Placement]) -> None:
        self._model = model
        self._placements = placements
        parameters = {placement.name: model.get_parameter(placement.name) for placement in placements}
        self._former = {name: weakref.ref(parameter) for name, parameter in parameters.items()}
        # Handles remove their hooks from these dicts, which so outlive the parameters.
        self._tables = {
            (name, kind): table
            for name, parameter in parameters.items()
            for kind in (_ON_GRADIENT, _AFTER_ADDING)
            if (table := getattr(parameter, kind)) is not None
        }
        self._owners = [(model.get_submodule(p.name.rpartition(".")[0]), p.name.split(".")[-1]) for p in placements]
        self._hooks: dict[str, dict[str, list[Any]]] = {}
        self._added: list[str] = []

    @property
    def exist(self) -> bool:
        """Whether the last passes had any. One that steps an optimiser may leave no gradient."""
        return bool(self._hooks)

    def former_name(self, tensor: Tensor) -> str | None:
        """The name that `tensor` had in the model, if it had one."""
        return next((name for name, former in self._former.items() if former() is tensor), None)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Enclose passes in which no hook is to run."""
        self._hooks = {}
        self._added = []
        silenced: list[tuple[dict[int, Any], int, Any]] = []
        for placement, (module, name) in zip(self._placements, self._owners, strict=True):
            parameter = module._parameters.get(name)
            former = self._former[placement.name]()
            for kind in (_ON_GRADIENT, _AFTER_ADDING):
                early = getattr(former, kind, None) or self._tables.get((placement.name, kind))
                late = getattr(parameter, kind, None)
                if early or late:
                    silenced += self._collect(placement, kind, early or {}, late or {})
        for table, key, _ in silenced:
            table[key] = _nothing
        try:
            yield
        finally:
            for table, key, hook in silenced:
                if key in table:
                    table[key] = hook

    def _collect(
        self, placement: Placement, kind: str, early: dict[int, Any], late: dict[int, Any]
    ) -> list[tuple[dict[int, Any], int, Any]]:
        """Note a parameter's hooks, and return those that autograd would call."""
        hooks = {key: hook for key, hook in (early | late).items() if is_users_hook(hook)}
        for key, hook in hooks.items():
            if kind == _AFTER_ADDING or key not in early:
                require_whole_parameter(placement, hook)
        if hooks:
            self._hooks.setdefault(placement.name, {})[kind] = list(hooks.values())
        return [(late, key, hook) for key, hook in hooks.items() if key in late]

    @torch.no_grad()
    def run(self, shards: Shards) -> None:
        """Give each hook the whole gradient of this call, and keep this rank's share of its result. Collective."""
        mesh = shards.mesh
        hooked = [placement for placement in self._placements if placement.name in self._hooks]
        gradients = {p.name: self._model.get_parameter(p.name).grad for p in hooked}
        cut = {p.name: gradients[p.name] is not None for p in hooked if p.split or p.shard}
        everywhere = mesh.world.all_gather_object(cut)
        if lone := [name for each in everywhere for name in each if not all(name in other for other in everywhere)]:
            raise PolicyError(f"{lone[0]} has a gradient hook on only some ranks, which all hold parts of it.")
        self._added = [name for name, gradient in gradients.items() if gradient is not None]
        for placement in hooked:
            hooks = self._hooks[placement.name].get(_ON_GRADIENT, [])
            gradient = gradients[placement.name]
            if placement.name not in cut:
                if gradient is not None:
                    gradient.copy_(_through(hooks, gradient.clone()))
            elif any(each[placement.name] for each in everywhere):
                whole = torch.zeros(placement.shape, device=mesh.device)
                if gradient is not None:
                    for box in shards.owned_boxes(placement):
                        whole[box.whole] = local(gradient)[box.local]
                whole = _through(hooks, mesh.world.all_reduce(whole))
                if gradient is not None:
                    for box in shards.boxes(placement):
                        local(gradient)[box.local] = whole[box.whole]

    @torch.no_grad()
    def run_after_adding(self) -> None:
        """Run the post-accumulate hooks, now that this call's gradients have joined the earlier ones."""
        for name in self._added:
            for hook in self._hooks[name].get(_AFTER_ADDING, []):
                hook(self._model.get_parameter(name))

    def hand_over(self) -> None:
        """Give the whole parameters of a restored model the hooks of those that they stand for."""
        for (name, kind), table in self._tables.items():
            if table and (parameter := self._model.get_parameter(name)).requires_grad:
                setattr(parameter, kind, table)


def _nothing(_: Tensor) -> None:
    """Stand in for a hook."""


def _through(hooks: Sequence[Any], gradient: Tensor) -> Tensor:
    for hook in hooks:
        if (result := hook(gradient)) is not None:
            gradient = result
    return gradient
