"""Weights in the layout that the C++ tiles read. `tile.h` describes it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.speech.kernels.native.memory import Arena
from shardwright.speech.kernels.weight import Weight

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2, torch.uint8: 3}
"""`Kind` in `tile.h`, by the type of a weight's data."""

ROTATED_RUN = 256


@dataclass(frozen=True)
class Panels:
    """A matrix as int32 `words [panels, words in a panel]`. The vectors are fp32, and padded to whole panels."""

    words: Tensor
    dtype: torch.dtype
    outputs: int
    inputs: int
    group_size: int
    terms: int
    scale: Tensor | None
    sums: Tensor | None
    bias: Tensor | None
    rotated: bool = False

    @functools.cached_property
    def arguments(self) -> list[Tensor | int | None]:
        """The fields of `Matrix` in `linear.h`."""
        sizes = [self.words.shape[1], self.outputs, self.inputs, self.group_size, self.terms, self.rotated]
        return [KINDS[self.dtype], self.words, *sizes, self.scale, self.sums, self.bias]


def rotate(rows: Tensor) -> Tensor:
    """The weights that give the same products with activations that `rotate` in `linear.h` has turned."""
    return (_hadamard() @ rows.unflatten(1, (-1, 16, 16))).flatten(1)


@functools.cache
def _hadamard() -> Tensor:
    return functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device="cpu")] * 4) / 16


def pack(weight: Weight, width: int, terms: int, arena: Arena) -> Panels:
    """Lay `weight` out in panels of `width` outputs. Its `sums` are left for the library to fill."""
    count = -(-weight.outputs // width)
    groups = 1 if weight.zero is None else weight.zero.shape[1]
    data = weight.data.contiguous().view(torch.uint8)
    data = (F.pad(data, (0, -data.shape[1] % 4)) if data.shape[1] % 4 else data).view(torch.int32)
    header = 0 if weight.zero is None else width + width // 4
    words = arena.empty((count, groups, header + data.shape[1] // groups * width), torch.int32)
    words[-1] = 0
    sources = [data.unflatten(1, (groups, -1)), weight.scale, weight.zero]
    whole, rest = divmod(weight.outputs, width)
    for target, source in zip(_views(words, width, weight.zero is not None), sources, strict=False):
        assert source is not None
        target[:whole] = source[: whole * width].unflatten(0, (whole, width))
        if rest:
            target[whole, :rest] = source[whole * width :]

    def padded(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else F.pad(vector.float(), (0, -weight.outputs % width))

    return Panels(
        words=words.flatten(1),
        dtype=weight.data.dtype,
        outputs=weight.outputs,
        inputs=weight.inputs,
        group_size=0 if weight.zero is None else weight.inputs // groups,
        terms=terms,
        scale=padded(weight.scale if weight.zero is None else None),
        sums=None if weight.scale is None else words.new_empty(count * width, dtype=torch.float32),
        bias=padded(weight.bias),
    )


def unpack(panels: Panels, width: int) -> Weight:
    """Undo `pack`."""
    groups = panels.inputs // panels.group_size if panels.group_size else 1
    views = _views(panels.words.unflatten(1, (groups, -1)), width, bool(panels.group_size))
    data, *rest = (view.flatten(0, 1)[: panels.outputs].contiguous() for view in views)
    data = data.flatten(1).view(panels.dtype)[:, : panels.inputs].contiguous()
    bias = None if panels.bias is None else panels.bias[: panels.outputs].clone()
    if rest:
        return Weight(data, bias, *rest)
    return Weight(data, bias, None if panels.scale is None else panels.scale[: panels.outputs].clone())


def _views(words: Tensor, width: int, int4: bool) -> list[Tensor]:
    """Views of `words [panels, groups, -1]` as `[panels, width, groups, ...]`: data, then int4's scale and zero."""
    header = width + width // 4 if int4 else 0
    views = [words[..., header:].unflatten(2, (-1, width)).permute(0, 3, 1, 2)]
    if int4:
        views += [words[..., :width].view(torch.float32).mT, words[..., width:header].view(torch.uint8).mT]
    return views
