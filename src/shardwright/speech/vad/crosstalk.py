"""Muting a voice on the channels that it only leaks into, as when two microphones share a room."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FRAME = 256
_BINS = slice(6, 128)  # From 190 Hz to 4 kHz.
_AROUND = 25  # The frames on either side of one that decide it: 0.4 s.
_LAGS = (-1, 0, 1, 2, 4, 6, 8, 10, 12, 14, 16, 18)  # In frames. A telephone's echo may come 0.3 s late.
_CONTEXT = (_AROUND + max(_LAGS) + 2) * _FRAME
_QUIETER = 10 ** (-6 / 10)
_ALIKE = 0.6


def without_crosstalk(blocks: Generator[np.ndarray, None, None]) -> Generator[np.ndarray, None, None]:
    """The `[channels, samples]` of `blocks`, silent wherever a channel is only a fainter copy of the others.

    The loudest channel is never muted, so no voice is lost. Nor is one that speaks beside a louder, however softly.
    """
    held = None
    given = 0  # Of the samples that are held, those that have been yielded.
    with contextlib.closing(blocks):
        for block in blocks:
            held = block if held is None else np.concatenate([held, block], axis=1)
            ready = (held.shape[1] - _CONTEXT) // _FRAME * _FRAME
            if ready >= given + 4 * _CONTEXT:
                yield _muted(held)[:, given:ready]
                held = held[:, ready - _CONTEXT :]
                given = _CONTEXT
    if held is not None:
        yield _muted(held)[:, given:]


def _muted(samples: np.ndarray) -> np.ndarray:
    if len(samples) == 1:
        return samples
    length = samples.shape[1]
    padded = np.pad(samples, ((0, 0), (_FRAME // 2, -length % _FRAME + _FRAME // 2)))
    frames = sliding_window_view(padded, 2 * _FRAME, axis=1)[:, ::_FRAME]
    spectra = np.abs(np.fft.rfft(frames * np.hanning(2 * _FRAME).astype(np.float32))[..., _BINS])
    total = spectra.sum(0)
    loudest = _nearby(np.square(spectra).sum(2).T).max(1)
    gains = np.stack([~_is_leak(own, total - own, loudest) for own in spectra]).astype(np.float32)
    if gains.all():
        return samples
    centres = (np.arange(gains.shape[1]) + 0.5) * _FRAME
    return samples * np.stack([np.interp(np.arange(length), centres, each) for each in gains]).astype(np.float32)


def _is_leak(own: np.ndarray, others: np.ndarray, loudest: np.ndarray) -> np.ndarray:
    """For each frame, whether a channel is quieter than the `loudest`, and its spectrum moves as the others' does."""
    quieter = _nearby(np.square(own).sum(1)) < _QUIETER * loudest
    if not quieter.any():
        return quieter
    mean = _nearby(own)
    spread = (_nearby(np.square(own)) - np.square(mean)).sum(1)
    alike = np.zeros(len(own), bool)
    for lag in _LAGS:
        source = np.roll(others, lag, axis=0)
        source_mean = _nearby(source)
        together = _nearby(np.einsum("ij,ij->i", own, source)) - np.einsum("ij,ij->i", mean, source_mean)
        source_spread = _nearby(np.square(source).sum(1)) - np.square(source_mean).sum(1)
        alike |= together > _ALIKE * np.sqrt(np.maximum(spread * source_spread, 0)) + 1e-20
    return quieter & alike


def _nearby(values: np.ndarray) -> np.ndarray:
    """The mean around each frame, along the first axis."""
    sums = np.cumsum(np.insert(values, 0, 0, axis=0), axis=0, dtype=np.float64)
    frames = np.arange(len(values))
    first = np.maximum(frames - _AROUND, 0)
    last = np.minimum(frames + _AROUND + 1, len(values))
    return ((sums[last] - sums[first]).T / (last - first)).T
