"""The kernel table for a GPU with Triton."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from shardwright.speech.kernels.gpu import attention, linear
from shardwright.speech.kernels.reference import Activation, Kernels, MergedKeys
from shardwright.speech.kernels.weight import Weight

logger = logging.getLogger(__name__)

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor])

# With more rows a floating-point product is left to cuBLAS, and only what follows it is fused.
_FEW_ROWS = 16


def _or_reference(kernel: Kernel) -> Kernel:
    """Triton builds a kernel at its first call, which fails with no C compiler or too little shared memory."""

    @functools.wraps(kernel)
    def run(self: TritonKernels, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not self.failed:
            try:
                with torch.cuda.device_of(x):  # Triton launches on the current device.
                    return kernel(self, x, *args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if not self.failed:
                    cause = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
                    logger.warning("Running on torch's operators, which is slower: Triton failed (%s).", cause)
                self.failed = True
        return getattr(Kernels, kernel.__name__)(self, x, *args, **kwargs)

    return cast(Kernel, run)


class TritonKernels(Kernels):
    """Fused kernels with static shapes and no wait for the host, so a step can be recorded as a CUDA graph.

    Attributes:
        failed: A kernel could not be built, and the references have taken over.
    """

    failed = False

    def prepare(self, weight: Weight, per_token: bool) -> Weight:
        return weight.map(Tensor.contiguous)

    def new_self_cache(self, size: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.zeros(size, dtype=self.dtype, device=device)

    @_or_reference
    def norm(self, x: Tensor, norm: Weight) -> Tensor:
        return linear.layer_norm(x.contiguous(), norm)

    @_or_reference
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        norm: Weight | None = None,
        activation: Activation = None,
        add: Tensor | None = None,
    ) -> Tensor:
        if activation not in (None, "gelu"):
            return super().linear(x, weight, norm=norm, activation=activation, add=add)
        gelu = activation == "gelu"
        add = None if add is None else add.contiguous()
        group = linear.group_size(weight)
        fused = x.numel() <= _FEW_ROWS * weight.inputs if weight.scale is None else group & (group - 1) == 0
        if fused:
            return linear.fused_linear(x.contiguous(), weight, norm, gelu, add)
        y = self.product(x if norm is None else self.norm(x, norm), weight)
        return linear.finish_(y.contiguous(), gelu, add)

    @_or_reference
    def self_attention(self, qkv: Tensor, cache: Tensor, starts: Tensor, origins: Tensor | None) -> Tensor:
        origins = None if origins is None else origins.contiguous()
        return attention.self_attention(qkv.contiguous(), cache, starts.contiguous(), origins)

    @_or_reference
    def cross_attention(
        self, q: Tensor, cache: Tensor, heads: int, positions: int, active: Tensor, merged: MergedKeys | None = None
    ) -> Tensor:
        return attention.cross_attention(q.contiguous(), cache.contiguous(), active.contiguous(), merged)
