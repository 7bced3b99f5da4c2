"""Context parallelism. Between attentions a rank has its own positions, and within one, all positions of its own heads.

The model builds its masks and position tables for whole rows, as it always does, and its own attention function runs on
whole rows. So padding, packed documents and sliding windows need nothing from us.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from shardwright.common.processes import Group
from shardwright.common.ranges import even_ranges
from shardwright.errors import DataError, OptionError
from shardwright.parallel.comm import collectives
from shardwright.parallel.layers.calls import Forward, hidden_input, map_hidden_output, with_hidden_input
from shardwright.parallel.layers.criterion import IGNORED
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.trees import map_tensors

IMPLEMENTATION = "shardwright_across_ranks"
_LAST_DIMENSION = ("position_ids", "cache_position")


class Context:
    """The positions of one stack. `memory` is the argument with what it may attend to beside them."""

    def __init__(self, state: RunState, memory: str | None) -> None:
        self.state = state
        self._memory = memory

    @property
    def length(self) -> int:
        """The positions of the running microbatch, over all ranks."""
        return self.state.lengths[self]

    def note_length(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap the first layer, on every stage."""
        self.state.lengths[self] = hidden_input(args, kwargs).shape[1]
        return forward(*args, **kwargs)

    def split_layer(
        self, names: Sequence[str], first: bool, last: bool, forward: Forward, /, *args: object, **kwargs: object
    ) -> object:
        """Wrap a layer, whose arguments have `names`. Each rank ends with a term of every earlier gradient."""
        state = self.state
        group = self.state.mesh.cp
        if not state.by_context:
            return forward(*args, **kwargs)
        hidden = hidden_input(args, kwargs)
        own = collectives.own_positions(hidden, group) if first or state.every_layer else hidden
        args = tuple(each if each is hidden else self._own(name, each) for name, each in zip(names, args, strict=False))
        kwargs = {name: each if each is hidden else self._own(name, each) for name, each in kwargs.items()}
        args, kwargs = with_hidden_input(own, args, kwargs)
        output = forward(*args, **kwargs)
        if last or state.every_layer:
            return map_hidden_output(lambda x: collectives.all_gather_positions(x, group, self.length), output)
        return output

    def _own(self, name: str, value: object) -> object:
        """This rank's part of an argument that goes by position, such as a rotary table."""
        if value is not None and name == self._memory:
            raise DataError(f"cp splits only self-attention, and this batch has {name}. Use tp.")
        group = self.state.mesh.cp

        def cut(x: Tensor) -> Tensor:
            if name in _LAST_DIMENSION and x.shape[-1] == self.length:
                return collectives.own_positions(x.reshape(-1, self.length), group).view(*x.shape[:-1], -1)
            return collectives.own_positions(x, group) if x.shape[1:2] == (self.length,) else x

        if "mask" in name or not isinstance(value, Tensor | tuple | list | dict):
            return value
        return map_tensors(cut, value)

    def attend(
        self, function: Forward, module: nn.Module, qkv: Sequence[Tensor], *args: object, **kwargs: object
    ) -> tuple[Tensor, None]:
        """Run `function` on this rank's heads. `qkv` are `[rows, heads, positions, width]`."""
        group = self.state.mesh.cp
        heads = qkv[0].shape[1]
        if qkv[0].shape[2] != qkv[1].shape[2]:
            raise DataError("Under cp, a training step cannot attend to a cache of earlier positions.")
        per_key = heads // qkv[1].shape[1]
        queries = even_ranges(heads, group.size)
        keys = [range(own.start // per_key, (own.stop - 1) // per_key + 1) if own else range(0) for own in queries]
        query, key, value = self._by_head(qkv, [queries, keys, keys])
        own = queries[group.rank]
        own_keys = keys[group.rank]
        if len(own_keys) > 1 and (own.start % per_key or own.stop % per_key):  # Its keys serve unequal numbers.
            served = torch.tensor([head // per_key - own_keys.start for head in own], device=key.device)
            key = key.index_select(1, served)
            value = value.index_select(1, served)
        if own:
            view = _OwnHeads(module, own, heads, len(own) // key.shape[1])
            args = tuple(map(view.cut, args))
            kwargs = {name: view.cut(each) for name, each in kwargs.items()}
            attended = function(view, query, key, value, *args, **kwargs)[0]
        else:
            attended = value.transpose(1, 2)
        return self._by_position(attended.to(query.dtype), queries), None

    def _by_head(self, qkv: Sequence[Tensor], runs: Sequence[Sequence[range]]) -> list[Tensor]:
        """Exchange queries, keys and values at once. `runs` has, for each, the heads that each rank is to get."""
        group = self.state.mesh.cp
        parts = [
            [x[:, own.start : own.stop] for x, own in zip(qkv, each, strict=True)] for each in zip(*runs, strict=True)
        ]
        sent = [sum(part.numel() for part in each) for each in parts]
        shapes = [p.shape for p in parts[group.rank]]
        flat = torch.cat([part.flatten() for each in parts for part in each])
        arrived = collectives.all_to_all_rows(flat, group, sent, [sent[group.rank]] * group.size)
        pieces = arrived.view(group.size, sent[group.rank]).split([math.prod(shape) for shape in shapes], 1)
        return [
            torch.cat([each.view(shape) for each in piece], 2)[:, :, : self.length]
            for piece, shape in zip(pieces, shapes, strict=True)
        ]

    def _by_position(self, attended: Tensor, queries: Sequence[range]) -> Tensor:
        """Turn `[rows, all positions, own heads, width]` into `[rows, own positions, all heads, width]`."""
        group = self.state.mesh.cp
        parts = collectives.by_rank(attended, group)
        _, rows, positions, _, width = parts.shape
        received = [rows * positions * len(own) * width for own in queries]
        arrived = collectives.all_to_all_rows(parts.flatten(), group, [parts[0].numel()] * group.size, received)
        pieces = zip(arrived.split(received), queries, strict=True)
        return torch.cat([piece.view(rows, positions, len(own), width) for piece, own in pieces], 2)


class _OwnHeads:
    """An attention module, as one with only the heads `own` would look to an attention function."""

    def __init__(self, module: nn.Module, own: range, heads: int, per_key: int) -> None:
        self._module = module
        self._own = own
        self._heads = heads
        self.num_key_value_groups = per_key

    def __getattr__(self, name: str) -> Any:
        return self.cut(getattr(self._module, name))

    def cut(self, value: Any) -> Any:
        """These heads' part of a tensor with a number for each head, such as the sinks, or of a mask for each."""
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == self._heads:
            return value[:, self._own.start : self._own.stop]
        by_head = isinstance(value, Tensor) and value.shape == (self._heads,) and value.is_floating_point()
        return value[self._own.start : self._own.stop] if by_head else value


def require_plain_attention(name: str | None) -> None:
    """Refuse the attention functions that look at more than their mask."""
    if name not in (None, "eager", "sdpa"):
        raise OptionError(f"cp works with attn_implementation 'sdpa' or 'eager', not {name!r}.")


@torch.compiler.disable
def attend_across_ranks(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> object:
    """The attention function that a module's view of its config names."""
    view = module.config
    require_plain_attention(name := view.stock._attn_implementation)
    function = ALL_ATTENTION_FUNCTIONS[name] if name == "sdpa" else view.eager
    if not view.context.state.by_context:
        return function(module, query, key, value, *args, **kwargs)
    return view.context.attend(function, module, (query, key, value), *args, **kwargs)


def own_labels(labels: Tensor, group: Group) -> Tensor:
    """`labels`, with all but this rank's even share of them ignored."""
    if group.size == 1:
        return labels
    numbers = (labels != IGNORED).flatten().cumsum(0).view(labels.shape)
    return labels.masked_fill(numbers % group.size != group.rank, IGNORED)
