"""A user's hooks on a model that a `ParallelModel` runs: each does what it does in the stock model, or is refused.

While the model runs, a guard stands in the place of each hook on a module, and sees what it does. What a guard finds
is raised once the passes are over, and on every rank, so that none is left waiting.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ModelError, PolicyError, ShardwrightError
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.comm import random
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.user_code import BACKWARD_HOOKS, FORWARD_HOOKS, is_users_hook, package_of, rebound
from shardwright.parallel.layout import microbatch_count, world_size
from shardwright.parallel.miniature.comparison import TOLERANCE, is_close
from shardwright.parallel.policy import Attention
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.hook_sites import (
    Site,
    refuse_global_hooks,
    refuse_hooks_around,
    require_whole_view,
    sites_on,
)
from shardwright.parallel.rewrite.structure import ancestors
from shardwright.parallel.step.gradient_hooks import GradientHooks
from shardwright.parallel.trees import leaves_behind, map_tensors, tensors_in

_HOOKS_OF = attrgetter(*FORWARD_HOOKS, *BACKWARD_HOOKS)


@dataclass
class _Findings:
    """What this rank's guards have seen in one step. Each refusal holds under the condition that its name gives."""

    always: PolicyError | None = None
    if_scaled: PolicyError | None = None
    if_callers_loss: PolicyError | None = None
    if_on_several_stages: PolicyError | None = None
    stages: set[int] = field(default_factory=set)
    has_parameters: bool = False


