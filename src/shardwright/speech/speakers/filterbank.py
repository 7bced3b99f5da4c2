"""Kaldi's log-mel filterbank, which speaker embedding models take."""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from shardwright.speech.audio import SAMPLE_RATE

BINS = 80
HOP = 160
WIDTH = 400
_FFT = 512
_LOWEST_HERTZ = 20
_PRE_EMPHASIS = np.float32(0.97)


def filterbank(samples: np.ndarray) -> np.ndarray:
    """`[frames, BINS]` for at least `WIDTH` samples."""
    frames = sliding_window_view(samples, WIDTH)[::HOP]
    frames = frames - frames.mean(1, keepdims=True)
    frames = frames - _PRE_EMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    power = np.square(np.abs(np.fft.rfft(frames * _povey_window(), _FFT))).astype(np.float32)
    return np.log(np.maximum((_filters() @ power.T).T, np.finfo(np.float32).eps))


@functools.cache
def _povey_window() -> np.ndarray:
    return (np.hanning(WIDTH) ** 0.85).astype(np.float32)


@functools.cache
def _filters() -> csr_array:
    """Triangles that are even on the mel scale. A dense product would wake the threads of NumPy's BLAS."""
    mels = np.log1p(np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE) / 700)
    edges, step = np.linspace(np.log1p(_LOWEST_HERTZ / 700), mels[-1], BINS + 2, retstep=True)
    return csr_array(np.maximum(1 - np.abs(mels - edges[1:-1, None]) / step, 0).astype(np.float32))
