"""The kernel table for a CPU with no compiler: the fastest of torch's own operators.

This is the one place that calls torch's private `_int_mm`, `_weight_int8pack_mm` and `_weight_int4pack_mm_for_cpu`.
They are its only products on packed weights that need no extra package.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.common.cpu import can_run
from shardwright.speech.kernels.reference import Kernels, MergedKeys, merge_heads, split_heads, token_slots
from shardwright.speech.kernels.weight import Weight, pack_nibbles

_BLOCK = 16  # torch packs int4 rows in multiples of this.


@dataclass(frozen=True)
class _Int8:
    """An int8 matrix for integer products, with the sum of each row."""

    weight: Weight
    sums: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        assert self.weight.scale is not None
        x = x.float()
        low = x.amin(1, keepdim=True).clamp_(max=0)
        high = x.amax(1, keepdim=True).clamp_(min=1e-30)
        step = high.sub_(low).div_(254)  # One level is spare, so that zero can lie on the grid.
        middle = low.div_(step).round_().add_(127)
        levels = torch.div(x, step).sub_(middle).round_().clamp_(max=127).to(torch.int8)
        sums = torch._int_mm(levels, self.weight.data.T)
        y = sums.view(torch.float32).copy_(sums).addcmul_(middle, self.sums).mul_(step)
        if self.weight.bias is None:
            return y.mul_(self.weight.scale)
        return torch.addcmul(self.weight.bias, y, self.weight.scale, out=y)


@dataclass(frozen=True)
class _Int8Weights:
    """An int8 matrix for bf16 activations, the only type for which torch's product is vectorised."""

    weight: Weight
    ones: Tensor  # The scales are applied afterwards, in fp32.

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        rounded = x.bfloat16().contiguous()
        assert weight.scale is not None
        if len(x) <= 64:
            y = torch._weight_int8pack_mm(rounded, weight.data, self.ones)
        else:
            y = F.linear(rounded.to(x.dtype), weight.data.to(x.dtype)).bfloat16()
        return y * weight.scale if weight.bias is None else torch.addcmul(weight.bias, y, weight.scale)


