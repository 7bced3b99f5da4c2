"""The edges of the regions where tensor-parallel ranks do different work: collectives, and the dropout stream.

Each function here wraps a module's `forward`, which it takes after its own leading arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardwright.errors import OptionError
from shardwright.parallel.comm import collectives, random
from shardwright.parallel.layers.calls import Forward, hidden_input, map_argument, map_hidden_output, with_hidden_input
from shardwright.parallel.layers.state import RunState

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Regions:
    """The regions in the layers of one stack."""

    def __init__(self, state: RunState, layers: nn.Module, tower: bool = False) -> None:
        self.state = state
        self.layers = layers
        self.tower = tower
        self._inputs: list[tuple[Tensor, Tensor]] = []  # What has entered the open region, before and after.

    @property
    def by_position(self) -> bool:
        """Whether these layers' hidden states are split by position."""
        return self.state.by_position and not self.tower

    @property
    def length(self) -> int:
        """The stack's positions in the running microbatch."""
        return self.state.lengths[self.layers]

    def note_length(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap the first layer, on every stage."""
        ranks = self.state.mesh.cp.size if self.state.by_context else 1
        self.state.lengths[self.layers] = -(-hidden_input(args, kwargs).shape[1] // ranks)
        return forward(*args, **kwargs)

    def split_layer(self, first: bool, last: bool, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap a layer: split the positions before the first, and join them after the last."""
        state = self.state
        group = self.state.mesh.tp
        if not state.by_position:
            return forward(*args, **kwargs)
        if first or state.every_layer:
            own = collectives.scatter_positions(hidden_input(args, kwargs), group, state.lossy)
            args, kwargs = with_hidden_input(own, args, kwargs)
        output = forward(*args, **kwargs)
        if last or state.every_layer:
            return map_hidden_output(lambda x: collectives.gather_positions(x, group, self.length, state.lossy), output)
        return output

    def seed_layer(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap a layer. The seed comes from the CPU's stream, which recomputation rewinds."""
        if self.layers.training:
            self.state.layer_seed = int(torch.randint(2**62, (), device="cpu"))
        self._draw_from("start", split=self.by_position)
        self._inputs.clear()
        output = forward(*args, **kwargs)
        self._draw_from("end", split=False)
        return output

    def enter(self, site: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap what feeds column linears."""
        args, kwargs = with_hidden_input(self._entered(site, hidden_input(args, kwargs)), args, kwargs)
        return forward(*args, **kwargs)

    def enter_narrowed(self, site: str, width: int, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """`enter`, for a block that reads its heads' width off its input: it sees `width` columns of it."""
        whole = self._entered(site, hidden_input(args, kwargs))
        narrow = whole[..., :width]
        self._inputs.append((narrow, whole))
        args, kwargs = with_hidden_input(narrow, args, kwargs)
        return forward(*args, **kwargs)

    def widen(self, forward: Forward, x: Tensor, /) -> Tensor:
        """Wrap such a block's column linears, which get all of it."""
        return forward(next((whole for narrow, whole in self._inputs if narrow is x), x))

    def leave(self, site: str, forward: Forward, /, *args: object, **kwargs: object) -> Tensor:
        """Wrap a row linear."""
        return self._left(site, forward(*args, **kwargs))

    def drop_replicated(self, site: str, forward: Forward, x: Tensor, /) -> Tensor:
        """Wrap a dropout, inside a region, of a tensor that the ranks replicate."""
        self._draw_from(site, split=False)
        dropped = forward(x)
        self._draw_from(site, split=True)
        return dropped

    @torch.compiler.disable
    def _entered(self, site: str, x: Tensor) -> Tensor:
        """Projections of one tensor share one collective."""
        self._draw_from(site, split=True)
        if (entered := next((after for before, after in self._inputs if before is x), None)) is None:
            self._inputs.append((x, entered := self.copy_in(x, self.state.lossy)))
        return entered

    @torch.compiler.disable
    def _left(self, site: str, x: Tensor) -> Tensor:
        self._inputs.clear()
        self._draw_from(site, split=self.by_position)
        return self.reduce_out(x)

    def copy_in(self, x: Tensor, lossy: bool) -> Tensor:
        """All positions of `x`, for work that the ranks split. A layer may have flattened its rows and positions."""
        group = self.state.mesh.tp
        if not self.by_position:
            return collectives.copy_to_region(x, group, lossy)
        if x.ndim == 2:
            return collectives.all_gather_positions(x[None], group, len(x) * group.size, lossy)[0]
        return collectives.all_gather_positions(x, group, self.length, lossy)

    def reduce_out(self, x: Tensor) -> Tensor:
        """The sum of the ranks' results of that work."""
        group = self.state.mesh.tp
        lossy = self.state.lossy
        if not self.by_position:
            return collectives.reduce_from_region(x, group, lossy)
        if x.ndim == 2:
            return collectives.reduce_scatter_positions(x[None], group, lossy)[0]
        return collectives.reduce_scatter_positions(x, group, lossy)

    @torch.compiler.disable
    def _draw_from(self, site: str, split: bool) -> None:
        if self.layers.training:
            mesh = self.state.mesh
            random.reseed(random.mix(self.state.layer_seed, site, mesh.tp.rank if split else -1), mesh.device)


def copy_memory_to_region(
    state: RunState, names: Sequence[str], name: str, forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """Wrap a block, or once around a stack's model: sum the gradient of what is attended to."""
    copy = partial(collectives.copy_to_region, group=state.mesh.tp, lossy=state.lossy)
    args, kwargs = map_argument(copy, name, names, (args, kwargs))
    return forward(*args, **kwargs)


def refuse_attention_weights(config: PreTrainedConfig, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap a stack's model, where no rank has all heads of all layers."""
    if kwargs.get("output_attentions") or getattr(config, "output_attentions", False):
        raise OptionError(
            "output_attentions needs every head of every layer on one rank. Use dp alone, or restore the model."
        )
    return forward(*args, **kwargs)
