"""Fitting what is in a block, besides its projections, to this rank's heads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.common.processes import Group
from shardwright.parallel.comm import collectives
from shardwright.parallel.layers.calls import Forward, map_argument
from shardwright.parallel.layers.state import RunState

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class ConfigView:
    """A config as one block sees it: with some fields of its own, and the others as they are now."""

    def __init__(self, config: PreTrainedConfig, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":  # As while it is copied.
            raise AttributeError(name)
        return getattr(self._config, name)


def take_own_heads(
    state: RunState,
    own: range,
    heads: int,
    names: Sequence[str],
    name: str,
    forward: Forward,
    /,
    *a: object,
    **k: object,
) -> object:
    """Wrap a block: cut an argument that is `[rows, heads, ...]`, or has both in its first dimension."""

    def cut(x: Tensor) -> Tensor:
        if x.ndim == 4 and x.shape[1] != heads:
            return x
        x = collectives.copy_to_region(x, state.mesh.tp)
        if x.ndim == 4:
            return x[:, own.start : own.stop]
        return x.unflatten(0, (-1, heads))[:, own.start : own.stop].flatten(0, 1)

    args, kwargs = map_argument(cut, name, names, (a, k))
    return forward(*args, **kwargs)


@torch.compiler.disable
def across_ranks(state: RunState, shares: Sequence[range], forward: Forward, x: Tensor, /) -> Tensor:
    """Wrap a module that takes all ranks' shares of the last dimension. Of ranks with one share, the first sends."""
    group = state.mesh.tp
    own = shares[group.rank]
    sent = F.pad(x * (shares.index(own) == group.rank), (own.start, shares[-1].stop - own.stop))
    return forward(collectives.all_reduce(sent, group))[..., own.start : own.stop].contiguous()


@torch.compiler.disable
def rms_norm_across_ranks(
    state: RunState, shares: Sequence[range], norm: nn.Module, eps: float, offset: float, _: Forward, x: Tensor, /
) -> Tensor:
    """`across_ranks` for an RMS norm, for which one number a position is enough."""
    group = state.mesh.tp
    weight = norm.get_parameter("weight")
    own = shares[group.rank]
    values = x.float()
    squares = values.square().sum(-1, keepdim=True) * (shares.index(own) == group.rank)
    scale = (collectives.all_reduce(squares, group) / shares[-1].stop + eps).rsqrt()
    return (values * scale * (weight[own.start : own.stop].float() + offset)).to(x.dtype)


def sum_overlap(
    state: RunState,
    module: nn.Module,
    name: str,
    dim: int,
    runs: Sequence[Sequence[range]],
    forward: Forward,
    x: Tensor,
) -> Tensor:
    """Wrap a projection with rows that other ranks hold too: sum those rows' gradient in the backward pass.

    Later would be too late, as FSDP cuts each rank's tensor at other places.
    """
    parameter = getattr(module, name)
    if parameter.requires_grad and not vars(parameter).get("sums_overlap"):
        parameter.sums_overlap = True
        parameter.register_hook(partial(_summed_overlap, state.mesh.tp, dim, runs))
    return forward(x)


def _summed_overlap(group: Group, dim: int, runs: Sequence[Sequence[range]], gradient: Tensor) -> Tensor:
    """The first of a rank's runs is its queries. The rest are key/value heads, all of one size."""
    slots = sorted({tuple(run.start for run in own[1:]) for own in runs})
    queries = len(runs[group.rank][0])
    slot = slots.index(tuple(run.start for run in runs[group.rank][1:]))
    own, shared = gradient.tensor_split([queries], dim)
    terms = shared.new_zeros(len(slots), *shared.shape)
    terms[slot] = shared
    return torch.cat([own, group.all_reduce(terms)[slot]], dim)
