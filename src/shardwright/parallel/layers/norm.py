"""RMS norms as one call to torch, which has a fused kernel for CUDA."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FusedRmsNorm(nn.Module):
    """A norm that computes `x / sqrt(mean(x**2) + epsilon) * (offset + weight)`."""

    weight: Tensor
    epsilon: float
    offset: float

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + self.offset if self.offset else self.weight
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), self.epsilon).to(self.weight.dtype)
