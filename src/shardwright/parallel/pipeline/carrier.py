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

from shardwright.parallel.comm import fp8


@dataclass(frozen=True)
class P2PBuffer:
    """One microbatch's tensors, which are like `blanks`, in a carrier of `length`. Only floats are ever rounded."""

    blanks: Sequence[Tensor]
    length: int
    lossy: bool

    def write(self, tensors: Sequence[Tensor | None], kind: torch.dtype, device: torch.device) -> Tensor:
        """A carrier with `tensors`, and zeros for None."""
        carrier = torch.zeros(self.length, device=device)
        for part, blank, tensor in zip(self._parts(carrier), self.blanks, tensors, strict=True):
            if tensor is not None:
                coded = self.lossy and blank.is_floating_point()
                part.copy_(fp8.encode(tensor.flatten(), kind).view(torch.float32) if coded else tensor.flatten())
        return carrier

    def read(self, carrier: Tensor, kind: torch.dtype) -> list[Tensor]:
        """Copies of the tensors in `carrier`."""
        tensors = []
        for part, blank in zip(self._parts(carrier), self.blanks, strict=True):
            coded = self.lossy and blank.is_floating_point()
            values = fp8.decode(part.view(torch.uint8), kind, blank.numel()) if coded else part
            tensors.append(
                values.view(blank.shape).to(part.dtype if blank.is_floating_point() else blank.dtype, copy=True)
            )
        return tensors

    def _parts(self, carrier: Tensor) -> Sequence[Tensor]:
        lengths = part_lengths(self.blanks, self.lossy)
        return carrier[: sum(lengths)].split(lengths)


def part_lengths(blanks: Sequence[Tensor], lossy: bool) -> list[int]:
    """The elements of a carrier that each tensor takes."""
    return [fp8.encoded_bytes(b.numel()) // 4 if lossy and b.is_floating_point() else b.numel() for b in blanks]


class Pack(torch.autograd.Function):
    """`(buffer, anchor, *tensors)` to a carrier. It depends on `anchor`, so even a frozen stage has a backward pass."""

    @staticmethod
    def forward(ctx: Any, buffer: P2PBuffer, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.buffer = buffer
        return buffer.write(tensors, fp8.FORWARD, anchor.device)

    @staticmethod
    def backward(ctx: Any, carrier: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [each if each.is_floating_point() else None for each in ctx.buffer.read(carrier, fp8.BACKWARD)]
        return None, carrier.new_zeros(()), *gradients


class Unpack(torch.autograd.Function):
    """`(buffer, carrier, trained)` to a zero anchor and the tensors. Only those marked `trained` ask for a gradient."""

    @staticmethod
    def forward(ctx: Any, buffer: P2PBuffer, carrier: Tensor, trained: Sequence[bool]) -> tuple[Tensor, ...]:
        ctx.buffer = buffer
        ctx.device = carrier.device
        ctx.set_materialize_grads(False)
        tensors = buffer.read(carrier, fp8.FORWARD)
        ctx.mark_non_differentiable(*(tensor for tensor, wanted in zip(tensors, trained, strict=True) if not wanted))
        return carrier.new_zeros(()), *tensors

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, ctx.buffer.write(gradients, fp8.BACKWARD, ctx.device), None
