"""Computing from weights that are stored in bf16, with no wide copy of them kept for the backward pass."""

from __future__ import annotations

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
        vars(module).update({name: parameter.float() for name, parameter in narrow.items()})  # These are found first.
        try:
            return forward(*args, **kwargs)
        finally:
            for name in narrow:
                del vars(module)[name]

    narrowed = any(parameter.dtype == torch.bfloat16 for parameter in module.parameters())
    return checkpoint(run, use_reentrant=False) if narrowed and torch.is_grad_enabled() else run()
