"""The pass of context parallelism."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import AttentionInterface

from shardwright.errors import PolicyError
from shardwright.parallel.layers.calls import argument_names
from shardwright.parallel.layers.context import IMPLEMENTATION, Context, attend_across_ranks, require_plain_attention
from shardwright.parallel.layers.heads import ConfigView
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.structure import ModelStructure

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def eager_attention_of(module: nn.Module) -> Callable[..., object] | None:
    """The eager attention function of a module that takes its own from transformers' registry. None for any other."""
    forward = inspect.unwrap(type(module).forward)
    if "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names and hasattr(module, "config"):
        return forward.__globals__.get("eager_attention_forward")
    return None


def split_positions(model: PreTrainedModel, structure: ModelStructure, state: RunState, editor: Editor) -> Context:
    """Wrap the layers, and point their attention at ours. The caller puts `note_length` around the first."""
    name = type(model).__name__
    if len(structure.stacks) != 1:
        raise PolicyError(
            f"cp is for models with one stack of layers, such as a decoder, and {name} has {len(structure.stacks)}. "
            "Use tp."
        )
    stack = structure.stacks[0]
    modules: list[Any] = [each for each in model.get_submodule(stack.path).modules() if eager_attention_of(each)]
    if not modules:
        raise PolicyError(
            f"cp cannot split the positions of {name}, which mixes them outside transformers' attention functions."
        )
    AttentionInterface.register(IMPLEMENTATION, attend_across_ranks)
    context = Context(state, stack.role.memory)
    for module in modules:
        require_plain_attention(module.config._attn_implementation)
        fields = {"stock": module.config, "eager": eager_attention_of(module), "context": context}
        editor.set(module, "config", ConfigView(module.config, {"_attn_implementation": IMPLEMENTATION, **fields}))
        editor.note(type(module).__name__, "context-parallel")
    for index in stack.indices:
        layer = model.get_submodule(stack.layer_path(index))
        editor.wrap(layer, context.split_layer, argument_names(layer), index == 0, index == stack.indices[-1])
    return context
