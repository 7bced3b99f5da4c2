"""A library is held against the reference before it is used. Not every compiler's build of it has been tested."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.kernels.native.library import Unavailable, library_path
from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.reference import REACH_MULTIPLE, Kernels
from shardwright.speech.kernels.weight import Weight, quantize_int4, quantize_int8

# Relative errors of a row. Rounding stays well under them, and a wrong lane or tile is well over them.
_EXACT = 1e-4
_ROUNDED = 0.05
_WIDTH = 64
_ROWS = 19  # More than a tile, and no multiple of one.

_Case = tuple[str, float, Callable[[Kernels], Tensor]]


def checked_kernels(dtype: torch.dtype, int8_attention: bool = False) -> NativeKernels:
    """The best native kernels that run here, if they compute what the reference does."""
    path = library_path()
    if wrong := _wrong_kernel(path):
        raise Unavailable(f"the {wrong} of {path} differs from the reference")
    return NativeKernels(dtype, path, int8_attention)


@functools.cache
def _wrong_kernel(path: Path) -> str | None:
    backends = [
        (NativeKernels(torch.float32, path), _EXACT),
        (NativeKernels(torch.bfloat16, path), _ROUNDED),
        (NativeKernels(torch.float32, path, int8_attention=True), _ROUNDED),
    ]
    with torch.device("cpu"), torch.inference_mode(), torch.autocast("cpu", enabled=False):
        for name, least_limit, run in _cases():
            expected = run(Kernels(torch.float32))
            for kernels, limit in backends:
                errors = (run(kernels) - expected).norm(dim=-1) / expected.norm(dim=-1)
                if not errors.max() < max(limit, least_limit):
                    return name
    return None


def _cases() -> Iterator[_Case]:
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    x = random(_ROWS, _WIDTH)
    qkv = random(_ROWS, 3 * _WIDTH)
    norm = Weight(random(_WIDTH), random(_WIDTH))
    plain = Weight(random(_WIDTH + 6, _WIDTH) / 8, random(_WIDTH + 6))
    distances = Weight(random(2 * REACH_MULTIPLE, _WIDTH) / 8, random(2 * REACH_MULTIPLE))
    taps = Weight(random(9, _WIDTH), random(_WIDTH))
    packing = Packing((_ROWS - 7, 7), x.device)
    starts = torch.zeros(1, dtype=torch.int64)

    def prepared(kernels: Kernels, weight: Weight, per_token: bool = False) -> object:
        return kernels.prepare(weight.to(kernels.dtype, torch.float32), per_token)

    def linear(weight: Weight, rows: int, kernels: Kernels) -> Tensor:
        return kernels.linear(x[:rows], prepared(kernels, weight, rows == 1), norm=norm, activation="gelu")

    def self_attention(kernels: Kernels) -> Tensor:
        return kernels.self_attention(qkv[None], torch.zeros(1, 2, 1, _ROWS, _WIDTH, dtype=kernels.dtype), starts, None)

    def best_tokens(kernels: Kernels) -> Tensor:
        logits = qkv[:1]
        if not hasattr(kernels, "best_tokens"):
            return torch.stack([part.float() for part in logits.log_softmax(1).topk(2)])
        size = logits.shape[1]
        bans = torch.zeros(2 * size, dtype=torch.float32)
        untimed = (starts, starts, starts, starts.bool(), size, size, 0, 1)
        best = (logits.new_empty(1, 2), starts.new_empty(1, 2))
        kernels.best_tokens(logits, 1, 1, size, size, size, bans, 1, len(bans), *untimed, 2, *best)()
        return torch.stack([part.float() for part in best])

    for weight in (plain, quantize_int8(plain.data), quantize_int4(plain.data, 32)):
        for rows in (1, _ROWS):
            limit = _EXACT if weight is plain else _ROUNDED
            yield "linear layer", limit, functools.partial(linear, replace(weight, bias=plain.bias), rows)
    yield "norm", _EXACT, lambda k: k.norm(x, norm)
    yield "embedding", _EXACT, lambda k: k.embed(torch.arange(_ROWS)[None], starts, prepared(k, plain), x)
    yield "attention", _EXACT, lambda k: k.attention(qkv[None], 1)
    yield "causal attention", _EXACT, self_attention
    yield "choice of tokens", _EXACT, best_tokens
    yield "relative attention", _EXACT, lambda k: k.relative_attention(qkv, 1, packing, prepared(k, distances))
    yield "convolution", _EXACT, lambda k: k.gated_convolution(qkv[:, : 2 * _WIDTH], taps, packing)
    yield "subsampling", _EXACT, lambda k: k.subsample(x[:, :9, None], taps, taps)
    yield "LSTM", _EXACT, lambda k: k.lstm_cell(x, qkv[:, : _WIDTH // 4])
