"""The pass for `frozen_dtype`: modules compute in the step's precision from weights that are stored in bf16."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwright.parallel.layers.linear import DeferringLinear
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.layers.widening import widen_output, with_wide_parameters
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.structure import ancestors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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
