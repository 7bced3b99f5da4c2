"""Products on float, int8 and int4 weights, with the norm before them and the activation and residual after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.speech.kernels.reference import FP16_LIMIT, NORM_EPSILON
from shardwright.speech.kernels.weight import Weight

_EPSILON = tl.constexpr(NORM_EPSILON)
_LIMIT = tl.constexpr(FP16_LIMIT)
_EPILOGUE_BLOCK = 2048


@triton.jit
def _statistics(row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's mean and the inverse of its deviation."""
    at = tl.arange(0, BLOCK)
    x = tl.load(row + at, at < WIDTH, 0.0).to(tl.float32)
    mean = tl.sum(x) / WIDTH
    centred = tl.where(at < WIDTH, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(centred * centred) / WIDTH + _EPSILON)


@triton.jit
def _normed(
    x: tl.tensor, mean: tl.tensor, inverse: tl.tensor, gain: tl.tensor, shift: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    scaled = (x.to(tl.float32) - mean) * inverse * tl.load(gain, inside, 0.0).to(tl.float32)
    return scaled + tl.load(shift, inside, 0.0).to(tl.float32)


@triton.jit
def _finish(y: tl.tensor, out: tl.tensor, add: tl.tensor, at: tl.tensor, inside: tl.tensor, GELU: tl.constexpr) -> None:
    if GELU:
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    if add is not None:
        y += tl.load(add + at, inside, 0.0).to(tl.float32)
        if out.dtype.element_ty == tl.float16:  # Not `tl.clamp`, which would hide a NaN.
            y = tl.where(y > _LIMIT, _LIMIT, tl.where(y < -_LIMIT, -_LIMIT, y))
    tl.store(out + at, y.to(out.dtype.element_ty), inside)


@triton.jit
def _norm_kernel(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    at = tl.arange(0, BLOCK)
    mean, inverse = _statistics(x + start, WIDTH, BLOCK)
    y = _normed(tl.load(x + start + at, at < WIDTH, 0.0), mean, inverse, gain + at, shift + at, at < WIDTH)
    tl.store(out + start + at, y.to(out.dtype.element_ty), at < WIDTH)


@triton.jit
def _epilogue_kernel(y: tl.tensor, add: tl.tensor, count: int, GELU: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    _finish(tl.load(y + at, at < count, 0.0).to(tl.float32), y, add, at, at < count, GELU)


@triton.jit
def _weight_tile(
    data: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] of the matrix from input `first` on, and zeros past its end. int8 is left unscaled."""
    if zero is None:
        at = first + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(data + outputs[:, None] * K + at, at < K, 0)
    else:
        at = first // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        pairs = tl.load(data + outputs[:, None] * (K // 2) + at, at < K // 2, 0)
        group = first // GROUP + tl.arange(0, BLOCK_K // GROUP)[None, :]
        where = outputs[:, None] * (K // GROUP) + group
        scales = tl.load(scale + where, group < K // GROUP, 0.0)
        zeros = tl.load(zero + where, group < K // GROUP, 0)
        levels = tl.reshape(tl.join(pairs & 15, pairs >> 4), (BLOCK_N, BLOCK_K // GROUP, GROUP)).to(tl.float32)
        tile = tl.reshape((levels - zeros.to(tl.float32)[:, :, None]) * scales[:, :, None], (BLOCK_N, BLOCK_K))
    return tile


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    WHOLE_K: tl.constexpr,
    GROUP: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.minimum(columns, N - 1)  # The surplus of the last block repeats a row and is not stored.
    lines = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    if BLOCK_M == 1:
        if gain is not None:
            mean, inverse = _statistics(x + tl.program_id(1) * K, K, WHOLE_K)
        sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        for first in tl.static_range(0, K, BLOCK_K):  # Unrolled, so that a load need not wait for the one before.
            # In the tile's own shape: a row that is spread over the threads afterwards goes through shared memory.
            at = tl.broadcast_to(first + tl.arange(0, BLOCK_K)[None, :], (BLOCK_N, BLOCK_K))
            inputs = tl.load(x + tl.program_id(1) * K + at, at < K, 0.0).to(tl.float32)
            if gain is not None:
                inputs = _normed(inputs, mean, inverse, gain + at, shift + at, at < K)
            sums += _weight_tile(data, scale, zero, outputs, first, K, GROUP, BLOCK_N, BLOCK_K).to(tl.float32) * inputs
        y = tl.sum(sums, 1)[None, :]
    else:
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            at = first + tl.arange(0, BLOCK_K)[None, :]
            inputs = tl.load(x + lines[:, None] * K + at, (lines[:, None] < rows) & (at < K), 0.0)
            tile = _weight_tile(data, scale, zero, outputs, first, K, GROUP, BLOCK_N, BLOCK_K)
            y = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), y, input_precision="ieee")
    if scale is not None and zero is None:
        y *= tl.load(scale + outputs)[None, :]
    if bias is not None:
        y += tl.load(bias + outputs).to(tl.float32)[None, :]
    _finish(y, out, add, lines[:, None] * N + columns[None, :], (lines[:, None] < rows) & (columns[None, :] < N), GELU)


def layer_norm(x: Tensor, norm: Weight) -> Tensor:
    """LayerNorm over the last dimension of a contiguous `x`."""
    out = torch.empty_like(x)
    width = x.shape[-1]
    _norm_kernel[(x.numel() // width,)](x, norm.data, norm.bias, out, width, triton.next_power_of_2(width))
    return out


def finish_(y: Tensor, gelu: bool, add: Tensor | None) -> Tensor:
    """`gelu(y) + add` in place and in one pass, for contiguous tensors of one shape."""
    if gelu or add is not None:
        _epilogue_kernel[(triton.cdiv(y.numel(), _EPILOGUE_BLOCK),)](y, add, y.numel(), gelu, _EPILOGUE_BLOCK)
    return y


def group_size(weight: Weight) -> int:
    """The inputs that share an int4 scale; 0 for other kinds."""
    return 0 if weight.zero is None else weight.inputs // weight.zero.shape[1]


def fused_linear(x: Tensor, weight: Weight, norm: Weight | None, gelu: bool, add: Tensor | None) -> Tensor:
    """`gelu(norm(x) @ weight.T + bias) + add` for contiguous tensors. A packed weight is unpacked in registers."""
    rows = x.numel() // weight.inputs
    if rows == 1:  # Bound by memory: many narrow programs, so that every multiprocessor reads.
        block = (1, 4 if weight.outputs <= 2048 else 8, 256 if weight.scale is None else 512)
    else:
        block = (16, 16, 128) if rows <= 16 else (64, 32, 128) if rows <= 256 else (128, 64, 64)
        if x.dtype == torch.float32 and block[0] > 16:  # Many GPUs give a program only 99 KB of shared memory.
            block = (64, 32, 64)
        if norm is not None:  # Inside the product, every program would compute it again for all its rows.
            x = layer_norm(x, norm)
            norm = None
    out = x.new_empty(*x.shape[:-1], weight.outputs)
    _linear_kernel[(triton.cdiv(weight.outputs, block[1]), triton.cdiv(rows, block[0]))](
        x,
        *((None, None) if norm is None else (norm.data, norm.bias)),
        weight.data,
        weight.scale,
        weight.zero,
        weight.bias,
        add,
        out,
        rows,
        N=weight.outputs,
        K=weight.inputs,
        WHOLE_K=triton.next_power_of_2(weight.inputs),
        GROUP=group_size(weight),
        GELU=gelu,
        BLOCK_M=block[0],
        BLOCK_N=block[1],
        BLOCK_K=max(block[2], group_size(weight)),
        num_stages=2 if x.dtype == torch.float32 else 3,
    )
    return out
