"""All that crosses a cut, as one flat tensor.

torch's schedules want the same shapes for every microbatch, and a gradient shaped like its activation. A carrier is as
long as the largest microbatch needs. In fp8 its four-byte elements hold codes, forward and backward: they are only
ever copied, never added to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.comm import fp8


@dataclass(frozen=True)
class Cargo:
    """The shapes of one microbatch's tensors, in a carrier of `length`."""

    shapes: Sequence[torch.Size]
    length: int
    lossy: bool

    def write(self, tensors: Sequence[Tensor | None], kind: torch.dtype, device: torch.device) -> Tensor:
        """A carrier with `tensors`, and zeros for None."""
        carrier = torch.zeros(self.length, device=device)
        for part, tensor in zip(self._parts(carrier), tensors, strict=True):
            if tensor is not None:
                part.copy_(fp8.encode(tensor.flatten(), kind).view(torch.float32) if self.lossy else tensor.flatten())
        return carrier

    def read(self, carrier: Tensor, kind: torch.dtype) -> list[Tensor]:
        """Copies of the tensors in `carrier`."""
        return [
            (fp8.decode(part.view(torch.uint8), kind, shape.numel()) if self.lossy else part).view(shape).clone()
            for part, shape in zip(self._parts(carrier), self.shapes, strict=True)
        ]

    def _parts(self, carrier: Tensor) -> Sequence[Tensor]:
        lengths = part_lengths(self.shapes, self.lossy)
        return carrier[: sum(lengths)].split(lengths)


def part_lengths(shapes: Sequence[torch.Size], lossy: bool) -> list[int]:
    """The elements of a carrier that each tensor takes."""
    return [fp8.encoded_bytes(shape.numel()) // 4 if lossy else shape.numel() for shape in shapes]


class Pack(torch.autograd.Function):
    """`(cargo, anchor, *tensors)` to a carrier. It depends on `anchor`, so even a frozen stage has a backward pass."""

    @staticmethod
    def forward(ctx: Any, cargo: Cargo, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.cargo = cargo
        return cargo.write(tensors, fp8.FORWARD, anchor.device)

    @staticmethod
    def backward(ctx: Any, carrier: Tensor) -> tuple[Tensor | None, ...]:
        return None, carrier.new_zeros(()), *ctx.cargo.read(carrier, fp8.BACKWARD)


class Unpack(torch.autograd.Function):
    """`(cargo, carrier, trained)` to a zero anchor and the tensors. Only those marked `trained` ask for a gradient."""

    @staticmethod
    def forward(ctx: Any, cargo: Cargo, carrier: Tensor, trained: Sequence[bool]) -> tuple[Tensor, ...]:
        ctx.cargo, ctx.device = cargo, carrier.device
        ctx.set_materialize_grads(False)
        tensors = cargo.read(carrier, fp8.FORWARD)
        ctx.mark_non_differentiable(*(tensor for tensor, wanted in zip(tensors, trained, strict=True) if not wanted))
        return carrier.new_zeros(()), *tensors

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, ctx.cargo.write(gradients, fp8.BACKWARD, ctx.device), None
