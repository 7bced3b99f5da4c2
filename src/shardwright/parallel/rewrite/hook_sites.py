"""The modules and parameters on which a user's hook would not see what it does in the stock model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from shardwright.errors import PolicyError
from shardwright.parallel.layers.user_code import BACKWARD_HOOKS, FORWARD_HOOKS, is_users_hook, name_of
from shardwright.parallel.policy import Attention
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.rewrite.structure import ancestors, is_within

_KINDS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}
_WHOLE_MODEL = "Put it on a layer or a module of the model"


class Site(NamedTuple):
    """A user's hook, which is `vars(module)[kind][key]`."""

    path: str
    module: nn.Module
    kind: str
    key: int
    hook: Any

    def refusal(self, reason: str) -> PolicyError:
        where = self.path or type(self.module).__name__
        if self.kind not in _KINDS:
            return PolicyError(f"A forward that was put on a module of {where} {reason}.")
        return PolicyError(f"The {_KINDS[self.kind]} {name_of(self.hook)} on {where} {reason}.")


def sites_on(path: str, module: nn.Module) -> Iterator[Site]:
    for kind in FORWARD_HOOKS + BACKWARD_HOOKS:
        for key, hook in vars(module)[kind].items():
            if is_users_hook(hook):
                yield Site(path, module, kind, key, hook)


def refuse_misplaced_hooks(model: nn.Module, design: Design) -> None:
    """Refuse the hooks on `model` that `design` cannot honour, as far as that is known before they run."""
    for path, module in model.named_modules():
        for site in sites_on(path, module):
            require_whole_view(site, design)
    parameters = dict(model.named_parameters())
    for placement in design.placements:
        if placement.name in parameters:
            for hook in filter(is_users_hook, (parameters[placement.name]._post_accumulate_grad_hooks or {}).values()):
                require_whole_parameter(placement, hook)


def refuse_global_hooks() -> None:
    for kind, name in _KINDS.items():
        for hook in filter(is_users_hook, getattr(nn.modules.module, f"_global{kind}").values()):
            raise PolicyError(f"The global {name} {name_of(hook)} would also see sharded tensors. {_WHOLE_MODEL}.")


def refuse_hooks_around(wrapper: nn.Module, model: nn.Module) -> None:
    """Refuse hooks on what PEFT has put around `model`, which a step does not call."""
    if wrapper is not model:
        for site in sites_on("", wrapper):
            raise site.refusal(f"would not run, as a step calls the model inside it. {_WHOLE_MODEL}")
        for child in wrapper.children():
            refuse_hooks_around(child, model)


def require_whole_parameter(placement: Placement, hook: object) -> None:
    """Refuse a hook that would get a share of a parameter."""
    if placement.split or placement.shard:
        raise PolicyError(
            f"The gradient hook {name_of(hook)} on {placement.name} would see only this rank's share of it. Add it "
            "with register_hook, before parallelize, and it gets the whole gradient."
        )


def require_whole_view(site: Site, design: Design) -> None:
    """Refuse a module's hook if it would see a rank's share, or a stand-in."""
    if reason := _why_not(site, design):
        raise site.refusal(reason)


def _why_not(site: Site, design: Design) -> str | None:
    layout = design.layout
    structure = design.structure
    path = site.path
    in_layer = any(is_within(path, layer) for layer in structure.layers)
    if not path and (structure.loss or layout.pp > 1):
        return f"would not see the loss or the logits, which a step computes outside its call. {_WHOLE_MODEL}"
    if in_layer and (layout.cp > 1 or layout.sequence_parallel):
        axis = "cp" if layout.cp > 1 else "sequence_parallel"
        return f"would see only this rank's positions. Train without {axis}, or put it outside the layers"
    if in_layer and design.options.merge_padding:
        return "would see merged padding. Train without merge_padding, or put it outside the layers"
    if in_layer and design.options.compile and path not in structure.layers:
        return "is within a compiled layer, which may pass it by. Train without compile, or put it on the layer"
    if layout.tp > 1 and (block := _split_block_around(site, design)):
        return f"would see only this rank's share under tp={layout.tp}. Use dp or pp, or put it on {block}"
    if mixture := next((above for above in ancestors(path) if above in design.splits.experts), None):
        return f"would see only this rank's experts. Train without tp and ep, or put it on {mixture}"
    if layout.pp > 1:
        staged = [*structure.layers, *design.stages.units]
        is_edge = site.kind in BACKWARD_HOOKS and path in staged
        if is_edge or not any(is_within(path, each) for each in staged):
            return f"would run on every stage of pp={layout.pp}, also without data. Use dp, or put it within a layer"
    return None


def _split_block_around(site: Site, design: Design) -> str | None:
    """The module to hook instead, if this one takes or returns only some heads or hidden units."""
    blocks = design.structure.blocks
    attention = next((b for b in blocks if b.path == site.path and isinstance(b.role, Attention)), None)
    config = getattr(site.module, "config", None)
    if attention and getattr(config, "_attn_implementation", "eager") == "eager":  # It returns its heads' weights.
        return design.structure.stack_of(attention.layer).layer_path(attention.layer)
    around = [block.path for block in blocks if site.path != block.path and is_within(site.path, block.path)]
    if not around or (len(around) == 1 and around[0] in design.structure.layers and attention):
        return None
    own = [f"{site.path}.{name}" for name, _ in site.module.named_parameters(recurse=False)]
    is_whole_norm = own and not any(map(design.splits.covers, own))
    return None if is_whole_norm else around[0]
