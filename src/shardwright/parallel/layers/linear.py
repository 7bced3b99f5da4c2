"""Linears that compute on this rank's part of the weight, and can put off its gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.parallel.layers import widening
from shardwright.parallel.layers.state import RunState


class DeferringLinear(nn.Linear):
    """A linear that queues its weight's gradient when asked, so that a schedule can fill its bubbles with it."""

    state: RunState
    transposed: bool  # The weight is [in, out], as in transformers' Conv1D.
    defers = True
    unpack: widening.Widen | None = None  # For a weight in 4 bits.

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.bias)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.unpack is not None:
            return widening.frozen_linear(x, cast(Tensor, self._parameters["weight"]), bias, self._unpacked)
        queue = self.state.deferred
        if queue is not None and self.defers and self.weight.requires_grad and torch.is_grad_enabled():
            return _deferring_product(x, self.weight, bias, self.transposed, queue)
        return widening.linear(x, self.weight.T if self.transposed else self.weight, bias)

    def _unpacked(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        assert self.unpack is not None
        weight = self.unpack(packed, dtype)
        return weight.T if self.transposed else weight


class ColumnLinear(DeferringLinear):
    """A linear that computes this rank's outputs from the whole input."""


class RowLinear(DeferringLinear):
    """A linear that computes this rank's term of the output. The first rank's term includes the bias."""

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.bias if self.state.mesh.tp.rank == 0 else None)


@torch.compiler.disable
def _deferring_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, queue: list[Callable[[], None]]
) -> Tensor:
    return _DeferringProduct.apply(x.flatten(0, -2), weight, bias, transposed, queue).unflatten(0, x.shape[:-1])


class _DeferringProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, queue: list[Callable[[], None]]
    ) -> Tensor:
        output = F.linear(x, weight.T if transposed else weight, bias)
        ctx.save_for_backward(x.to(output.dtype), weight)
        ctx.parameter = weight
        ctx.transposed = transposed
        ctx.queue = queue
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.queue.append(partial(_accumulate, ctx.parameter, *((x, gradient) if ctx.transposed else (gradient, x))))
        d_x = gradient @ (weight.T if ctx.transposed else weight).to(x.dtype) if ctx.needs_input_grad[0] else None
        return d_x, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None, None


@torch.no_grad()
def _accumulate(parameter: Tensor, left: Tensor, right: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = (left.T @ right).to(parameter.dtype)
    elif left.dtype == parameter.dtype:
        parameter.grad.addmm_(left.T, right)
    else:
        parameter.grad += left.T @ right
