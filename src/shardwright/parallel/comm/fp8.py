"""Tensors as 8-bit floats for the wire. Each block of values has its own scale, so one outlier costs little.

Once scaled, a block needs far less range than these types have, and more precision. So a code holds the value's signed
square, which halves both the range and the rounding error.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

FORWARD = torch.float8_e4m3fn
BACKWARD = torch.float8_e5m2
_BLOCK = 128
_SCALE_BYTES = 4


def encoded_bytes(count: int) -> int:
    """The length of `count` values once encoded: always a multiple of four."""
    return -(-count // _BLOCK) * (_BLOCK + _SCALE_BYTES)


def encode(values: Tensor, kind: torch.dtype) -> Tensor:
    """`[..., count]` floats as `[..., encoded_bytes(count)]` bytes, which every backend can send.

    A value that is not finite makes its block so, and an overflow is still seen at the other end.
    """
    blocks = F.pad(values.float(), (0, -values.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    blocks = blocks / scales
    codes = (blocks * blocks.abs() * torch.finfo(kind).max).to(kind)
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(-2)


def decode(data: Tensor, kind: torch.dtype, count: int) -> Tensor:
    """The `[..., count]` fp32 values that `encode` was given, rounded."""
    blocks = data.unflatten(-1, (-1, _BLOCK + _SCALE_BYTES))
    scales = blocks[..., :_SCALE_BYTES].view(torch.float32)
    squares = blocks[..., _SCALE_BYTES:].view(kind).float() / torch.finfo(kind).max
    return (squares.abs().sqrt_().copysign_(squares) * scales).flatten(-2)[..., :count]
