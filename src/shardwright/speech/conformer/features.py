"""The log-mel features of Parakeet and of Granite."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.audio.mel import htk_filters, slaney_filters

HOP = 160
_FFT = 512
_WINDOW = 400
_PREEMPHASIS = 0.97
_RANGE = 8.0  # In powers of ten, below a window's peak.

SETTINGS = {
    "sampling_rate": SAMPLE_RATE,
    "hop_length": HOP,
    "n_fft": _FFT,
    "win_length": _WINDOW,
    "preemphasis": _PREEMPHASIS,
    "delta_win_length": 3,
    "logmel_floor_db": _RANGE,
}
"""What these features take for granted of a saved feature extractor."""


class ParakeetFeatures:
    """Gives `[samples // HOP, mel_bins]`, with each bin standardised over the window."""

    def __init__(self, mel_bins: int, device: torch.device) -> None:
        self._window = torch.hann_window(_WINDOW, periodic=False, device=device)
        self._filters = torch.from_numpy(slaney_filters(mel_bins, _FFT).T).to(device, torch.float32)

    def __call__(self, waveform: Tensor) -> Tensor:
        emphasised = waveform - _PREEMPHASIS * F.pad(waveform[:-1], (1, 0))
        power = _power(emphasised, self._window, "constant")[: len(waveform) // HOP]
        levels = (power @ self._filters).add_(2**-24).log_()
        levels -= levels.mean(0)
        return levels.div_(levels.square().sum(0).div_(len(levels) - 1).sqrt_().add_(1e-5))


class GraniteFeatures:
    """Gives a row for each two frames: the levels of each, and their slopes."""

    def __init__(self, mel_bins: int, device: torch.device) -> None:
        self._window = torch.hann_window(_WINDOW, device=device)
        self._filters = torch.from_numpy(htk_filters(mel_bins, _FFT).T).to(device, torch.float32)

    def __call__(self, waveform: Tensor) -> Tensor:
        frames = len(waveform) // HOP
        frames += frames % 2
        padded = F.pad(waveform, (0, max((frames - 1) * HOP + 1 - len(waveform), 0)))
        levels = (_power(padded, self._window, "reflect")[:frames] @ self._filters).clamp_(min=1e-10).log10_()
        levels = levels.clamp_(min=levels.amax() - _RANGE).div_(4).add_(1)
        extended = torch.cat([levels[:1], levels, levels[-1:]])
        return torch.cat([levels, (extended[2:] - extended[:-2]) / 2], 1).view(frames // 2, -1)


def _power(waveform: Tensor, window: Tensor, padding: str) -> Tensor:
    """The power spectrum, as `[frames, frequencies]`."""
    spectrum = torch.stft(waveform, _FFT, HOP, _WINDOW, window, pad_mode=padding, return_complex=True).T
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
