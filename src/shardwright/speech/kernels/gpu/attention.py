"""The decoder's attention: over the filled slots of its own cache, and over a cross cache that beams share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.speech.kernels.reference import MergedKeys

_KEYS = 64
_QUERIES = 16  # The fewest rows that a tensor-core product takes.
_BUSY_PROGRAMS = 256  # About two for each multiprocessor of a large GPU.


@triton.jit(do_not_specialize=["count"])
def _self_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    origins: tl.tensor,
    out: tl.tensor,
    count: int,
    cache_stride: int,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """One query of one head. New keys are read from `qkv`, so no program waits for what another one stores."""
    row = (tl.program_id(0) // count).to(tl.int64)
    token = tl.program_id(0) % count
    head = tl.program_id(1)
    d = tl.arange(0, BLOCK_D)
    real = d < WIDTH
    model = HEADS * WIDTH
    values = HEADS * SLOTS * WIDTH
    start = tl.minimum(tl.load(starts + row), SLOTS - 1).to(tl.int32)
    new = qkv + row * count * 3 * model + head * WIDTH
    held = cache + head * SLOTS * WIDTH
    ours = new + token * 3 * model + d
    own_slot = held + row * cache_stride + (start + token) * WIDTH + d
    q = tl.load(ours, real, 0.0).to(tl.float32) * WIDTH**-0.5
    tl.store(own_slot, tl.load(ours + model, real), real & (start + token < SLOTS))
    tl.store(own_slot + values, tl.load(ours + 2 * model, real), real & (start + token < SLOTS))

    peak = -float("inf")
    total = 0.0
    sums = tl.zeros((BLOCK_D,), tl.float32)
    for first in range(0, start + token + 1, BLOCK_S):
        slot = first + tl.arange(0, BLOCK_S)
        seen = slot <= start + token
        old = slot < start
        source = row + tl.zeros_like(slot) if origins is None else tl.load(origins + row * SLOTS + slot, old, 0)
        past = held + (source * cache_stride + slot * WIDTH)[:, None] + d[None, :]
        fresh = new + ((slot - start) * 3 * model)[:, None] + d[None, :]
        in_past = old[:, None] & real[None, :]
        in_fresh = (seen & (slot >= start))[:, None] & real[None, :]
        k = tl.load(past, in_past, 0.0).to(tl.float32) + tl.load(fresh + model, in_fresh, 0.0).to(tl.float32)
        v = tl.load(past + values, in_past, 0.0).to(tl.float32) + tl.load(fresh + 2 * model, in_fresh, 0.0).to(
            tl.float32
        )
        scores = tl.where(seen, tl.sum(k * q[None, :], 1), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores))
        weights = tl.exp(scores - higher)
        fade = tl.exp(peak - higher)
        peak = higher
        total = total * fade + tl.sum(weights)
        sums = sums * fade + tl.sum(weights[:, None] * v, 0)
    tl.store(out + (row * count + token) * model + head * WIDTH + d, (sums / total).to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["queries"])
def _cross_attention_kernel(
    q: tl.tensor,
    cache: tl.tensor,
    active: tl.tensor,
    lengths: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    queries: int,
    HEADS: tl.constexpr,
    POSITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """All beams of one window and head, over one span of positions. `levels` gets the span's log-sum-exp."""
    window = (tl.program_id(0) // HEADS).to(tl.int64)
    head = tl.program_id(0) % HEADS
    part = tl.program_id(2)
    query = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    d = tl.arange(0, BLOCK_D)[None, :]
    vector = (window * queries + query) * HEADS + head
    asked = (query < queries)[:, None] & (d < WIDTH)
    asking = tl.load(q + vector[:, None] * WIDTH + d, asked, 0.0)
    keys = cache + (window * 2 * HEADS + head) * POSITIONS * WIDTH
    length = POSITIONS if lengths is None else tl.load(lengths + window).to(tl.int32)
    wanted = (tl.load(active + window) != 0) & (part * SPAN < length)
    end = tl.where(wanted, tl.minimum((part + 1) * SPAN, length), 0)

    peak = tl.full((BLOCK_Q,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    sums = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for first in range(part * SPAN, end, BLOCK_S):
        position = first + tl.arange(0, BLOCK_S)
        at = keys + position[:, None] * WIDTH + d
        inside = (position < end)[:, None] & (d < WIDTH)
        scores = tl.dot(asking, tl.trans(tl.load(at, inside, 0.0)), input_precision="ieee") * WIDTH**-0.5
        if bias is not None:
            scores += tl.load(bias + window * POSITIONS + position, position < end, 0.0)[None, :]
        scores = tl.where((position < end)[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        v = tl.load(at + HEADS * POSITIONS * WIDTH, inside, 0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        peak = higher
        total = total * fade + tl.sum(weights, 1)
    total = tl.where(wanted, total, 1.0)
    vector = vector * tl.num_programs(2) + part
    tl.store(out + vector[:, None] * WIDTH + d, (sums / total[:, None]).to(out.dtype.element_ty), asked)
    if levels is not None:
        tl.store(levels + vector, tl.where(wanted, peak + tl.log(total), -1e30), query < queries)


@triton.jit
def _merge_kernel(
    parts: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, BLOCK_P)
    d = tl.arange(0, BLOCK_D)
    level = tl.load(levels + vector * PARTS + part, part < PARTS, -float("inf"))
    weights = tl.exp(level - tl.max(level))
    inside = (part < PARTS)[:, None] & (d < WIDTH)[None, :]
    means = tl.load(parts + (vector * PARTS + part)[:, None] * WIDTH + d[None, :], inside, 0.0)
    merged = tl.sum(weights[:, None] * means, 0) / tl.sum(weights)
    tl.store(out + vector * WIDTH + d, merged.to(out.dtype.element_ty), d < WIDTH)


def _padded(width: int) -> int:
    return max(triton.next_power_of_2(width), 16)


def self_attention(qkv: Tensor, cache: Tensor, starts: Tensor, origins: Tensor | None) -> Tensor:
    """`Kernels.self_attention`, for tensors that are contiguous but for the cache's first dimension."""
    rows, count, _ = qkv.shape
    _, _, heads, slots, width = cache.shape
    out = qkv.new_empty(rows, count, heads * width)
    _self_attention_kernel[(rows * count, heads)](
        qkv, cache, starts, origins, out, count, cache.stride(0), heads, slots, width, _padded(width), _KEYS
    )
    return out


def cross_attention(q: Tensor, cache: Tensor, active: Tensor, merged: MergedKeys | None = None) -> Tensor:
    """`Kernels.cross_attention`, for contiguous tensors. A small batch is split by position, to fill the GPU."""
    windows, _, heads, positions, width = cache.shape
    out = torch.empty_like(q)
    vectors = q.numel() // width
    queries = vectors // (windows * heads)
    grid = (windows * heads, triton.cdiv(queries, _QUERIES))
    span = _KEYS * triton.cdiv(positions, _KEYS * triton.cdiv(_BUSY_PROGRAMS, grid[0] * grid[1]))
    count = triton.cdiv(positions, span)
    parts = out
    levels = None
    if count > 1:
        parts, levels = (q.new_empty(vectors, count, size, dtype=torch.float32) for size in (width, 1))
    tensors = (q, cache, active, *(merged or (None, None)), parts, levels)
    _cross_attention_kernel[(*grid, count)](
        *tensors, queries, heads, positions, width, span, _QUERIES, _padded(width), _KEYS
    )
    if count > 1:
        _merge_kernel[(vectors,)](parts, levels, out, count, width, triton.next_power_of_2(count), _padded(width))
    return out
