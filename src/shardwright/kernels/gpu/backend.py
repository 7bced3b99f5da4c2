"""The kernel table for a GPU with Triton."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwright.kernels.gpu import attention, linear
from shardwright.kernels.inference import Kernels, MergedKeys
from shardwright.kernels.weight import Weight

# With more rows a floating-point product is left to cuBLAS, and only what follows it is fused.
_FEW_ROWS = 16


class TritonKernels(Kernels):
    """Fused kernels with static shapes and no wait for the host, so a step can be recorded as a CUDA graph.

    Triton launches on the current device, so each kernel first makes its tensors' device the current one.
    """

    reads_unfilled_slots = False

    def prepare(self, weight: Weight, per_token: bool) -> Weight:
        return weight.map(Tensor.contiguous)

    def norm(self, x: Tensor, norm: Weight) -> Tensor:
        with torch.cuda.device_of(x):
            return linear.layer_norm(x.contiguous(), norm)

    def linear(
        self, x: Tensor, weight: Weight, *, norm: Weight | None = None, gelu: bool = False, add: Tensor | None = None
    ) -> Tensor:
        add, group = None if add is None else add.contiguous(), linear.group_size(weight)
        fused = x.numel() <= _FEW_ROWS * weight.inputs if weight.scale is None else group & (group - 1) == 0
        with torch.cuda.device_of(x):
            if fused:
                return linear.fused_linear(x.contiguous(), weight, norm, gelu, add)
            y = self.product(x if norm is None else self.norm(x, norm), weight)
            return linear.finish_(y.contiguous(), gelu, add)

    def self_attention(self, qkv: Tensor, cache: Tensor, starts: Tensor, origins: Tensor | None) -> Tensor:
        origins = None if origins is None else origins.contiguous()
        with torch.cuda.device_of(qkv):
            return attention.self_attention(qkv.contiguous(), cache, starts.contiguous(), origins)

    def cross_attention(
        self, q: Tensor, cache: Tensor, heads: int, positions: int, active: Tensor, merged: MergedKeys | None = None
    ) -> Tensor:
        with torch.cuda.device_of(q):
            return attention.cross_attention(q.contiguous(), cache.contiguous(), active.contiguous(), merged)
