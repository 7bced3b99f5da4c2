"""The route for calls and `generate`: all ranks run the model in step, and each module's owner shares its result.

So every rank sees what the unsplit model would, and transformers' own search runs unchanged on each of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from shardwright.common.processes import Group
from shardwright.parallel.layers.calls import CallArgs, Forward, cache_in, hidden_input
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.structure import Layers
from shardwright.parallel.trees import map_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Relay:
    """A route that runs this rank's modules and receives the others' results."""

    def __init__(self, design: Design, state: RunState) -> None:
        self._design = design
        self._state = state
        self._received: object = None

    def unit(self, path: str, stages: frozenset[int], forward: Forward, call: CallArgs) -> object:
        source = self._design.stages.ranks[min(stages)]
        return self._send(forward(*call[0], **call[1])) if source == self._state.mesh.pp.rank else self._receive(source)

    def layer(self, index: int, forward: Forward, call: CallArgs) -> object:
        stages = self._design.stages
        stack = self._design.structure.stack_of(index)
        stage = stages.stage_of(index)
        # Only the end of a stage's run of layers is shared: it stands in for all of them.
        run = [index] if self._state.every_layer else [i for i in stages.layers[stage] if i in stack.indices]
        if stages.ranks[stage] == self._state.mesh.pp.rank:
            output = forward(*call[0], **call[1])
            return self._send(output) if index == run[-1] else output
        _count_positions(call, index - stack.indices.start)
        if index == run[0]:
            self._received = self._receive(stages.ranks[stage])
        return self._received

    def stack(self, stack: Layers, forward: Forward, call: CallArgs) -> object:
        try:
            return forward(*call[0], **call[1])
        finally:
            self._received = None

    def _send(self, output: object) -> object:
        group = self._state.mesh.pp
        group.broadcast_object(map_tensors(_blank, output), group.rank)
        return self._share(output, group.rank)

    def _receive(self, source: int) -> object:
        group = self._state.mesh.pp
        device = self._state.mesh.device
        blanks: object = group.broadcast_object(None, source)
        return self._share(
            map_tensors(lambda b: torch.empty_like(b, device=device, requires_grad=b.requires_grad), blanks), source
        )

    def _share(self, output: object, source: int) -> object:
        state = self._state

        def share(tensor: Tensor) -> Tensor:
            if state.chain is None or not (tensor.requires_grad and torch.is_grad_enabled()):
                return state.mesh.pp.broadcast(tensor.detach().contiguous(), source)
            state.chain, shared = _Broadcast.apply(state.mesh.pp, source, state.chain, tensor)
            return shared

        return map_tensors(share, output)


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


class _Broadcast(torch.autograd.Function):
    """Each link of `chain` depends on the last, so all ranks sum these gradients, and in one order."""

    @staticmethod
    def forward(ctx: Any, group: Group, source: int, chain: Tensor, tensor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.group = group
        ctx.source = source
        return chain.clone(), group.broadcast(tensor.clone(memory_format=torch.contiguous_format), source)

    @staticmethod
    def backward(ctx: Any, chain: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.group.all_reduce(gradient.clone(memory_format=torch.contiguous_format))
        return None, None, chain, total if ctx.group.rank == ctx.source else None


def has_plain_cache(config: PreTrainedConfig, design: Design) -> bool:
    """Whether the model's cache has keys and values for each layer and nothing else, so that a relay can keep it."""
    try:
        layers = DynamicCache(config=config).layers
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    return plain and len(layers) == len(design.structure.stacks[-1].indices)


def _count_positions(call: CallArgs, layer: int) -> None:
    """Give another rank's layer one number a position in this rank's cache, whose length the model reads."""
    if (cache := cache_in(*call)) is None:
        return
    hidden = hidden_input(*call)
    marks = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
    if isinstance(cache, EncoderDecoderCache):
        if not cache.is_updated.get(layer):
            cache.cross_attention_cache.update(marks[:, :, :1], marks[:, :, :1], layer)
            cache.is_updated[layer] = True
        cache = cache.self_attention_cache
    cache.update(marks, marks, layer)
