"""Wrappers for the layers of any module. FSDP would mix up the weights of ranks that ran different layers."""

from __future__ import annotations

import torch

from shardwright.errors import ModelError
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.fsdp_unit import FsdpUnit
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.trees import map_tensors, tensors_in

ADVICE = "Use Layout(zero=2), which gathers all of such a module's weights for the whole step."
END = -1


def require_same_layer(state: RunState, index: int) -> None:
    """Refuse ranks that are not all about to run one layer, or all at the `END` of a call. Collective."""
    group = state.mesh.dp
    total, squares = group.sum_counts([index, index**2], state.mesh.device)
    if total**2 != group.size * squares:
        raise ModelError(f"The dp ranks ran different layers, which FSDP gathers one at a time. {ADVICE}")


def in_lockstep(
    state: RunState, unit: FsdpUnit, index: int, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """Wrap a layer, outside its unit. With `END`, wrap the model."""
    if index != END and not unit.gathered:
        require_same_layer(state, index)
    outputs = forward(*args, **kwargs)
    if index == END and not unit.gathered:
        require_same_layer(state, END)
    return outputs


def with_own_outputs(forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a layer, within its unit. FSDP hooks the outputs, and a view that is written to would lose its hook."""
    outputs = forward(*args, **kwargs)
    if not torch.is_grad_enabled():
        return outputs
    if not tensors_in(outputs):
        raise ModelError(f"A layer returns a {type(outputs).__name__}, in which FSDP finds no tensor. {ADVICE}")
    if all(tensor._base is None for tensor in tensors_in(outputs)):
        return outputs
    return map_tensors(lambda tensor: tensor if tensor._base is None else tensor.clone(), outputs)
