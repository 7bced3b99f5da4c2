"""The table of kernels that Whisper inference runs on, with the plain PyTorch reference for each.

A backend subclasses `Kernels` and overrides what it does faster. The references have static shapes and never read a
tensor on the host, so they run on any device, under CUDA graphs and through `torch.export`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.speech.kernels.weight import Weight

NORM_EPSILON = 1e-5
FP16_LIMIT = torch.finfo(torch.float16).max - 1000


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
        self, x: Tensor, weight: Any, *, norm: Weight | None = None, gelu: bool = False, add: Tensor | None = None
    ) -> Tensor:
        """`gelu(norm(x) @ weight.T + bias) + add`, each part if asked for. `add` has the result's shape."""
        y = self.product(x if norm is None else self.norm(x, norm), weight)
        if gelu:
            y = torch.ops.aten.gelu_(y)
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


def token_slots(starts: Tensor, count: int, slots: int) -> Tensor:
    """The positions `[rows, count]` of the tokens that follow `starts`."""
    return (starts[:, None] + torch.arange(count, device=starts.device)).clamp_(max=slots - 1)


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """View `[rows, n, parts * width]` as `[rows, parts, heads, n, head_width]`."""
    return x.unflatten(2, (parts, heads, -1)).permute(0, 2, 3, 1, 4)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape `[rows, heads, n, head_width]` to `[rows, n, width]`."""
    return x.transpose(1, 2).flatten(2)
