"""Computing from weights that are stored in bf16, with no wide copy of them kept for the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.parallel.layers.calls import Forward


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in autocast's type, or else in the widest of its arguments'."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    else:
        dtype = torch.promote_types(x.dtype, weight.dtype if bias is None else bias.dtype)
    if weight.dtype != torch.bfloat16 or weight.dtype == dtype:
        return F.linear(x, weight, bias)
    if weight.requires_grad:
        return F.linear(x.to(dtype), weight.to(dtype), bias)
    product = _WidenedProduct.apply(x.to(dtype), weight)
    return product if bias is None else product + bias.to(dtype)


class _WidenedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight.to(x.dtype)).clone()  # Not a view, as the model may write to it.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.saved_tensors[0].to(gradient.dtype), None


def widen_output(forward: Forward, ids: Tensor, /) -> Tensor:
    """Wrap an embedding."""
    return forward(ids).float()


def with_wide_parameters(module: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap any other module, which then runs again in the backward pass."""

    def run() -> object:
        narrow = {name: p for name, p in module.named_parameters(recurse=False) if p.dtype == torch.bfloat16}
        with _in_place_of_parameters(module, {name: parameter.float() for name, parameter in narrow.items()}):
            return forward(*args, **kwargs)

    narrowed = any(parameter.dtype == torch.bfloat16 for parameter in module.parameters())
    return checkpoint(run, use_reentrant=False) if narrowed and torch.is_grad_enabled() else run()


def with_autocast_weights(module: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap experts: under autocast, their matrices are in bf16. The grouped product needs rows of 16 bytes."""
    matrices = {name: p for name, p in module.named_parameters(recurse=False) if p.ndim == 3}
    aligned = all(size % 8 == 0 for matrix in matrices.values() for size in matrix.shape[1:])
    if not (aligned and all(not p.is_meta and torch.is_autocast_enabled(p.device.type) for p in matrices.values())):
        return forward(*args, **kwargs)
    with _in_place_of_parameters(module, {name: matrix.bfloat16() for name, matrix in matrices.items()}):
        return forward(*args, **kwargs)


@contextlib.contextmanager
def _in_place_of_parameters(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """A module finds its plain attributes before its parameters."""
    before = {name: vars(module)[name] for name in tensors if name in vars(module)}
    vars(module).update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            del vars(module)[name]
        vars(module).update(before)
