"""The collectives of tensor and sequence parallelism, each paired with the one that carries its gradient.

Hidden states are `[batch, position, ...]`. Split by position, they are padded so that all ranks hold equally many.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.common.processes import Group
from shardwright.parallel.comm import fp8

_Step = Callable[[Tensor], Tensor]
_Wire = torch.dtype | None  # An 8-bit type, or None to send values as they are.


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Step, backward: _Step) -> Tensor:
        ctx.step = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(gradient), None, None


def _paired(x: Tensor, forward: _Step, backward: _Step) -> Tensor:
    return _Paired.apply(x, forward, backward) if x.requires_grad and torch.is_grad_enabled() else forward(x)


def _same(x: Tensor) -> Tensor:
    return x


def _all_gather(x: Tensor, group: Group, wire: _Wire) -> Tensor:
    if wire is None:
        return group.all_gather(x)
    gathered = group.all_gather(fp8.encode(x.flatten(), wire))
    return fp8.decode(gathered, wire, x.numel()).unflatten(1, x.shape).to(x.dtype)


def _reduce_scatter(parts: Tensor, group: Group, wire: _Wire) -> Tensor:
    if wire is None:
        return group.all_to_all(parts).sum(0, dtype=parts.dtype)
    received = fp8.decode(group.all_to_all(fp8.encode(parts.flatten(1), wire)), wire, parts[0].numel())
    received[group.rank] = parts[group.rank].flatten()  # It never left, so it need not be rounded.
    return received.sum(0).view(parts.shape[1:]).to(parts.dtype)


def _all_reduce(x: Tensor, group: Group, wire: _Wire) -> Tensor:
    if wire is None:
        return group.all_reduce(x.clone(memory_format=torch.contiguous_format))
    parts = F.pad(x.flatten(), (0, -x.numel() % group.size)).view(group.size, -1)
    return _all_gather(_reduce_scatter(parts, group, wire), group, wire).flatten()[: x.numel()].view(x.shape)


def by_rank(x: Tensor, group: Group) -> Tensor:
    """`[batch, position, ...]` as `[rank, batch, position, ...]`."""
    if missing := -x.shape[1] % group.size:
        x = torch.cat([x, x.new_zeros(x.shape[0], missing, *x.shape[2:])], 1)
    return x.unflatten(1, (group.size, -1)).transpose(0, 1)


def own_positions(x: Tensor, group: Group) -> Tensor:
    """This rank's positions of `x`."""
    return by_rank(x, group)[group.rank].clone(memory_format=torch.contiguous_format)


def _gather_positions(x: Tensor, group: Group, wire: _Wire, length: int) -> Tensor:
    return _all_gather(x, group, wire).transpose(0, 1).flatten(1, 2)[:, :length].contiguous()


def _reduce_scatter_positions(x: Tensor, group: Group, wire: _Wire) -> Tensor:
    return _reduce_scatter(by_rank(x, group), group, wire)


def _wires(lossy: bool) -> tuple[_Wire, _Wire]:
    return (fp8.FORWARD, fp8.BACKWARD) if lossy else (None, None)


def copy_to_region(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """Hand a replicated `x` to work that the ranks split: their gradients are summed."""
    return _paired(x, _same, partial(_all_reduce, group=group, wire=_wires(lossy)[1]))


def reduce_from_region(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """The sum of the ranks' partial results, replicated."""
    return _paired(x, partial(_all_reduce, group=group, wire=_wires(lossy)[0]), _same)


def all_gather_positions(x: Tensor, group: Group, length: int, lossy: bool = False) -> Tensor:
    """`copy_to_region` for an `x` that is split by position."""
    there, back = _wires(lossy)
    return _paired(
        x,
        partial(_gather_positions, group=group, wire=there, length=length),
        partial(_reduce_scatter_positions, group=group, wire=back),
    )


def reduce_scatter_positions(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """This rank's positions of the sum of the ranks' partial results."""
    there, back = _wires(lossy)
    return _paired(
        x,
        partial(_reduce_scatter_positions, group=group, wire=there),
        partial(_gather_positions, group=group, wire=back, length=x.shape[1]),
    )


def scatter_positions(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """This rank's positions of a replicated `x`."""
    back = partial(_gather_positions, group=group, wire=_wires(lossy)[1], length=x.shape[1])
    return _paired(x, partial(own_positions, group=group), back)


def gather_positions(x: Tensor, group: Group, length: int, lossy: bool = False) -> Tensor:
    """The ranks' positions, replicated."""
    there = partial(_gather_positions, group=group, wire=_wires(lossy)[0], length=length)
    return _paired(x, there, partial(own_positions, group=group))


def all_to_all_rows(x: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """Send `sent[r]` rows to each rank r, in order. Their gradients come back the same way."""
    there = partial(group.all_to_all_rows, sent=sent, received=received)
    return _paired(x, there, partial(group.all_to_all_rows, sent=received, received=sent))


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' `x`, which each goes on to use in work of its own."""
    return copy_to_region(reduce_from_region(x, group), group)


def gather_columns(x: Tensor, group: Group, widths: Sequence[int]) -> Tensor:
    """The ranks' parts of the last dimension, which may differ in width, replicated."""

    def there(part: Tensor) -> Tensor:
        parts = group.all_gather(F.pad(part, (0, max(widths) - part.shape[-1])))
        return torch.cat([padded[..., :width] for padded, width in zip(parts, widths, strict=True)], -1)

    return _paired(x, there, lambda gradient: gradient.split(list(widths), -1)[group.rank])
