"""The edges of the regions where tensor-parallel ranks do different work: collectives, and the dropout stream.

Each function here wraps a module's `forward`, which it takes after its own leading arguments.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.comm import collectives, random
from shardwright.errors import OptionError
from shardwright.layers.calls import Forward, hidden_input, map_hidden_output, with_hidden_input
from shardwright.layers.state import RunState


class Regions:
    """The regions in the layers of one stack."""

    def __init__(self, state: RunState, layers: nn.Module) -> None:
        self.state, self.layers = state, layers
        self.length = 0  # The stack's positions in this step, which all its microbatches share.

    def note_length(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Around the first layer, on every stage."""
        self.length = hidden_input(args, kwargs).shape[1]
        return forward(*args, **kwargs)

    def split_layer(self, first: bool, last: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Around a layer: split the positions before the first, and join them after the last."""
        state, group = self.state, self.state.mesh.tp
        if not state.by_position:
            return forward(*args, **kwargs)
        if first or state.every_layer:
            own = collectives.split_positions(hidden_input(args, kwargs), group, state.lossy)
            args, kwargs = with_hidden_input(own, args, kwargs)
        output = forward(*args, **kwargs)
        if last or state.every_layer:
            return map_hidden_output(lambda x: collectives.join_positions(x, group, self.length, state.lossy), output)
        return output

    def seed_layer(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Around a layer. The seed comes from the CPU's stream, which recomputation rewinds."""
        if self.layers.training:
            self.state.layer_seed = int(torch.randint(2**62, (), device="cpu"))
        self._draw_from("start", split=self.state.by_position)
        output = forward(*args, **kwargs)
        self._draw_from("end", split=False)
        return output

    def enter(self, site: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Around what feeds column linears."""
        args, kwargs = with_hidden_input(self._entered(site, hidden_input(args, kwargs)), args, kwargs)
        return forward(*args, **kwargs)

    def leave(self, site: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        """Around a row linear."""
        return self._left(site, forward(*args, **kwargs))

    def drop_replicated(self, site: str, forward: Forward, x: Tensor, /) -> Tensor:
        """Around a dropout, inside a region, of a tensor that the ranks replicate."""
        self._draw_from(site, split=False)
        dropped = forward(x)
        self._draw_from(site, split=True)
        return dropped

    @torch.compiler.disable
    def _entered(self, site: str, x: Tensor) -> Tensor:
        self._draw_from(site, split=True)
        if self.state.by_position:
            return collectives.fan_out_positions(x, self.state.mesh.tp, self.length, self.state.lossy)
        return collectives.fan_out(x, self.state.mesh.tp, self.state.lossy)

    @torch.compiler.disable
    def _left(self, site: str, x: Tensor) -> Tensor:
        self._draw_from(site, split=self.state.by_position)
        reduce = collectives.sum_partials_by_position if self.state.by_position else collectives.sum_partials
        return reduce(x, self.state.mesh.tp, self.state.lossy)

    @torch.compiler.disable
    def _draw_from(self, site: str, split: bool) -> None:
        if self.layers.training:
            mesh = self.state.mesh
            random.reseed(random.mix(self.state.layer_seed, site, mesh.tp.rank if split else -1), mesh.device)


def fan_out_memory(
    state: RunState, signature: inspect.Signature, name: str, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Around a stack's model: the gradient of what its layers attend to is summed once, not in each of them."""
    position = list(signature.parameters).index(name)
    if len(args) > position and args[position] is not None:
        args = (
            *args[:position],
            collectives.fan_out(args[position], state.mesh.tp, state.lossy),
            *args[position + 1 :],
        )
    elif kwargs.get(name) is not None:
        kwargs[name] = collectives.fan_out(kwargs[name], state.mesh.tp, state.lossy)
    return forward(*args, **kwargs)


def refuse_attention_weights(config: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Around a stack's model, where no rank has all heads of all layers."""
    if kwargs.get("output_attentions") or getattr(config, "output_attentions", False):
        raise OptionError(
            "output_attentions needs every head of every layer on one rank. Use tp=1 and pp=1, or restore the model."
        )
    return forward(*args, **kwargs)
