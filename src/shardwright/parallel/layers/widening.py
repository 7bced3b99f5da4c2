"""Computing from weights that are stored in bf16 or in 4 bits, with no wide copy kept for the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.parallel.layers.calls import Forward

Widen = Callable[[Tensor, torch.dtype], Tensor]  # It gives the values of a stored weight, in a type.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in autocast's type, or else in the widest of its arguments'."""
    dtype = _product_type(x, weight, bias)
    if weight.dtype != torch.bfloat16 or weight.dtype == dtype:
        return F.linear(x, weight, bias)
    if weight.requires_grad:
        return F.linear(x.to(dtype), weight.to(dtype), bias)
    return frozen_linear(x, weight, bias, Tensor.to)


def frozen_linear(x: Tensor, stored: Tensor, bias: Tensor | None, widen: Widen) -> Tensor:
    """`linear` for a weight that does not train, and is widened for each pass."""
    dtype = _product_type(x, stored, bias)
    product = _WidenedProduct.apply(x.to(dtype), stored, widen)
    return product if bias is None else product + bias.to(dtype)


def _product_type(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(x.dtype, weight.dtype if bias is None else bias.dtype)


class _WidenedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, widen: Widen) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.widen = widen
        return F.linear(x, widen(weight, x.dtype)).clone()  # Not a view, as the model may write to it.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.widen(ctx.saved_tensors[0], gradient.dtype), None, None


def widen_output(forward: Forward, ids: Tensor, /) -> Tensor:
    """Wrap an embedding."""
    return forward(ids).float()


def with_wide_parameters(
    module: nn.Module, packed: Mapping[str, Widen], forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """Wrap any other module, which then runs again in the backward pass. `packed` names its parameters in 4 bits."""

    def run() -> object:
        return showing_values(module, packed, forward, *args, **kwargs)

    narrowed = packed or any(parameter.dtype == torch.bfloat16 for parameter in module.parameters())
    return checkpoint(run, use_reentrant=False) if narrowed and torch.is_grad_enabled() else run()


def showing_values(
    module: nn.Module, packed: Mapping[str, Widen], forward: Forward, /, *args: object, **kwargs: object
) -> object:
    """Wrap code that reads the parameters of `module` itself: it finds them in fp32."""
    wide = {
        name: packed.get(name, Tensor.to)(parameter, torch.float32)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.numel() and (name in packed or parameter.dtype == torch.bfloat16)
    }
    with _in_place_of_parameters(module, wide):
        return forward(*args, **kwargs)


def with_autocast_weights(module: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
    """Wrap experts: under autocast, their matrices are in bf16. The grouped product needs rows of 16 bytes."""
    unpacked = {name: vars(module).get(name, p) if p.ndim > 3 else p for name, p in module.named_parameters("", False)}
    matrices = {name: p for name, p in unpacked.items() if p.ndim == 3}
    aligned = all(size % 8 == 0 for matrix in matrices.values() for size in matrix.shape[1:])
    if not (aligned and all(not p.is_meta and torch.is_autocast_enabled(p.device.type) for p in matrices.values())):
        return forward(*args, **kwargs)
    from transformers.integrations import moe

    if args and not hasattr(moe, "_grouped_mm"):  # Releases without it do not give the input the weights' type.
        args = (cast(Tensor, args[0]).bfloat16(), *args[1:])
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
