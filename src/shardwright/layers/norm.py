"""RMS norms as one call to torch, which has a fused kernel for CUDA."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FusedRmsNorm(nn.Module):
    """Computes `x / sqrt(mean(x**2) + epsilon) * (offset + weight)`."""

    weight: Tensor
    epsilon: float
    offset: float

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + self.offset if self.offset else self.weight
        dtype = torch.promote_types(x.dtype, weight.dtype)
        if x.is_cpu and dtype == torch.float32 and weight.ndim == 1 and torch.is_grad_enabled():
            return _KeepsItsInput.apply(x.to(dtype), weight.to(dtype), self.epsilon).to(self.weight.dtype)
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), self.epsilon).to(self.weight.dtype)


class _KeepsItsInput(torch.autograd.Function):
    """On a CPU, torch's keeps the normalised values too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, epsilon)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
        *tensors, ctx.epsilon = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        scale = (x.square().mean(-1, keepdim=True) + ctx.epsilon).rsqrt()
        normed = x * scale
        of_weight = (gradient * normed).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        of_normed = gradient * weight
        return (of_normed - normed * (of_normed * normed).mean(-1, keepdim=True)) * scale, of_weight, None
