"""Rounding trained weights back to the half type that they came in, without rounding the training away."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

# How many of fp32's last bits each type lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_DRAWS = 1_048_573  # They are used again and again. The count is prime, so that they line up with no rows.


def round_stochastically(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round each number to one of its two neighbours in `dtype`, with chances that make the mean the number itself.

    Training often moves a weight by less than half the gap between neighbours, and the nearest is then the one that it
    started as. A number that `dtype` has stays as it is. The draws follow from `name`, so every save makes the same.
    """
    gap = 2 ** DROPPED_BITS[dtype]
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    count = min(weight.numel(), _DRAWS)
    draws = torch.randint(gap, (count,), generator=generator, dtype=torch.int32, device="cpu").to(weight.device)
    bits = weight.float().contiguous().view(-1).view(torch.int32)
    rounded = torch.empty_like(bits, dtype=dtype)
    for part, into in zip(bits.split(_DRAWS), rounded.split(_DRAWS), strict=True):
        into.copy_(((part + draws[: len(part)]) & -gap).view(torch.float32))
    return rounded.where(~weight.isnan().flatten(), torch.nan).view(weight.shape)
