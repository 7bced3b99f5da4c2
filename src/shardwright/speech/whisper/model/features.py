"""Whisper's log-mel features, on any device."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from shardwright.errors import AudioError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.audio.mel import slaney_filters

HOP = 160
SAMPLES_PER_TIMESTAMP = 2 * HOP  # They are one of the encoder's positions too.
FFT = 400
_POWER_FLOOR = 1e-10


@functools.cache
def _window_and_filters(mel_bins: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The Hann window, and the mel filters as [mel_bins, frequencies]."""
    triangles = slaney_filters(mel_bins, FFT)
    with torch.inference_mode(False):  # They are kept, and a later caller may be training.
        return torch.hann_window(FFT, device=device), torch.from_numpy(triangles).to(device, torch.float32)


def log_mel(waveforms: Tensor, mel_bins: int, frames: int = 3000) -> Tensor:
    """Features [..., mel_bins, frames] of 16 kHz `waveforms` [..., samples], padded with zeros to fill the frames.

    Raises:
        AudioError: The waveforms are longer than the frames.
    """
    *batch, samples = waveforms.shape
    if samples > frames * HOP:
        raise AudioError(
            f"{samples / SAMPLE_RATE:.2f} s of audio does not fit a window of {frames * HOP / SAMPLE_RATE:g} s."
        )
    window, filters = _window_and_filters(mel_bins, waveforms.device)
    # Frames that see only padding all have the floor's value, so they are not transformed.
    # On a GPU they are, as cuFFT would build a plan for each new length.
    heard = frames if waveforms.is_cuda else min(frames, (samples + FFT) // HOP + 1)
    flat = waveforms.reshape(math.prod(batch), samples).float()
    padded = torch.nn.functional.pad(flat, (0, heard * HOP - samples))
    spectrum = torch.stft(padded, FFT, HOP, window=window, return_complex=True)[..., :heard]
    power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
    levels = (filters @ power).clamp_(min=_POWER_FLOOR).log10_()
    levels = torch.nn.functional.pad(levels, (0, frames - heard), value=math.log10(_POWER_FLOOR))
    levels = levels.clamp_(min=levels.amax(dim=(1, 2), keepdim=True) - 8)
    return levels.add_(4).div_(4).reshape(*batch, mel_bins, frames)
