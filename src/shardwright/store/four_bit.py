"""Matrices in 4 bits. bitsandbytes finds the codes; this lays them out so that any block of them can be cut off.

bitsandbytes goes through a matrix row by row, and gives each block of values a scale. A *packed* matrix is a tensor of
shape `[groups, blocks, words]`, in which a group is the fewest rows that make whole blocks. A block's codes come first,
and its scale is the last word. The words are typed as fp32, since FSDP in torch 2.11 takes no integers, and since a
model may cast its activations to a weight's type. They are only ever to be copied.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.errors import ModelError, OptionError
from shardwright.store.checkpoint_format import Box

PACKED = "packed"  # In a checkpoint's manifest: the fields of each packed parameter's `Packing`.
_AT_ONCE = 2**23  # Values that are quantised at once.
_CODES_IN_A_WORD = 8


@functools.cache
def bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError as error:
        raise OptionError("Weights in 4 bits need the bitsandbytes package: pip install bitsandbytes") from error
    return bitsandbytes


class Window(NamedTuple):
    """Where a part of a matrix is among the values of the blocks that cover it.

    Attributes:
        columns: The runs to keep of each group's values. They make rows of `width`.
        rows: The runs to keep of those rows.
    """

    columns: Sequence[range]
    width: int
    rows: Sequence[range]


@dataclass(frozen=True)
class Packing:
    """How a parameter is packed.

    Attributes:
        shape: The parameter's shape. With three dimensions, it has a matrix for each expert.
        transposed: Whether it is `[in, out]`. Its transpose is packed, as in transformers.
        kind: bitsandbytes' name for the codes.
        block: The values that share a scale.
    """

    shape: tuple[int, ...]
    transposed: bool = False
    kind: str = "nf4"
    block: int = 64

    @property
    def rows(self) -> int:
        return self.shape[-1 if self.transposed else -2]

    @property
    def width(self) -> int:
        return self.shape[-2 if self.transposed else -1]

    @property
    def group(self) -> int:
        """The rows in a group."""
        return self.block // math.gcd(self.block, self.width)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        groups = -(-self.rows // self.group)
        return (*self.shape[:-2], groups, self.group * self.width // self.block, self.block // _CODES_IN_A_WORD + 1)

    def pack(self, read: Callable[[Box], Tensor], box: Box, into: Tensor) -> None:
        """Quantise a block of the packed tensor, to its place in `into`. `read` gives blocks of the parameter."""
        step = max(_AT_ONCE // (self.group * self.width), 1)
        groups = range(box.start[-3], box.start[-3] + box.size[-3])
        for expert in itertools.product(*map(range, box.size[:-3])):
            leading = tuple(start + place for start, place in zip(box.start, expert, strict=False))
            for done in range(0, len(groups), step):
                run = groups[done : done + step]
                rows = self._read_groups(read, leading, run).to(into.device)
                codes, state = bitsandbytes().functional.quantize_4bit(rows, blocksize=self.block, quant_type=self.kind)
                words = self._words(codes, state.absmax, len(run))
                into[box.local][expert][done : done + step] = words[:, box.whole[-2]]

    def _read_groups(self, read: Callable[[Box], Tensor], leading: tuple[int, ...], groups: range) -> Tensor:
        """Their rows, with zeros past the matrix's last."""
        rows = range(self.rows)[groups.start * self.group : groups.stop * self.group]
        order = -1 if self.transposed else 1
        start = (*leading, *(rows.start, 0)[::order])
        size = (*(1 for _ in leading), *(len(rows), self.width)[::order])
        values = read(Box(start, (0,) * len(start), size)).reshape(size[-2:]).float()
        missing = len(groups) * self.group - len(rows)
        return F.pad(values.T if self.transposed else values, (0, 0, 0, missing)).contiguous()

    def _words(self, codes: Tensor, scales: Tensor, groups: int) -> Tensor:
        blocks = groups * self.packed_shape[-2]
        codes = codes.flatten().view(torch.uint8)
        codes = F.pad(codes, (0, blocks * self.block // 2 - len(codes))).view(torch.float32).view(blocks, -1)
        scales = F.pad(scales.float(), (0, blocks - len(scales)))
        return torch.cat([codes, scales[:, None]], 1).unflatten(0, (groups, -1))

    def unpack(self, packed: Tensor, dtype: torch.dtype = torch.float32, window: Window | None = None) -> Tensor:
        """The parameter's values, or those in a `window` of the blocks that `packed` has."""
        if packed.dtype != torch.float32:
            raise ModelError(f"A cast to {packed.dtype} has spoilt the model's 4-bit weights. Use Options(precision=).")
        shape = torch.Size((*packed.shape[:-2], packed.shape[-2] * self.block))
        codes, state = self._codes(packed, shape, dtype)
        values = bitsandbytes().functional.dequantize_4bit(codes, state)
        window = window or Window([range(shape[-1])], self.width, [range(self.rows)])
        values = _take(values, -1, window.columns).reshape(*shape[:-2], -1, window.width)
        values = _take(values, -2, window.rows)
        return values.mT if self.transposed else values

    def _codes(self, packed: Tensor, shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Any]:
        codes = packed[..., :-1].contiguous().view(torch.uint8).view(-1, 1)
        scales = packed[..., -1].flatten().contiguous()
        count = shape.numel()
        state = bitsandbytes().functional.QuantState(
            scales[: -(-count // self.block)], shape, blocksize=self.block, quant_type=self.kind, dtype=dtype
        )
        return codes[: -(-count // 2)], state

    def from_bitsandbytes(self, weight: Any) -> Tensor:
        """A `Params4bit`, packed. It keeps its values: scales that were quantised too are only written out."""
        state = weight.quant_state
        scales = state.absmax.t().flatten()  # Inference on some CPUs leaves them as a transposed matrix.
        if state.nested:
            scales = bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
        return self._words(weight.data.as_subclass(Tensor), scales, self.packed_shape[0])

    def to_bitsandbytes(self, packed: Tensor, dtype: torch.dtype) -> Any:
        """A packed matrix as a `Params4bit`."""
        codes, state = self._codes(packed, torch.Size((self.rows, self.width)), dtype)
        state.code = bitsandbytes().functional.get_4bit_type(self.kind, device=packed.device)
        return bitsandbytes().nn.Params4bit(
            codes, False, state, self.block, compress_statistics=False, quant_type=self.kind, bnb_quantized=True
        )


def packings_in(manifest: Mapping[str, Any]) -> dict[str, Packing]:
    """How a checkpoint's parameters are packed, for those that are."""
    return {name: Packing(**each | {"shape": tuple(each["shape"])}) for name, each in manifest.get(PACKED, {}).items()}


def _take(values: Tensor, dim: int, runs: Sequence[range]) -> Tensor:
    pieces = [values.narrow(dim, run.start, run.stop - run.start) for run in runs]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
