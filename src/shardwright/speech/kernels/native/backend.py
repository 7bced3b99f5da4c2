"""The kernel table, filled by the C++ library."""

from __future__ import annotations

import array
import enum
import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from shardwright.speech.kernels.native.library import load, torchs_threads
from shardwright.speech.kernels.native.memory import Arena, Pool, allocate
from shardwright.speech.kernels.native.panels import KINDS, ROTATED_RUN, Panels, pack, rotate, unpack
from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.reference import REACH_MULTIPLE, Activation, Kernels, MergedKeys
from shardwright.speech.kernels.weight import Weight, quantize_int8

_WORDS_PER_CALL = 24
_Operation = enum.IntEnum(
    "_Operation",
    "LINEAR SUM_WEIGHTS NORM EMBED PACK_HEADS ATTEND SELF_ATTEND BEST_TOKENS "
    "RELATIVE_ATTEND GATED_CONVOLVE SUBSAMPLE LSTM_CELL",
    start=0,
)
_ACTIVATIONS = {None: 0, "gelu": 1, "silu": 2, "relu": 3}


class _Tape:
    """Kernel calls as `kernels.cpp` reads them, and the tensors whose addresses they hold."""

    def __init__(self) -> None:
        self.words = array.array("q")
        self.tensors: list[Tensor] = []

    def add(self, *arguments: Tensor | int | None) -> None:
        words = [0] * _WORDS_PER_CALL
        for index, argument in enumerate(arguments):
            if isinstance(argument, int):
                words[index] = argument
            elif argument is not None:
                words[index] = argument.data_ptr()
                self.tensors.append(argument)
        self.words.fromlist(words)


