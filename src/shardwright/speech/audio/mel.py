"""Mel filterbanks."""

from __future__ import annotations

import math

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE

_NYQUIST = SAMPLE_RATE / 2


def slaney_filters(mel_bins: int, fft: int) -> np.ndarray:
    """Triangles of unit area on Slaney's mel scale, as `[mel_bins, frequencies]`."""
    knee = 15.0  # The scale is linear up to 1 kHz, which is 15 mel, then logarithmic.
    per_log = 27 / math.log(6.4)
    mels = np.linspace(0, knee + per_log * math.log(_NYQUIST / 1000), mel_bins + 2)
    edges = np.where(mels < knee, mels * 1000 / knee, 1000 * np.exp((mels - knee) / per_log))[:, None]
    return _triangles(edges, fft) * 2 / (edges[2:] - edges[:-2])


def htk_filters(mel_bins: int, fft: int) -> np.ndarray:
    """Triangles of unit height on HTK's mel scale, as `[mel_bins, frequencies]`."""
    return _triangles(np.geomspace(700, 700 + _NYQUIST, mel_bins + 2)[:, None] - 700, fft)


def _triangles(edges: np.ndarray, fft: int) -> np.ndarray:
    low = edges[:-2]
    peak = edges[1:-1]
    high = edges[2:]
    hertz = np.linspace(0, _NYQUIST, fft // 2 + 1)
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
