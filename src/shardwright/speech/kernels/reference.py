"""The table of kernels that speech models run on, with the plain PyTorch reference for each.

A backend subclasses `Kernels` and overrides what it does faster. The references have static shapes and never read a
tensor on the host, so they run on any device, under CUDA graphs and through `torch.export`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.weight import Weight, quantize_int8

NORM_EPSILON = 1e-5
FP16_LIMIT = torch.finfo(torch.float16).max - 1000
REACH_MULTIPLE = 32  # So that each head's distances fill whole panels.

Activation = Literal["gelu", "silu", "relu"] | None
_ACTIVATIONS = {"gelu": torch.ops.aten.gelu_, "silu": torch.ops.aten.silu_, "relu": torch.ops.aten.relu_}


class MergedKeys(NamedTuple):
    """Describes cross caches that are filled to different lengths, and whose keys may each stand for several.

    Attributes:
        lengths: int64 `[windows]`.
        bias: fp32 `[windows, positions]`, added to the scores. It is -inf past a window's length.
    """

    lengths: Tensor
    bias: Tensor


class Kernels:
    """The reference backend.

    Attributes:
        dtype: The type of the products and of the caches.
        activations: The type of the tensors that pass between kernels.
        tiled: The backend works in small tiles, so slicing its attention or its head would save no memory.
        reads_unfilled_slots: `self_attention` masks the cache's empty slots rather than skip them.
    """

    tiled = False
    reads_unfilled_slots = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.activations = dtype

    def prepare(self, weight: Weight, per_token: bool) -> Any:
        """Turn a matrix into the form that `linear` and `embed` take. `per_token`: it meets few rows at a time."""
        return weight

    def quantize(self, weight: Weight, per_token: bool, device: torch.device) -> Any:
        """A floating-point matrix in int8, prepared for `linear` alone. A backend may round it in its own way."""
        packed = replace(quantize_int8(weight.data), bias=weight.bias).to(self.dtype, self.activations)
        return self.prepare(packed.map(lambda tensor: tensor.to(device)), per_token)

    def restore(self, prepared: Any) -> Weight:
        """Undo `prepare`."""
        return prepared

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A faster way to call, again and again, a `function` whose inputs stay at the same addresses.

        The result of one call may be overwritten by the next.
        """
        return function

    def norm(self, x: Tensor, norm: Weight) -> Tensor:
        """LayerNorm over the last dimension."""
        return F.layer_norm(x, x.shape[-1:], norm.data, norm.bias, NORM_EPSILON)

    def linear(
        self,
        x: Tensor,
        weight: Any,
        *,
        norm: Weight | None = None,
        activation: Activation = None,
        add: Tensor | None = None,
    ) -> Tensor:
        """`activation(norm(x) @ weight.T + bias) + add`, each part if asked for. `add` has the result's shape."""
        y = self.product(x if norm is None else self.norm(x, norm), weight)
        if activation:
            y = _ACTIVATIONS[activation](y)
        if add is not None:
            y = y.add_(add)
            if y.dtype == torch.float16:  # Whisper's residual stream overflows fp16.
                y = y.clamp_(-FP16_LIMIT, FP16_LIMIT)
        return y

    def product(self, x: Tensor, weight: Any) -> Tensor:
        """`x @ weight.T + bias`: the part of `linear` that a backend without fusion overrides."""
        return F.linear(x, weight.dense(x.dtype), weight.bias)

    def embed(self, tokens: Tensor, starts: Tensor, table: Any, positions: Tensor) -> Tensor:
        """The rows of `table` for `tokens [rows, n]`, plus those of `positions` from `starts [rows]` on."""
        words = self.restore(table).rows(tokens.flatten()).dense(self.activations).unflatten(0, tokens.shape)
        return words + positions[token_slots(starts, tokens.shape[1], len(positions))]

    def attention(
        self, qkv: Tensor, heads: int, queries_at_once: int | None = None, key_bias: Tensor | None = None
    ) -> Tensor:
        """Self-attention: `[windows, n, 3 * width]` to `[windows, n, width]`. fp32 `key_bias [n]` adds to scores."""
        q, k, v = split_heads(qkv, 3, heads).unbind(1)
        bias = None if key_bias is None else key_bias.to(q.dtype)[None]
        parts = [F.scaled_dot_product_attention(part, k, v, bias) for part in q.split(queries_at_once or q.shape[2], 2)]
        return merge_heads(parts[0] if len(parts) == 1 else torch.cat(parts, 2))

    def self_attention(self, qkv: Tensor, cache: Tensor, starts: Tensor, origins: Tensor | None) -> Tensor:
        """Store the new keys and values from slot `starts [rows]` on, then attend causally.

        Args:
            qkv: `[rows, n, 3 * width]`.
            cache: `[rows, 2, heads, slots, head_width]`, finite. Its first dimension may be strided.
            starts: int64. Slots past the end are clamped to the last.
            origins: int64 `[windows, beams, slots]`: the cache row, of the same window, that holds each slot of each
                row's history. Beams are reordered by changing this, never the cache. None: every row holds its own.
        """
        _, _, heads, slots, _ = cache.shape
        packed = split_heads(qkv, 3, heads)
        at = token_slots(starts, qkv.shape[1], slots)
        new = packed[:, 1:]
        cache.scatter_(3, at[:, None, None, :, None].expand_as(new), new)
        visible = torch.arange(slots, device=qkv.device) <= at[:, None, :, None]
        if origins is None:
            return merge_heads(F.scaled_dot_product_attention(packed[:, 0], cache[:, 0], cache[:, 1], visible))
        # A window's beams all attend to all its rows, and each is shown its own history alone. So nothing is gathered.
        beams = origins.shape[-2]
        holds = (origins % beams).view(-1, 1, 1, slots) == torch.arange(beams, device=qkv.device)[:, None]
        visible = (holds & visible.transpose(1, 2)).view(-1, 1, beams * qkv.shape[1], beams * slots)
        q, k, v = (x.unflatten(0, (-1, beams)).transpose(1, 2).flatten(2, 3) for x in (packed[:, 0], *cache.unbind(1)))
        return merge_heads(F.scaled_dot_product_attention(q, k, v, visible)).reshape(*qkv.shape[:2], -1)

    def new_self_cache(self, size: tuple[int, ...], device: torch.device) -> Tensor:
        """A cache `[layers, windows, beams, 2, heads, slots, head_width]`, laid out as suits this backend."""
        if not self.reads_unfilled_slots:
            return torch.empty(size, dtype=self.dtype, device=device)
        order = (0, 3, 4, 1, 2, 5, 6)  # A head's beams are neighbours, and so are one run of keys.
        return torch.zeros([size[dim] for dim in order], dtype=self.dtype, device=device).permute(order)

    def new_cross_cache(self, windows: int, heads: int, positions: int, width: int, device: torch.device) -> Tensor:
        """One layer's cross cache, for heads of `width`. Only its first dimension, windows, is fixed."""
        return torch.zeros(windows, 2, heads, positions, width, dtype=self.dtype, device=device)

    def fill_cross_cache(self, kv: Tensor, cache: Tensor, heads: int) -> None:
        """Store `kv [windows, n, 2 * width]`, where `n` is at most the cache's positions."""
        unused = cache.shape[3] - kv.shape[1]
        cache.copy_(split_heads(F.pad(kv, (0, 0, 0, unused)) if unused else kv, 2, heads))

    def cross_attention(
        self, q: Tensor, cache: Tensor, heads: int, positions: int, active: Tensor, merged: MergedKeys | None = None
    ) -> Tensor:
        """Attend from `q [windows * beams, n, width]` to each window's cache, which its beams share.

        A backend may skip the windows where `active [windows]` is false, and give their rows any finite value.
        """
        queries = split_heads(q.reshape(len(cache), -1, q.shape[-1]), 1, heads)[:, 0]
        bias = None if merged is None else merged.bias.to(q.dtype)[:, None, None]
        return merge_heads(F.scaled_dot_product_attention(queries, cache[:, 0], cache[:, 1], bias)).reshape(q.shape)

    def relative_attention(self, qkv: Tensor, heads: int, packing: Packing, distances: Any) -> Tensor:
        """Self-attention within each sequence, from `[rows, 3 * width]` to `[rows, width]`.

        `distances` is a prepared floating-point matrix `[heads * 2 * reach, head_width]` with a bias. A query's product
        with its head's row `reach + key - query` is added to its product with the key. The reach is a multiple of
        `REACH_MULTIPLE`, and no sequence is longer.
        """
        q, k, v = split_heads(packing.pad(qkv), 3, heads).unbind(1)
        count = q.shape[2]
        reach = distances.outputs // heads // 2
        used = slice(reach - count, reach + count)
        scaled = q.shape[-1] ** -0.5
        offsets = distances.bias.view(heads, 1, -1)[..., used] * scaled
        products = (q * scaled) @ distances.data.unflatten(0, (heads, -1))[:, used].mT + offsets
        shifted = products.flatten(2)[..., count:].unflatten(2, (count, -1))[..., :count]
        bias = shifted.masked_fill(~packing.filled[:, None, None], -torch.inf)
        return packing.unpad(merge_heads(F.scaled_dot_product_attention(q, k, v, bias)))

    def gated_convolution(self, x: Tensor, filter: Weight, packing: Packing) -> Tensor:
        """A GLU, a depthwise convolution along each sequence, and SiLU. `filter` is `[odd taps, channels]`."""
        taps, channels = filter.data.shape
        gated = packing.pad(F.glu(x)).mT
        y = F.conv1d(gated, filter.data.T[:, None], filter.bias, padding=taps // 2, groups=channels)
        return F.silu(packing.unpad(y.mT))

    def subsample(self, x: Tensor, filter: Weight, opening: Weight | None = None) -> Tensor:
        """A depthwise 3 by 3 convolution of `[frames, bins, channels]` with a stride of 2. A filter is `[9, channels]`.

        With `opening`, `x` has one channel, and first goes through such a convolution and a ReLU.
        """

        def convolve(image: Tensor, weight: Weight) -> Tensor:
            return F.conv2d(image, weight.data.T.reshape(-1, 1, 3, 3), weight.bias, 2, 1, groups=len(image))

        image = x.permute(2, 0, 1)
        if opening is not None:
            image = convolve(image, opening).relu_()
        return convolve(image, filter).permute(1, 2, 0)

    def lstm_cell(self, gates: Tensor, cell: Tensor) -> Tensor:
        """The next hidden and cell states side by side, from `gates [rows, 4 * width]` in torch's order."""
        admit, keep, candidate, show = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return torch.cat([show.sigmoid() * cell.tanh(), cell], 1)


def token_slots(starts: Tensor, count: int, slots: int) -> Tensor:
    """The positions `[rows, count]` of the tokens that follow `starts`."""
    return (starts[:, None] + torch.arange(count, device=starts.device)).clamp_(max=slots - 1)


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """View `[rows, n, parts * width]` as `[rows, parts, heads, n, head_width]`."""
    return x.unflatten(2, (parts, heads, -1)).permute(0, 2, 3, 1, 4)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape `[rows, heads, n, head_width]` to `[rows, n, width]`."""
    return x.transpose(1, 2).flatten(2)
