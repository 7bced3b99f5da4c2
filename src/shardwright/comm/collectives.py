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

from shardwright.comm import fp8
from shardwright.comm.mesh import Group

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


def _stack(x: Tensor, group: Group, wire: _Wire) -> Tensor:
    if wire is None:
        return group.stack(x)
    return fp8.decode(group.stack(fp8.encode(x.flatten(), wire)), wire, x.numel()).unflatten(1, x.shape).to(x.dtype)


def _sum_own_part(parts: Tensor, group: Group, wire: _Wire) -> Tensor:
    if wire is None:
        return group.exchange(parts).sum(0, dtype=parts.dtype)
    received = fp8.decode(group.exchange(fp8.encode(parts.flatten(1), wire)), wire, parts[0].numel())
    received[group.rank] = parts[group.rank].flatten()  # It never left, so it need not be rounded.
    return received.sum(0).view(parts.shape[1:]).to(parts.dtype)


def _sum(x: Tensor, group: Group, wire: _Wire) -> Tensor:
    if wire is None:
        return group.sum(x.clone(memory_format=torch.contiguous_format))
    parts = F.pad(x.flatten(), (0, -x.numel() % group.size)).view(group.size, -1)
    return _stack(_sum_own_part(parts, group, wire), group, wire).flatten()[: x.numel()].view(x.shape)


def _by_rank(x: Tensor, group: Group) -> Tensor:
    """`[batch, position, ...]` as `[rank, batch, position, ...]`."""
    if missing := -x.shape[1] % group.size:
        x = torch.cat([x, x.new_zeros(x.shape[0], missing, *x.shape[2:])], 1)
    return x.unflatten(1, (group.size, -1)).transpose(0, 1)


def own_positions(x: Tensor, group: Group) -> Tensor:
    """This rank's positions of `x`."""
    return _by_rank(x, group)[group.rank].clone(memory_format=torch.contiguous_format)


def _join(x: Tensor, group: Group, wire: _Wire, length: int) -> Tensor:
    return _stack(x, group, wire).transpose(0, 1).flatten(1, 2)[:, :length].contiguous()


def _sum_own_positions(x: Tensor, group: Group, wire: _Wire) -> Tensor:
    return _sum_own_part(_by_rank(x, group), group, wire)


def _wires(lossy: bool) -> tuple[_Wire, _Wire]:
    return (fp8.FORWARD, fp8.BACKWARD) if lossy else (None, None)


def fan_out(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """Hand a replicated `x` to work that the ranks split: their gradients are summed."""
    return _paired(x, _same, partial(_sum, group=group, wire=_wires(lossy)[1]))


def sum_partials(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """The sum of the ranks' partial results, replicated."""
    return _paired(x, partial(_sum, group=group, wire=_wires(lossy)[0]), _same)


def fan_out_positions(x: Tensor, group: Group, length: int, lossy: bool = False) -> Tensor:
    """`fan_out` for an `x` that is split by position."""
    there, back = _wires(lossy)
    return _paired(
        x, partial(_join, group=group, wire=there, length=length), partial(_sum_own_positions, group=group, wire=back)
    )


def sum_partials_by_position(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """This rank's positions of the sum of the ranks' partial results."""
    there, back = _wires(lossy)
    return _paired(
        x,
        partial(_sum_own_positions, group=group, wire=there),
        partial(_join, group=group, wire=back, length=x.shape[1]),
    )


def split_positions(x: Tensor, group: Group, lossy: bool = False) -> Tensor:
    """This rank's positions of a replicated `x`."""
    back = partial(_join, group=group, wire=_wires(lossy)[1], length=x.shape[1])
    return _paired(x, partial(own_positions, group=group), back)


def join_positions(x: Tensor, group: Group, length: int, lossy: bool = False) -> Tensor:
    """The ranks' positions, replicated."""
    there = partial(_join, group=group, wire=_wires(lossy)[0], length=length)
    return _paired(x, there, partial(own_positions, group=group))


def join_columns(x: Tensor, group: Group, widths: Sequence[int]) -> Tensor:
    """The ranks' parts of the last dimension, which may differ in width, replicated."""

    def there(part: Tensor) -> Tensor:
        parts = group.stack(F.pad(part, (0, max(widths) - part.shape[-1])))
        return torch.cat([padded[..., :width] for padded, width in zip(parts, widths, strict=True)], -1)

    return _paired(x, there, lambda gradient: gradient.split(list(widths), -1)[group.rank])
