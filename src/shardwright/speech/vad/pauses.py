"""The pauses between words, to a hundredth of a second. The detector's own edges are too rough for word times."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.energy import FRAME
from shardwright.speech.vad.windows import Window

Pause = tuple[float, float]
"""When it starts and ends, in the recording's seconds."""

_HOP = FRAME // 2
_BANDS = [2, 16, 48, 150]  # Edges in bins of 50 Hz, for voicing, formants and hiss.
_LEAST_RISE = 6.0  # In dB. Steady noise varies by less.
_SHORTEST = 12  # Hops. The closure of a "p" or a "t" is shorter.
_CLICK = 3
_DOUBT = 5  # Hops by which a model's time is typically off.


class Loudness:
    """The level of a window in three bands."""

    def __init__(self, window: Window) -> None:
        self._window = window
        count = max(len(window.samples) // _HOP, 1)
        frames = sliding_window_view(np.pad(window.samples, (_HOP // 2, FRAME)), FRAME)[::_HOP][:count]
        spectrum = np.fft.rfft(frames * np.hanning(FRAME).astype(np.float32))[:, : _BANDS[-1]]
        self._power = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, _BANDS[:-1], axis=1)

    def pauses(self) -> list[Pause]:
        """Where every band lies in the lowest third of its range, in order.

        Where the detector heard no voice, the lower two thirds count, which takes in a breath but not a missed song.
        """
        quiet = self._quiet()
        runs: list[list[int]] = []
        for start, end in np.flatnonzero(np.diff(quiet, prepend=False, append=False)).reshape(-1, 2).tolist():
            if runs and start - runs[-1][1] <= _CLICK and max(end - start, runs[-1][1] - runs[-1][0]) >= _SHORTEST:
                runs[-1][1] = end
            else:
                runs.append([start, end])
        # A frame reaches into its neighbours, so a sound also makes the hop on either side of it loud.
        return [
            (self._seconds(max(start - 1, 0)), self._seconds(min(end + 1, len(quiet))))
            for start, end in runs
            if end - start < len(quiet) and (end - start >= _SHORTEST or start == 0 or end == len(quiet))
        ]

    def towards_dip(self, seconds: float) -> float:
        """A time where two words meet, drawn to the quieter sound near it. Words mostly meet at consonants."""
        at = (seconds * SAMPLE_RATE - self._window.start) / _HOP - 0.5
        near = np.arange(round(at) - 3 * _DOUBT, round(at) + 3 * _DOUBT + 1)
        formants = self._power[near.clip(0, len(self._power) - 1), 1]
        weights = np.exp(-0.5 * ((near - at) / _DOUBT) ** 2) / (formants + 1e-4 * formants.max() + 1e-20) ** 0.25
        return self._seconds(float(np.average(near, weights=weights)) + 0.5)

    def _quiet(self) -> np.ndarray:
        window = self._window
        levels = 10 * np.log10(self._power + 1e-20)
        high = np.quantile(levels, 0.95, axis=0)
        present = self._power.any(1)  # Digital silence says nothing of the room's noise.
        low = np.quantile(levels[present], 0.05, axis=0) if present.any() else high
        share = np.full(len(levels), 1 / 3 if window.stretches is None else 2 / 3)
        for stretch in window.stretches or ():
            share[(stretch.start - window.start) // _HOP : (stretch.end - window.start) // _HOP] = 1 / 3
        return np.all(levels <= low + np.maximum(share[:, None] * (high - low), _LEAST_RISE), axis=1)

    def _seconds(self, hops: float) -> float:
        return (self._window.start + hops * _HOP) / SAMPLE_RATE
