"""The passes that need no other rank: fused attention, norms and loss, compilation, and what to recompute."""

from __future__ import annotations

import inspect
import math
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from shardwright.parallel.layers.criterion import Criterion
from shardwright.parallel.layers.heap import Heap, can_trim
from shardwright.parallel.layers.norm import FusedRmsNorm
from shardwright.parallel.layers.remaking import keep_less, runs_known_code
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.user_code import has_users_hooks
from shardwright.parallel.layers.vocabulary import VocabularyHead
from shardwright.parallel.layout import Options
from shardwright.parallel.policy import Attention
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.splits import Splits, is_plain_linear
from shardwright.parallel.rewrite.structure import Block, ModelStructure

FUSED_ATTENTION = ("eager attention", "SDPA")


def fuse_attention(model: PreTrainedModel, structure: ModelStructure, editor: Editor) -> list[str]:
    """Select SDPA where attention is eager; any other choice is the user's. Returns notes for the plan."""
    roles = [block.role for block in structure.blocks if isinstance(block.role, Attention)]
    if not roles or model.config._attn_implementation != "eager":
        return []
    if any(has_users_hooks(module) for block in structure.blocks for module in _attention_in(model, block)):
        return ["Attention is not fused: a hook may read its weights."]
    if not model._supports_sdpa or not all(role.fusable for role in roles):
        return [f"Attention is not fused: {type(model).__name__} cannot use SDPA in this release of transformers."]
    if any(isinstance(module, PreTrainedModel) and not module._supports_sdpa for module in model.modules()):
        return [f"Attention is not fused: a part of {type(model).__name__} cannot use SDPA."]
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.config._attn_implementation == "eager":
            editor.set(module.config, "_attn_implementation", "sdpa")
    for _ in roles:
        editor.note(*FUSED_ATTENTION)
    return []


def _attention_in(model: PreTrainedModel, block: Block) -> list[torch.nn.Module]:
    return [model.get_submodule(path) for path in (block.path, block.parent) if isinstance(block.role, Attention)]


def fuse_norms(model: PreTrainedModel, structure: ModelStructure, editor: Editor) -> None:
    for path, role in structure.norms:
        if "forward" in vars(norm := model.get_submodule(path)):  # It spans ranks.
            continue
        editor.note(type(norm).__name__, "fused")
        editor.become(norm, FusedRmsNorm, epsilon=getattr(norm, role.eps), offset=role.offset)


def save_memory(model: PreTrainedModel, structure: ModelStructure, state: RunState, editor: Editor) -> None:
    """Layers keep less for the backward pass, and on a CPU what they free goes back to the system."""
    heap = Heap() if state.mesh.device.type == "cpu" and can_trim() else None
    for layer in map(model.get_submodule, structure.layers):
        if runs_known_code(layer):
            editor.wrap(layer, keep_less, state)
        if heap:
            editor.wrap(layer, heap.watch)


def convert_head(
    model: PreTrainedModel, structure: ModelStructure, splits: Splits, options: Options, state: RunState, editor: Editor
) -> None:
    """Let the head take part in the loss, if it is split or fused."""
    head = model.get_submodule(structure.head) if structure.head else None
    if isinstance(head, torch.nn.Linear) and is_plain_linear(head) and (splits.tokens or options.fuse):
        widths = tuple(map(len, splits.tokens)) if splits.tokens else (len(head.weight),)
        multiple = options.vocab_multiple
        if splits.tokens:
            editor.note("output head", "split by vocabulary")
        if options.fuse:
            editor.note("output head", "fused with the loss")
        editor.become(
            head, VocabularyHead, state=state, widths=widths, multiple=multiple, sliced=options.fuse, held=None
        )


def slice_loss(model: PreTrainedModel, criterion: Criterion, editor: Editor) -> None:
    """Make the model's own `forward` compute its loss in slices."""
    if any(term.kind == "tokens" for term in criterion.loss.terms):
        editor.wrap(model, criterion.sliced_forward, inspect.signature(model.forward))
        _let_rebind(model, editor)


def _let_rebind(model: PreTrainedModel, editor: Editor) -> None:
    """Give `forward` a method's `__func__`, which Trainer's mixed precision wraps and binds to the model again.

    Without one it closes over `forward`, and a deep copy of the model would go on running the original.
    """
    unbound: Any = partial(_run_own_forward)
    unbound.__signature__ = inspect.signature(type(model).forward)
    model.forward.__func__ = unbound
    editor.set(model, "_shardwright_forward", model.forward)


def _run_own_forward(model: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    return model._shardwright_forward(*args, **kwargs)


def compile_layers(model: PreTrainedModel, structure: ModelStructure, editor: Editor) -> None:
    """Compile each layer. Layers of one class share their code."""
    for layer in map(model.get_submodule, structure.layers):
        editor.note(type(layer).__name__, "compiled")
        own = vars(layer).get("forward")
        compiled = torch.compile(own) if own else partial(torch.compile(type(layer).forward), layer)
        editor.set(layer, "forward", compiled)


def recomputed_layers(structure: ModelStructure, fraction: float) -> set[int]:
    """That fraction of each stack's layers, evenly spaced so that every pipeline stage gains."""
    return {
        index
        for stack in structure.stacks
        for place, index in enumerate(stack.indices)
        if math.ceil(round((place + 1) * fraction, 9)) > math.ceil(round(place * fraction, 9))
    }
