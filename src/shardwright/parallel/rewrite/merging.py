"""The two passes for merged padding: one inside what places a layer on its stage, and one outside it."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from torch import nn

from shardwright.errors import OptionError, PolicyError
from shardwright.parallel.layers.padding import Argument, Merger
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.structure import Layers, ModelStructure

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def weigh_keys(model: PreTrainedModel, structure: ModelStructure, state: RunState, editor: Editor) -> Merger:
    """Make every layer that attends to merged positions weigh each by the size of its group."""
    padded, readers = _stacks(model, structure)
    if model.config._attn_implementation not in ("eager", "sdpa"):
        raise OptionError(f"merge_padding needs eager attention or SDPA, not {model.config._attn_implementation}.")
    padding = padded.role.padding
    assert padding is not None
    merger = Merger(padding, state)
    for layer in _layers(model, padded):
        editor.note(type(layer).__name__, "run with merged padding")
        editor.wrap(layer, merger.attend, _argument(layer, padding.mask))
    for layer in (layer for stack in readers for layer in _layers(model, stack)):
        editor.wrap(layer, merger.read, _argument(layer, padding.memory_mask))
    return merger


def merge_positions(model: PreTrainedModel, structure: ModelStructure, merger: Merger, editor: Editor) -> None:
    """Merge what enters the stack. Stages that only stand in for its first layer must find the same shapes."""
    padded, readers = _stacks(model, structure)
    layers = _layers(model, padded)
    editor.wrap(layers[0], merger.enter)
    if not readers:
        editor.wrap(layers[-1], merger.leave)


def _stacks(model: PreTrainedModel, structure: ModelStructure) -> tuple[Layers, list[Layers]]:
    """The stack with padding, and those that read it."""
    padded = [stack for stack in structure.stacks if stack.role.padding]
    if len(padded) != 1:
        raise OptionError(
            "merge_padding is for a speech model with one encoder that pads its input to a fixed length. "
            f"{type(model).__name__} has {len(padded) or 'none'}, by its policy. Leave merge_padding out."
        )
    return padded[0], [stack for stack in structure.stacks if stack.role.reads == padded[0].role.path]


def _layers(model: PreTrainedModel, stack: Layers) -> list[nn.Module]:
    return [model.get_submodule(stack.layer_path(index)) for index in stack.indices]


def _argument(layer: nn.Module, name: str) -> Argument:
    names = list(inspect.signature(type(layer).forward).parameters)[1:]
    if name not in names:
        raise PolicyError(f"{type(layer).__name__} takes no argument {name!r}, which the policy's Padding names.")
    return name, names.index(name)
