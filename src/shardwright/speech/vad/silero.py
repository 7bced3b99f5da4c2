"""Silero's voice activity detector (VAD), from its published weights, with all frames of a recording in one batch."""

from __future__ import annotations

import functools
import importlib.metadata

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from shardwright.speech.kernels.native.check import checked_kernels
from shardwright.speech.kernels.native.library import Unavailable
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight

CHUNK = 512
"""The samples that each probability is for: 32 ms."""

_CONTEXT = 64  # A frame also hears this many samples before it, and as many of its own, mirrored, after it.
_FFT = 256
_HOP = 128
_STRIDES = (1, 2, 2, 1)
_FRAMES_AT_ONCE = 128  # Their activations stay in the cache.


class _Network:
    """A frame's spectrum has only four columns, so each convolution over them is written out as one matrix."""

    def __init__(self) -> None:
        # The package is never imported: that would set torch to one thread.
        package = importlib.metadata.distribution("silero-vad")
        weights = load_file(str(package.locate_file("silero_vad/data/silero_vad_16k.safetensors")))
        self._window = weights["stft_conv.weight"][0, 0]  # Its rows are this times a Fourier basis.
        try:
            self._kernels: Kernels = checked_kernels(torch.float32)
        except Unavailable:
            self._kernels = Kernels(torch.float32)
        self._layers = []
        columns = (CHUNK + 2 * _CONTEXT - _FFT) // _HOP + 1
        for index, stride in enumerate(_STRIDES, 1):
            kernel = weights[f"conv{index}.weight"]
            bias = weights[f"conv{index}.bias"]
            starts = range(0, columns, stride)
            rows = [F.pad(kernel, (start, columns - 1 - start))[..., 1:-1].mT.flatten(1) for start in starts]
            self._layers.append(self._kernels.prepare(Weight(torch.cat(rows), bias.repeat(len(starts))), False))
            columns = len(starts)
        self._lstm = [weights[f"lstm_cell.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        self._head = (weights["final_conv.weight"][..., 0], weights["final_conv.bias"])

    def __call__(self, frames: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        x = torch.cat([self._embed(part) for part in frames.split(_FRAMES_AT_ONCE)])[:, None]
        state = state or (torch.zeros_like(x[:1]), torch.zeros_like(x[:1]))
        x, hidden, cell = torch.lstm(x, state, self._lstm, True, 1, 0.0, False, False, False)
        return F.linear(x[:, 0].relu(), *self._head)[:, 0].sigmoid(), (hidden, cell)

    def _embed(self, frames: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(F.pad(frames, (0, _CONTEXT), "reflect").unfold(1, _FFT, _HOP) * self._window)
        x = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).sqrt_().flatten(1)
        for layer in self._layers:
            x = self._kernels.linear(x, layer, activation="relu")
        return x


_network = functools.cache(_Network)


class Silero:
    """Follows one stream of 16 kHz samples."""

    def __init__(self) -> None:
        self._held = np.zeros(_CONTEXT, np.float32)
        self._state: tuple[Tensor, Tensor] | None = None

    @torch.inference_mode()
    def feed(self, samples: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame that `samples` complete."""
        held = np.concatenate([self._held, samples])
        count = (len(held) - _CONTEXT) // CHUNK
        self._held = held[count * CHUNK :]
        if not count:
            return np.zeros(0, np.float32)
        probabilities, self._state = _network()(torch.from_numpy(held).unfold(0, CHUNK + _CONTEXT, CHUNK), self._state)
        return probabilities.numpy()