@dataclass(frozen=True)
class _Int4:
    """An int4 matrix in torch's layout, padded to whole blocks. `weight` has all but the data."""

    weight: Weight
    packed: Tensor
    levels: Tensor  # bf16 [groups, outputs, 2]: a value is (nibble - 8) * levels[0] + levels[1].

    @classmethod
    def of(cls, weight: Weight) -> _Int4:
        assert weight.scale is not None
        assert weight.zero is not None
        nibbles = F.pad(weight.nibbles().int(), (0, 0, 0, -weight.outputs % _BLOCK))
        packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)
        levels = torch.stack([weight.scale.T, ((8.0 - weight.zero) * weight.scale).T], 2).bfloat16()
        empty = replace(weight, data=weight.data.new_empty(weight.outputs, 0))
        return cls(empty, packed, F.pad(levels, (0, 0, 0, -weight.outputs % _BLOCK)).contiguous())

    @property
    def group_size(self) -> int:
        return 2 * self.packed.shape[1] // len(self.levels)

    def __call__(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm_for_cpu(x.bfloat16().contiguous(), self.packed, self.group_size, self.levels)
        y = y[:, : self.weight.outputs].to(x.dtype)
        return y if self.weight.bias is None else y + self.weight.bias

    def restore(self) -> Weight:
        """Read the levels back as the product with an identity matrix, since the layout differs between processors."""
        plain = torch.tensor([1.0, 8.0], dtype=torch.bfloat16).repeat(*self.levels.shape[:2], 1)
        identity = torch.eye(2 * self.packed.shape[1], dtype=torch.bfloat16)
        nibbles = torch._weight_int4pack_mm_for_cpu(identity, self.packed, self.group_size, plain).T
        return replace(self.weight, data=pack_nibbles(nibbles[: self.weight.outputs].to(torch.uint8)))


Prepared = Weight | _Int8 | _Int8Weights | _Int4


class EagerKernels(Kernels):
    """Reads only the filled cache and the unfinished windows, by a look at tensors that a GPU would wait for."""

    reads_unfilled_slots = False

    def prepare(self, weight: Weight, per_token: bool) -> Prepared:
        if weight.scale is None:
            return weight
        if weight.zero is not None:
            return _Int4.of(weight) if per_token and weight.inputs // weight.zero.shape[1] >= 32 else weight
        # Unfused, quantising the activations beats bf16 only for a large matrix that has no more inputs than outputs.
        pays = self.dtype == torch.float32 or (not per_token and weight.outputs >= weight.inputs >= 768)
        if pays and can_run("avx512_vnni"):  # Without VNNI `_int_mm` is slow.
            sums = torch._int_mm(torch.ones(1, weight.inputs, dtype=torch.int8), weight.data.T)
            return _Int8(weight, sums[0].float())
        if per_token and weight.inputs % 16 == 0:
            return _Int8Weights(weight, torch.ones(weight.outputs, dtype=torch.bfloat16))
        return weight

    def restore(self, prepared: Prepared) -> Weight:
        if isinstance(prepared, _Int4):
            return prepared.restore()
        return prepared if isinstance(prepared, Weight) else prepared.weight

    def product(self, x: Tensor, weight: Prepared) -> Tensor:
        if isinstance(weight, Weight):
            return super().product(x, weight)
        return weight(x.reshape(-1, x.shape[-1])).to(x.dtype).view(*x.shape[:-1], -1)

    def attention(
        self, qkv: Tensor, heads: int, queries_at_once: int | None = None, key_bias: Tensor | None = None
    ) -> Tensor:
        if self.dtype != torch.bfloat16:
            return super().attention(qkv, heads, queries_at_once, key_bias)
        # In bf16, two products and a softmax for each head take half the time of torch's fused attention.
        q, k, v = split_heads(qkv, 3, heads).unbind(1)
        q = q * q.shape[-1] ** -0.5
        size = min(queries_at_once or q.shape[2], q.shape[2])
        out = torch.empty(q.shape, dtype=self.dtype)
        room = q.new_empty(size, k.shape[2])
        for window in range(len(q)):
            for head in range(heads):
                for part, target in zip(q[window, head].split(size), out[window, head].split(size), strict=True):
                    scores = torch.mm(part, k[window, head].T, out=room[: len(part)])
                    if key_bias is not None:
                        scores += key_bias
                    torch.mm(torch.softmax(scores, 1, out=scores), v[window, head], out=target)
        return merge_heads(out)

    def self_attention(self, qkv: Tensor, cache: Tensor, starts: Tensor, origins: Tensor | None) -> Tensor:
        """Attend for rows of one length at a time, so that no result depends on another window's length."""
        packed = split_heads(qkv, 3, cache.shape[2])
        count = qkv.shape[1]
        slots = cache.shape[3]
        at = token_slots(starts, count, slots)
        lengths, runs = starts.unique_consecutive(return_counts=True)
        parts = []
        first = 0
        for start, run in zip(lengths.tolist(), runs.tolist(), strict=True):
            rows = slice(first, first + run)
            filled = min(start + count, slots)
            cache[rows].index_copy_(3, at[first], packed[rows, 1:])  # In bf16, `scatter_` copies the whole cache.
            if origins is None:
                seen = cache[rows, :, :, :filled]
            else:
                seen = cache[origins.view(-1, slots)[rows, :filled], :, :, torch.arange(filled)].permute(0, 2, 3, 1, 4)
            visible = None if count == 1 else torch.arange(filled) <= torch.arange(start, start + count)[:, None]
            parts.append(F.scaled_dot_product_attention(packed[rows, 0], seen[:, 0], seen[:, 1], visible))
            first += run
        return merge_heads(parts[0] if len(parts) == 1 else torch.cat(parts))

    def fill_cross_cache(self, kv: Tensor, cache: Tensor, heads: int) -> None:
        cache[..., : kv.shape[1], :] = split_heads(kv, 2, heads)

    def cross_attention(
        self, q: Tensor, cache: Tensor, heads: int, positions: int, active: Tensor, merged: MergedKeys | None = None
    ) -> Tensor:
        width = cache.shape[-1]
        queries = (q * width**-0.5).view(len(cache), -1, heads, width).transpose(1, 2)
        out = torch.zeros(len(cache), queries.shape[2], heads, width, dtype=self.dtype)
        for window, wanted in enumerate(active.tolist()):
            if wanted:
                length = positions if merged is None else int(merged.lengths[window])
                keys, values = cache[window, :, :, :length]
                scores = torch.bmm(queries[window], keys.mT)
                if merged is not None:
                    scores += merged.bias[window, :length]
                out[window] = torch.bmm(scores.softmax(2), values).transpose(0, 1)
        return out.view(q.shape)
