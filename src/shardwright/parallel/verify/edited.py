"""Proving the model that the user gave, where it differs from what its class builds."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from shardwright.common.processes import local_process_count
from shardwright.errors import ModelError
from shardwright.parallel.layers.user_code import is_users
from shardwright.parallel.layout import Layout, microbatch_count, world_size
from shardwright.parallel.miniature import live
from shardwright.parallel.miniature.edits import find_edits, has_users_classes, patches_of, stock_of
from shardwright.parallel.miniature.miniature import Miniature, filled_in, undisturbed, without_adapters
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.memory import FLOAT, device_memory
from shardwright.parallel.rewrite.rules import matching_class
from shardwright.parallel.rewrite.skeleton import copy_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WHOLE = 20_000_000  # A model with no more parameters, beside its vocabulary, is proved with all its layers.
_COPIES = 7  # The copy, the stock and the sharded model with their gradients, and room to compare them.
_NAMED = 3


class GivenModel:
    """A model as its user has left it.

    Attributes:
        stock: What its class builds, on the meta device, if that can be built.
        edits: The differences from that which could matter to a layout.
        has_users_classes: Whether it runs a method that is not torch's or transformers'.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        with undisturbed():
            self._skeleton = without_adapters(model)
            self.stock = stock_of(self._skeleton)
            self.edits = find_edits(self._skeleton, self.stock)
        self.has_users_classes = has_users_classes(self._skeleton)

    def describe_edits(self) -> str:
        """A sentence for a refusal."""
        clauses = list(dict.fromkeys(edit.what for edit in self.edits))
        more = f"; and {len(clauses) - _NAMED} more" if len(clauses) > _NAMED else ""
        return f"This {type(self._model).__name__} differs from a newly built one: {'; '.join(clauses[:_NAMED])}{more}."

    def matters_to(self, layout: Layout) -> bool:
        """Whether `layout` depends on an edit. One that cuts nothing depends only on the loss."""
        is_cut = world_size(layout) * microbatch_count(layout) > 1
        return any(is_cut or not edit.path for edit in self.edits)

    def without_fusion_of_edits(self, policy: Policy) -> Policy:
        """`policy`, but that fusion puts nothing in the place of code that the user may have changed."""
        if not (self.edits or self.has_users_classes):
            return policy
        changed = [
            module
            for module in self._skeleton.modules()
            if any(patches_of(type(module))) or any(map(is_users, filter(callable, vars(module).values())))
        ]
        norms = [norm for norm in policy.norms if not any(matching_class(module, norm.owner) for module in changed)]
        fusable = not self.edits
        attention = [dataclasses.replace(role, fusable=role.fusable and fusable) for role in policy.attention]
        return dataclasses.replace(policy, norms=norms, attention=attention)

    @cached_property
    def _short(self) -> PreTrainedModel:
        with undisturbed():
            is_small = live.count_parameters(self._skeleton) <= _WHOLE // 4
            return live.with_short_tables(self._skeleton, None if is_small else self.stock)

    @property
    def is_proved_whole(self) -> bool:
        """Whether it is edited, and small enough that a copy has all its layers."""
        return bool(self.edits) and live.count_parameters(self._short) <= _WHOLE

    @cached_property
    def whole_copy(self) -> Miniature | ModelError:
        """A copy with all the model's layers, or why there is none."""
        try:
            return filled_in(self._model, self._short, {})
        except ModelError as error:
            return error.with_traceback(None)

    def real_layers(self, policy: Policy, design: Design) -> tuple[Miniature, Policy, Layout]:
        """A copy with every kind of layer on each stage, its policy, and a layout that cuts it as `design` does."""
        if self.is_proved_whole:
            if isinstance(self.whole_copy, ModelError):
                raise self.whole_copy
            return self.whole_copy, policy, _with_counts(design.layout, list(map(len, design.stages.layers)))
        skeleton = copy_of(self._short)
        former = live.keep_layers(skeleton, live.layers_to_keep(skeleton, design))
        count = live.count_parameters(skeleton)
        if _COPIES * FLOAT * count > device_memory(torch.device("cpu"), local_process_count()):
            raise ModelError(f"One layer of each kind comes to {count:,} parameters, too many to try in this memory.")
        layers = design.structure.layers
        counts = [sum(layers[index] in former.values() for index in stage) for stage in design.stages.layers]
        miniature = filled_in(self._model, skeleton, former)
        return miniature, live.renumbered(policy, former), _with_counts(design.layout, counts)


def _with_counts(layout: Layout, counts: list[int]) -> Layout:
    return dataclasses.replace(layout, layers_per_stage=counts) if layout.pp > 1 else layout
