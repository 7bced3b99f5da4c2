"""The pass for `frozen_dtype`: modules compute in the step's precision from weights that are stored in bf16."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.linear import DeferringLinear
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.layers.widening import widen_output, with_wide_parameters
from shardwright.parallel.layout import Options
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.rewrite.structure import ancestors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def keeping_frozen_type(model: nn.Module, options: Options) -> Options:
    """`options` with `frozen_dtype` if the model's frozen matrices are all in bf16, so that they stay as they are."""
    frozen = (each for name, each in model.named_parameters() if not each.requires_grad and ".lora_" not in name)
    types = {parameter.dtype for parameter in frozen if parameter.ndim > 1}
    return dataclasses.replace(options, frozen_dtype="bf16") if types == {torch.bfloat16} else options


def widen_modules(model: PreTrainedModel, design: Design, state: RunState, editor: Editor) -> None:
    """Ready every module whose weight may be narrow, also one that trains now, as it may be frozen later."""
    paths = (path for placement in design.placements if placement.may_be_narrow for path in placement.paths)
    for module in dict.fromkeys(model.get_submodule(ancestors(path)[0]) for path in paths):
        if isinstance(module, DeferringLinear | VocabularyHead):
            continue
        if isinstance(module, nn.Linear | Conv1D):
            editor.become(module, DeferringLinear, state=state, transposed=isinstance(module, Conv1D), defers=False)
        elif type(module).forward is nn.Embedding.forward:
            editor.wrap(module, widen_output)
        else:
            editor.wrap(module, with_wide_parameters, module)
    # transformers names the modules whose parent casts their input to their weight's type, as T5's does.
    heeded = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for path in (path for placement in design.placements if placement.may_be_narrow for path in placement.paths):
        if named := [above for above in ancestors(path) if above.rpartition(".")[2] in heeded]:
            parent = model.get_submodule(named[0].rpartition(".")[0])
            editor.wrap(parent, with_wide_parameters, model.get_submodule(ancestors(path)[0]))
    unsharded = [placement for placement in design.placements if placement.may_be_narrow and not placement.shard]
    editor.wrap(model.base_model, _widen_thawed, model, unsharded)


def _widen_thawed(
    model: nn.Module, placements: list[Placement], forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """A weight that begins to train needs fp32, as bf16 would round its steps away."""
    if torch.is_grad_enabled():
        for placement in placements:
            parameter = model.get_parameter(placement.name)
            if parameter.requires_grad and parameter.dtype == torch.bfloat16:
                parameter.data = parameter.data.float()
    return forward(*args, **kwargs)