class Hooks:
    """The hooks on one model, whenever they were added.

    Attributes:
        gradients: Those on its parameters.
        routed: The modules whose wrappers decide if they run, and that call their hooks in `run_within`.
        loss_may_read: Whether a caller's loss may use what they have seen. That of a library's trainer does not.
        seen: The places in the graph of all that hooks have been given in this step, which a loss may use too.
    """

    gradients: GradientHooks

    def __init__(self, model: nn.Module, design: Design, state: RunState) -> None:
        self._model = model
        self._design = design
        self._state = state
        self.routed: set[nn.Module] = set()
        self._modules: dict[nn.Module, tuple[str, object, object]] = {}
        self._found = _Findings()
        self._note_parameter: Callable[[Tensor, object], None] | None = None
        self.loss_may_read = True
        self.seen: set[object] = set()
        self._by_row: set[int] = set()
        self._is_guarding = False

    def note_model(self, fused_attention: bool) -> None:
        """Remember the modules as the passes have left them, and the parameters before they are sharded."""
        blocks = [block for block in self._design.structure.blocks if isinstance(block.role, Attention)]
        self._fused = {path for block in blocks for path in (block.path, block.parent) if fused_attention}
        self.gradients = GradientHooks(self._model, self._design.placements)
        self._modules = {
            module: (path, _code_of(module), vars(module).get("forward"))
            for path, module in self._model.named_modules()
        }

    @contextlib.contextmanager
    def guarding(self, shards: Shards, owner: Any) -> Iterator[None]:
        """Enclose all passes of a step or a call. `owner` is the `ParallelModel`, if there is one."""
        if self._is_guarding:
            yield
            return
        self._shards = shards
        self._found = _Findings()
        refuse_global_hooks()
        refuse_hooks_around(self._model if owner is None else owner.module, self._model)
        sites = list(self._sites())
        for site in sites:
            require_whole_view(site, self._design)
            if site.path in self._fused and site.kind == "_forward_hooks":
                raise site.refusal("would get no attention weights, as attention is fused. Add it before parallelize")
        mesh = self._state.mesh
        (on_heads,) = mesh.tp.sum_counts([any(site.path == self._design.structure.head for site in sites)], mesh.device)
        with self.gradients.held_back():
            self._is_guarding = True
            self._state.hooked = bool(sites)
            self._state.head_hooked = on_heads > 0
            for site in sites:
                vars(site.module)[site.kind][site.key] = _Guard(self, site)
            try:
                yield
            except BaseException:
                self._note_parameter = None
                raise
            finally:
                self._is_guarding = False
                self.seen.clear()
                for site in sites:
                    if site.key in vars(site.module)[site.kind]:  # A hook may remove itself.
                        vars(site.module)[site.kind][site.key] = site.hook
        if self._found.always and self._note_parameter is None:
            raise self._found.always

    def _sites(self) -> Iterator[Site]:
        layout = self._design.layout
        is_cut = world_size(layout) * microbatch_count(layout) > 1
        for module, (path, code, forward) in self._modules.items():
            if is_cut and path and (_code_of(module) != code or _has_new_forward(module, forward)):
                raise ModelError(
                    f"{path} has been given another forward or submodule since parallelize, which has not checked "
                    "that under this layout. Change the model first."
                )
            if any(_HOOKS_OF(module)):
                yield from sites_on(path, module)

    def begin(self, note_parameter: Callable[[Tensor, object], None]) -> None:
        """Start a training step. `note_parameter` gives a parameter outside the model its whole gradient."""
        self._note_parameter = note_parameter

    def finish(self, scaled: bool, callers_loss: bool) -> bool:
        """Raise what any rank has found, and run the parameters' hooks on the finished gradients. Collective.

        `scaled` is whether the backward pass ran on a multiple of the loss. Returns whether a hook used parameters
        from outside the model.
        """
        found = self._found
        mesh = self._state.mesh
        self._note_parameter = None
        if mesh.world.sum_counts([found != _Findings() or self.gradients.exist], mesh.device) == [0]:
            return False
        everywhere = mesh.world.all_gather_object(found)
        several = len(set().union(*(each.stages for each in everywhere))) > 1
        for each in everywhere:
            refusal = each.always or (each.if_scaled if scaled else None)
            refusal = refusal or (each.if_callers_loss if callers_loss else None)
            if refusal := refusal or (each.if_on_several_stages if several else None):
                raise refusal
        self.gradients.run(self._shards)
        return any(each.has_parameters for each in everywhere)

    def refuse_reading_across_stages(self) -> None:
        """Refuse a hook before every stage runs a caller's loss, which could miss what it has kept. Collective."""
        if self.loss_may_read:
            found = self._state.mesh.pp.all_gather_object(self._found.if_callers_loss)
            if refusal := next(filter(None, found), None):
                raise refusal

    def run(self, site: Site, given: tuple[Any, ...]) -> Any:
        """Call a hook, and see what it has done."""
        if site.kind in BACKWARD_HOOKS:
            self._note_gradient_hook(site)
            return site.hook(site.module, *given)
        before = {tensor: _state_of(tensor) for tensor in tensors_in(given)}
        self.seen |= {tensor.grad_fn or tensor for tensor in before if tensor.requires_grad}
        result = site.hook(site.module, *given)
        after = tensors_in((result, given))
        changed = [tensor for tensor in after if tensor not in before or before[tensor][0] != _state_of(tensor)[0]]
        if any(_state_of(tensor)[1] > before.get(tensor, (0, 0))[1] for tensor in after):
            self._note_gradient_hook(site)
        if self._design.layout.pp > 1:
            self._note_stage(site, bool(changed))
        if changed:
            self._require_separate_rows(site, given)
            self._find_parameters(site, changed)
        return result

    def find_outside_parameters(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap the model: treat a user's `forward` within it as a hook that may use such parameters."""
        self.seen |= {tensor.grad_fn or tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad}
        outputs = forward(*args, **kwargs)
        if self._is_guarding:
            self._find_parameters(Site("", self._model, "forward", 0, None), tensors_in(outputs))
        else:
            self.seen.clear()
        return outputs

    def _refuse(self, site: Site, reason: str) -> None:
        self._found.always = self._found.always or site.refusal(reason)

    def _note_gradient_hook(self, site: Site) -> None:
        self._found.if_scaled = site.refusal(
            "would get a multiple of the stock gradient: FSDP, fp16, a loss_fn and a trainer's accumulation each scale "
            "the backward pass. Use register_hook on a parameter, or zero=0 with the model's own loss"
        )

    def _note_stage(self, site: Site, changes: bool) -> None:
        stages = self._design.stages
        layers = self._design.structure.layers
        home = next(path for path in (site.path, *ancestors(site.path)) if path in stages.units or path in layers)
        self._found.stages.add(stages.units[home] if home in stages.units else stages.stage_of(layers.index(home)))
        if changes:
            self._found.if_on_several_stages = site.refusal(
                "may need what the hooks on other stages of pp have seen, which is on other ranks. Use dp or tp"
            )
        elif torch.is_grad_enabled() and self.loss_may_read:
            self._found.if_callers_loss = site.refusal(
                "runs on one stage of pp, so your loss could not use what it has seen. Use dp, or output_hidden_states"
            )

    def _require_separate_rows(self, site: Site, given: tuple[Any, ...]) -> None:
        layout = self._design.layout
        if site.path in self._design.structure.routers:
            self._refuse(site, "changes a router's results after its loss has counted them. Edit the router instead")
        if layout.dp * microbatch_count(layout) == 1 or site.key in self._by_row:
            return
        if _treats_rows_alone(site, given, self._state.mesh.device):
            self._by_row.add(site.key)
        else:
            self._refuse(
                site,
                "does not treat each row alone and alike, and would see only some rows of the batch. Use tp alone, "
                "with one microbatch",
            )

    def _find_parameters(self, site: Site, changed: list[Tensor]) -> None:
        self.seen |= {tensor for tensor in changed if tensor.is_leaf and not isinstance(tensor, nn.Parameter)}
        leaves = leaves_behind(changed, self.seen)
        self.seen |= {tensor.grad_fn for tensor in changed}
        if not leaves or self._note_parameter is None:
            return
        own: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        for leaf in leaves:
            if leaf in own:
                if self._design.splits.covers(own[leaf]):
                    self._refuse(site, f"uses {own[leaf]}, of which this rank has a share. Use dp or pp")
            elif name := self.gradients.former_name(leaf):
                self._refuse(site, f"holds the {name} of before parallelize. Make it read that from the model")
            elif self._design.layout.pp > 1:
                self._refuse(site, "uses a tensor that trains, which only one stage of pp sees. Add it to the module")
            else:
                self._found.has_parameters = True
                try:
                    self._note_parameter(leaf, ())
                except ShardwrightError:
                    self._refuse(site, "holds one rank's share of a parameter. Make it read that from the model")


class _Guard:
    """What stands in a hook's place."""

    def __init__(self, hooks: Hooks, site: Site) -> None:
        self._hooks = hooks
        self._site = site
        self.__wrapped__ = site.hook

    def __call__(self, module: nn.Module, *given: object) -> Any:
        is_put_off = module in self._hooks.routed and self._site.kind not in BACKWARD_HOOKS
        return None if is_put_off else self.run(*given)

    @torch.compiler.disable
    def run(self, *given: object) -> Any:
        return self._hooks.run(self._site, given)


def run_within(module: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a routed module: its hooks run only where it does, and while its parameters are whole."""
    for key, guard in _guards(module._forward_pre_hooks):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = guard.run(args, kwargs) or (args, kwargs)
        elif (result := guard.run(args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    output = forward(*args, **kwargs)
    for key, guard in _guards(module._forward_hooks):
        given = (args, kwargs, output) if key in module._forward_hooks_with_kwargs else (args, output)
        if (result := guard.run(*given)) is not None:
            output = result
    return output


def _guards(hooks: dict[int, Any]) -> list[tuple[int, _Guard]]:
    return [(key, hook) for key, hook in hooks.items() if isinstance(hook, _Guard)]


def _code_of(module: nn.Module) -> object:
    """The class's code, and the parts. Some of transformers' own swap their parts as they run."""
    parts = [part for part in module._modules.values() if not type(part).__module__.startswith("transformers.models")]
    return type(module).forward, parts


def _has_new_forward(module: nn.Module, before: object) -> bool:
    """Whether anyone but we has replaced the `forward` of an instance."""
    forward = vars(module).get("forward")
    return forward is not before and package_of(getattr(forward, "func", forward)) != "shardwright"


def _state_of(tensor: Tensor) -> tuple[int, int]:
    """How often a tensor has been written to, and the number of a user's hooks on its gradient."""
    hooks = (tensor._backward_hooks or {}).values()
    return 0 if tensor.is_inference() else tensor._version, sum(map(is_users_hook, hooks)) + tensor.retains_grad


@torch.no_grad()
def _treats_rows_alone(site: Site, given: tuple[Any, ...], device: torch.device) -> bool:
    """Whether a copy of the hook gives rows the same results beside other rows, and in another place."""
    rows = next((len(tensor) for tensor in tensors_in(given) if tensor.ndim), 0)
    tolerance = 1e-2 if torch.is_autocast_enabled(device.type) else TOLERANCE

    def results(others: float | None, first: bool = True) -> tuple[list[Tensor], bool]:
        def joined(tensor: Tensor) -> Tensor:
            if others is None or tensor.shape[:1] != (rows,):
                return tensor.clone()
            other = others * (tensor.roll(1, -1) + 1) if tensor.is_floating_point() else tensor
            return torch.cat([tensor, other] if first else [other, tensor])

        passed = map_tensors(joined, given)
        with random.seeded(0, device):
            result = rebound(site.hook, {})(site.module, *passed)
            draws = (float(torch.rand(())), float(torch.rand((), device=device)))
        found = [tensor for tensor in tensors_in((result, passed)) if tensor.ndim]
        own = slice(rows) if first else slice(rows, None)
        return [t[own] if others is not None and len(t) == 2 * rows else t for t in found], draws != undrawn

    def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        pairs = zip(ours, theirs, strict=True)
        return all(is_close(one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0), tolerance) for one, other in pairs)

    with random.seeded(0, device):
        undrawn = (float(torch.rand(())), float(torch.rand((), device=device)))
    try:
        alone, is_random = results(None)
        beside, _ = results(30.0)
        return agree(beside, results(-50.0)[0]) and (is_random or agree(alone, results(30.0, first=False)[0]))
    except Exception:  # Such as one that holds a mask for each row.
        return False