class NativeKernels(Kernels):
    """The C++ backend. It passes fp32 between kernels, and multiplies in fp32, bf16 or int8.

    For int8, each row of activations is quantised on its own.

    Args:
        dtype: fp32 or bf16.
        path: The library's file.
        int8_attention: Hold the encoder's keys and values, and the cross cache, in int8 instead of `dtype`.
    """

    tiled = True
    reads_unfilled_slots = False

    def __init__(self, dtype: torch.dtype, path: Path, int8_attention: bool = False) -> None:
        super().__init__(dtype)
        self.activations = torch.float32
        self.path = path
        self._library = load(path)
        self._kind = KINDS[dtype]
        self._packed_kind = KINDS[torch.int8 if int8_attention else dtype]
        self._arena = Arena()
        self._pool = Pool()
        self._recording = threading.local()

    def prepare(self, weight: Weight, per_token: bool) -> Panels:
        # A step waits for memory, so its activations can have twice the bits at little cost.
        panels = pack(weight, self._library.panel_width(), terms=2 if per_token else 1, arena=self._arena)
        if panels.sums is not None:
            self._call(_Operation.SUM_WEIGHTS, *panels.arguments)
        return panels

    def quantize(self, weight: Weight, per_token: bool, device: torch.device) -> Panels:
        if per_token or weight.inputs % ROTATED_RUN:
            return super().quantize(weight, per_token, device)
        packed = replace(quantize_int8(weight.data, rotate), bias=weight.bias)
        return replace(self.prepare(packed, per_token), rotated=True)

    def restore(self, prepared: Panels) -> Weight:
        return unpack(prepared, self._library.panel_width())

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `function` calls, which must be all that it does, and replay them without Python."""
        tape = _Tape()
        self._recording.tape = tape
        try:
            result = function()
        finally:
            self._recording.tape = None

        def replay() -> Tensor:
            self._run(tape)
            return result

        return replay

    def norm(self, x: Tensor, norm: Weight) -> Tensor:
        out = self._pool.empty(x.shape)
        width = x.shape[-1]
        self._call(_Operation.NORM, x.contiguous(), x.numel() // width, width, norm.data, norm.bias, out)
        return out

    def linear(
        self,
        x: Tensor,
        weight: Panels,
        *,
        norm: Weight | None = None,
        activation: Activation = None,
        add: Tensor | None = None,
    ) -> Tensor:
        assert x.dtype == torch.float32
        assert x.shape[-1] == weight.inputs
        rows = _rows(x)
        out = self._pool.empty((*x.shape[:-1], weight.outputs))
        gain, bias = (None, None) if norm is None else (norm.data, norm.bias)
        add = None if add is None else add.contiguous()
        fused = (gain, bias, _ACTIVATIONS[activation], add)
        self._call(_Operation.LINEAR, *weight.arguments, rows, rows.shape[0], rows.stride(0), *fused, out)
        return out

    def embed(self, tokens: Tensor, starts: Tensor, table: Panels, positions: Tensor) -> Tensor:
        out = self._pool.empty((*tokens.shape, table.inputs))
        tokens = tokens.contiguous()
        self._call(_Operation.EMBED, *table.arguments, tokens, starts, *tokens.shape, positions, len(positions), out)
        return out

    def attention(
        self, qkv: Tensor, heads: int, queries_at_once: int | None = None, key_bias: Tensor | None = None
    ) -> Tensor:
        windows, positions = qkv.shape[:2]
        width = qkv.shape[2] // 3
        words = self._library.head_words(self._packed_kind, positions, width // heads)
        cache = self._pool.empty((windows, heads, words), torch.int32)
        self.fill_cross_cache(qkv[..., width:], cache, heads)
        return self._attend(qkv[..., :width], cache, positions, None, None, key_bias, 0)

    def self_attention(self, qkv: Tensor, cache: Tensor, starts: Tensor, origins: Tensor | None) -> Tensor:
        rows, count, _ = qkv.shape
        _, _, heads, slots, width = cache.shape
        out = self._pool.empty((rows, count, heads * width))
        sizes = (rows, count, heads, width, slots)
        qkv = qkv.contiguous()
        self._call(_Operation.SELF_ATTEND, self._kind, qkv, *sizes, cache, cache.stride(0), starts, origins, out)
        return out

    def new_cross_cache(self, windows: int, heads: int, positions: int, width: int, device: torch.device) -> Tensor:
        return allocate((windows, heads, self._library.head_words(self._packed_kind, positions, width)), torch.int32)

    def fill_cross_cache(self, kv: Tensor, cache: Tensor, heads: int) -> None:
        rows = _rows(kv)
        sizes = (*kv.shape[:2], heads, kv.shape[2] // 2 // heads)
        self._call(_Operation.PACK_HEADS, self._packed_kind, rows, rows.stride(0), *sizes, cache, cache.stride(1))

    def cross_attention(
        self, q: Tensor, cache: Tensor, heads: int, positions: int, active: Tensor, merged: MergedKeys | None = None
    ) -> Tensor:
        lengths, bias = merged or (None, None)
        return self._attend(q, cache, positions, active, lengths, bias, positions)

    def relative_attention(self, qkv: Tensor, heads: int, packing: Packing, distances: Panels) -> Tensor:
        span = distances.outputs // heads
        assert span % (2 * REACH_MULTIPLE) == 0
        assert max(packing.lengths) <= span // 2
        out = self._pool.empty((len(qkv), qkv.shape[1] // 3))
        sizes = (len(packing.lengths), heads, distances.inputs)
        table = (distances.words, distances.bias, span)
        self._call(_Operation.RELATIVE_ATTEND, self._kind, qkv.contiguous(), packing.bounds, *sizes, *table, out)
        return out

    def gated_convolution(self, x: Tensor, filter: Weight, packing: Packing) -> Tensor:
        taps, channels = filter.data.shape
        out = self._pool.empty((len(x), channels))
        sizes = (packing.bounds, len(packing.lengths), channels)
        self._call(_Operation.GATED_CONVOLVE, x.contiguous(), *sizes, filter.data, filter.bias, taps, out)
        return out

    def subsample(self, x: Tensor, filter: Weight, opening: Weight | None = None) -> Tensor:
        frames, bins = x.shape[:2]
        channels = filter.data.shape[1]
        stride = 2 if opening is None else 4
        out = self._pool.empty((-(-frames // stride), -(-bins // stride), channels))
        first = (None, None) if opening is None else (opening.data, opening.bias)
        self._call(_Operation.SUBSAMPLE, x.contiguous(), frames, bins, channels, *first, filter.data, filter.bias, out)
        return out

    def lstm_cell(self, gates: Tensor, cell: Tensor) -> Tensor:
        rows, width = cell.shape
        out = self._pool.empty((rows, 2 * width))
        self._call(_Operation.LSTM_CELL, gates, cell, rows, width, cell.stride(0), out)
        return out

    def best_tokens(self, *fields: Tensor | int | None) -> Callable[[], None]:
        """A function that runs `BestTokens` with these fields each time that it is called."""
        tape = _Tape()
        tape.add(_Operation.BEST_TOKENS, *fields)
        return functools.partial(self._run, tape)

    def _attend(self, q: Tensor, cache: Tensor, positions: int, *keys: Tensor | int | None) -> Tensor:
        """`keys` are the fields of `Attend` from `active` to `bias_stride`."""
        rows = _rows(q)
        out = self._pool.empty(q.shape)
        windows, heads, words = cache.shape
        sizes = (windows, len(rows) // windows, positions, heads, q.shape[2] // heads)
        self._call(_Operation.ATTEND, self._packed_kind, rows, rows.stride(0), *sizes, cache, words, *keys, out)
        return out

    def _call(self, *arguments: Tensor | int | None) -> None:
        recording = getattr(self._recording, "tape", None)
        tape = recording or _Tape()
        tape.add(*arguments)
        if recording is None:
            self._run(tape)

    def _run(self, tape: _Tape) -> None:
        address, length = tape.words.buffer_info()
        self._library.run_tape(address, length // _WORDS_PER_CALL, torch.get_num_threads(), torchs_threads())


def _rows(x: Tensor) -> Tensor:
    """`x` as a matrix whose rows are contiguous, though they may overlap or lie apart."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
