"""What can be put around a whole layer: recomputation, LayerDrop and seeds."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwright.common.cuda import varying_attention
from shardwright.parallel.comm import random
from shardwright.parallel.layers.calls import (
    Forward,
    argument,
    hidden_input,
    map_hidden_output,
    with_hidden_input,
    without_cache,
)
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.trees import tensors_in


def recompute(state: RunState, layer: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Keep only the layer's inputs, and run it again in the backward pass."""
    if not (layer.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    args, kwargs = without_cache(args, kwargs)  # The second run would append to it again.
    lengths = dict(state.lengths)
    replay = random.Replay()
    buffers = _BuffersAtFirst(layer)

    def run(_: object) -> object:
        state.lengths = dict(lengths)  # By the second run, a pipeline has started microbatches of other lengths.
        with replay.run(), buffers.run():
            return forward(*args, **kwargs)

    # The hidden states also go by position, where `checkpoint` looks for the devices whose random state it keeps.
    return checkpoint(run, hidden_input(args, kwargs), use_reentrant=False)


class _BuffersAtFirst:
    """Each run after the first has copies of the buffers that it found, so a batch norm counts a batch only once."""

    def __init__(self, layer: nn.Module) -> None:
        places = ((module._buffers, name, each) for module in layer.modules() for name, each in module._buffers.items())
        self._found = [
            (table, name, each.clone()) for table, name, each in places if each is not None and each.dtype != torch.bool
        ]
        self._has_run = False

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        found = self._found if self._has_run else []
        self._has_run = True
        current = [table[name] for table, name, _ in found]
        for table, name, values in found:
            table[name] = values.clone()
        try:
            yield
        finally:
            for (table, name, _), buffer in zip(found, current, strict=True):
                table[name] = buffer


def plan_one_shape(first: list[Hashable], forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a layer: its attention may build a plan for the `first` shapes that it trains on, and for no others."""
    tensors = tensors_in((args, kwargs))
    shapes = tuple(tensor.shape for tensor in tensors)
    if not first and torch.is_grad_enabled():
        first.append(shapes)
    with contextlib.nullcontext() if shapes in first else varying_attention(tensors[0].device):
        return forward(*args, **kwargs)


def drop_layer(
    state: RunState, index: int, stand_in: Forward, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """Skip the layer if this step drops it. `stand_in` gives its output's structure."""
    if index not in state.dropped:
        return forward(*args, **kwargs)
    return map_hidden_output(lambda _: hidden_input(args, kwargs), stand_in(*args, **kwargs))


def drop_handing_on(
    state: RunState, index: int, names: Sequence[str], name: str, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """`drop_layer` for a layer that returns its argument `name` second. One that has to make it runs."""
    handed = argument(name, names, (args, kwargs))
    if index not in state.dropped or handed is None:
        return forward(*args, **kwargs)
    return hidden_input(args, kwargs), handed


def without_own_layerdrop(owner: Any, name: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a stack's model, whose own draws would differ between ranks and would skip the stand-ins too."""
    chance = getattr(owner, name)
    setattr(owner, name, 0.0)
    try:
        return forward(*args, **kwargs)
    finally:
        setattr(owner, name, chance)


def same_on_all_stages(state: RunState, path: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a module that every pipeline stage runs: all draw the same dropout masks."""
    seed, calls = state.replica_seeds
    calls[path] += 1
    with random.seeded(random.mix(seed, path, calls[path]), state.mesh.device):
        return forward(*args, **kwargs)


def always_differentiated(forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap the first layer: every rank's backward pass reaches it, also where no tower ran for this rank's rows."""
    if torch.is_grad_enabled() and not (hidden := hidden_input(args, kwargs)).requires_grad:
        args, kwargs = with_hidden_input(hidden + hidden.new_zeros((), requires_grad=True), args, kwargs)
    return forward(*args, **kwargs)
