"""The route for calls and `generate`: all ranks run the model in step, and each module's owner shares its result.

So every rank sees what the unsplit model would, and transformers' own search runs unchanged on each of them.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from shardwright.layers.calls import Call, Forward, cache_in, hidden_input
from shardwright.layers.state import RunState
from shardwright.rewrite.anatomy import Layers
from shardwright.rewrite.design import Design
from shardwright.trees import map_tensors, tensors_in


class Relay:
    """Runs this rank's modules and receives the others' results."""

    def __init__(self, design: Design, state: RunState) -> None:
        self._design, self._state = design, state
        self._received: Any = None

    def unit(self, path: str, stages: frozenset[int], forward: Forward, call: Call) -> Any:
        source = self._design.stages.ranks[min(stages)]
        return self._send(forward(*call[0], **call[1])) if source == self._state.mesh.pp.rank else self._receive(source)

    def layer(self, index: int, forward: Forward, call: Call) -> Any:
        stages, stack = self._design.stages, self._design.anatomy.stack_of(index)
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

    def stack(self, stack: Layers, forward: Forward, call: Call) -> Any:
        try:
            return forward(*call[0], **call[1])
        finally:
            self._received = None

    def _send(self, output: Any) -> Any:
        group = self._state.mesh.pp
        group.broadcast_object(
            map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), output), group.rank
        )
        for tensor in tensors_in(output):
            group.broadcast(tensor.detach().contiguous(), group.rank)
        return output

    def _receive(self, source: int) -> Any:
        group, device = self._state.mesh.pp, self._state.mesh.device
        shapes = group.broadcast_object(None, source)
        return map_tensors(lambda like: group.broadcast(torch.empty_like(like, device=device), source), shapes)


def _count_positions(call: Call, layer: int) -> None:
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
