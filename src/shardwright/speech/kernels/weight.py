"""One layer's weight, in floating point or packed as int8 or group-wise int4."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.errors import ModelError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_ELEMENTS_AT_ONCE = 1 << 19  # Bounds the temporaries of quantising, and keeps them in the processor's cache.


@dataclass(frozen=True)
class Weight:
    """A matrix `[outputs, inputs]`, or a norm's gain, with its bias.

    | Kind | `data` | `scale` | `zero` | Value |
    | --- | --- | --- | --- | --- |
    | float | `[out, in]` | None | None | `data` |
    | int8 | int8 `[out, in]`, -127 to 127 | fp32 `[out]` | None | `data * scale` |
    | int4 | uint8 `[out, in / 2]` | fp32 `[out, groups]` | uint8 `[out, groups]` | `(nibble - zero) * scale` |

    In int4, byte `i` holds input `2i` in its low half and input `2i + 1` in its high half.
    """

    data: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    zero: Tensor | None = None

    @property
    def outputs(self) -> int:
        """The number of rows."""
        return self.data.shape[0]

    @property
    def inputs(self) -> int:
        """The number of columns, unpacked."""
        return self.data.shape[1] * (1 if self.zero is None else 2)

    def tensors(self) -> dict[str, Tensor]:
        """The fields that are set."""
        fields = {"data": self.data, "bias": self.bias, "scale": self.scale, "zero": self.zero}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Weight:
        """This weight with `change` applied to each of its tensors."""
        return Weight(**{name: change(tensor) for name, tensor in self.tensors().items()})

    def to(self, dtype: torch.dtype, bias_dtype: torch.dtype | None = None) -> Weight:
        """This weight with its bias, and its data unless that is packed, in other types."""
        data = self.data.to(dtype) if self.scale is None else self.data
        return Weight(data, None if self.bias is None else self.bias.to(bias_dtype or dtype), self.scale, self.zero)

    def rows(self, index: slice | Tensor) -> Weight:
        """Some of the outputs, still packed."""
        return self.map(lambda tensor: tensor[index])

    def nibbles(self) -> Tensor:
        """int4's levels, 0 to 15, as uint8 `[out, in]`."""
        return torch.stack([self.data & 15, self.data >> 4], -1).flatten(1)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The values as a floating-point matrix."""
        if self.scale is None:
            return self.data.to(dtype)
        if self.zero is None:
            return (self.data * self.scale[:, None]).to(dtype)
        nibbles = self.nibbles().reshape(*self.scale.shape, -1)
        return ((nibbles.float() - self.zero[..., None]) * self.scale[..., None]).flatten(1).to(dtype)


def checked_weight(tensor: Tensor, name: str, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A saved tensor, if it has its config's `size` but for dimensions of 1, and can be run in `dtype`."""
    if not tensor.is_floating_point() or [n for n in tensor.shape if n != 1] != [n for n in size if n != 1]:
        raise ModelError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but its config asks for floating point {list(size)}."
        )
    if not all(bound.to(dtype).isfinite() for bound in tensor.aminmax()):
        label = next(label for label, each in DTYPES.items() if each == dtype)
        raise ModelError(f"{name} holds values that are not finite in {label}.")
    return tensor.view(size)


def quantize_int8(matrix: Tensor, change: Callable[[Tensor], Tensor] = lambda rows: rows) -> Weight:
    """Round a finite matrix to int8 with one scale a row, after any `change` to its rows. A constant row is exact."""

    def convert(rows: Tensor) -> tuple[Tensor, ...]:
        rows = change(rows)
        low = rows.amin(1)
        high = rows.amax(1)
        largest = torch.maximum(-low, high)
        scale = _nonzero(torch.where(low == high, largest, largest / 127))
        return (rows / scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale

    data, scale = _in_blocks(matrix, convert)
    return Weight(data, scale=scale)


def quantize_int4(matrix: Tensor, group_size: int) -> Weight:
    """Round a finite matrix to int4 with a scale and a zero point for each group. A constant group is exact."""

    def convert(rows: Tensor) -> tuple[Tensor, ...]:
        groups = rows.unflatten(1, (-1, group_size))
        least = groups.amin(2, keepdim=True)
        most = groups.amax(2, keepdim=True)
        low = least.clamp(max=0)
        high = most.clamp(min=0)
        scale = _nonzero(torch.where(least == most, high - low, high / 15 - low / 15))
        zero = (-low / scale).round_().clamp_(0, 15)
        nibbles = (groups / scale).round_().add_(zero).clamp_(0, 15).to(torch.uint8).flatten(1)
        return pack_nibbles(nibbles), scale[..., 0], zero[..., 0].to(torch.uint8)

    data, scale, zero = _in_blocks(matrix, convert)
    return Weight(data, scale=scale, zero=zero)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Undo `Weight.nibbles`."""
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous()


def _nonzero(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 1.0, scale)


def _in_blocks(matrix: Tensor, convert: Callable[[Tensor], tuple[Tensor, ...]]) -> list[Tensor]:
    blocks = [convert(rows.float()) for rows in matrix.split(max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1))]
    return [torch.cat(field) for field in zip(*blocks, strict=True)]
