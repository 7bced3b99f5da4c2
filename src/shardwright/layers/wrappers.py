"""What can be put around a whole layer: recomputation, LayerDrop, and a holder for its parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwright.layers.calls import Forward, hidden_input, map_hidden_output, without_cache
from shardwright.layers.state import RunState


def recompute(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Keep only the layer's inputs, and run it again in the backward pass."""
    if not (layer.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    args, kwargs = without_cache(args, kwargs)  # The second run would append to it again.
    # The hidden states also go by position, where `checkpoint` looks for the devices whose random state it keeps.
    return checkpoint(lambda _: forward(*args, **kwargs), hidden_input(args, kwargs), use_reentrant=False)


def drop_layer(state: RunState, index: int, stand_in: Forward, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Skip the layer if this step drops it. `stand_in` gives its output's structure."""
    if index not in state.dropped:
        return forward(*args, **kwargs)
    return map_hidden_output(lambda _: hidden_input(args, kwargs), stand_in(*args, **kwargs))


class Holder(nn.Module):
    """Stands outside the model and owns some of its modules, for FSDP to wrap.

    FSDP changes the class of what it wraps and hooks every call. Through a holder the model's modules stay as they
    are, and a layer that the running stage passes over is not gathered.
    """

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)
        self.gathered = False  # The caller has gathered the parameters, and FSDP is to stay out.

    def forward(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def run(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the held parameters whole."""
        return function(*args, **kwargs) if self.gathered else self(function, *args, **kwargs)
