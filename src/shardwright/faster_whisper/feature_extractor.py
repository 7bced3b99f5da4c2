"""Whisper's log-mel features, as faster-whisper gives them."""

from __future__ import annotations

import numpy as np
import torch

from shardwright.errors import OptionError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.whisper.model.features import FFT, HOP, log_mel


class FeatureExtractor:
    """The sizes of a model's input. Calling it gives the features of a whole waveform."""

    def __init__(
        self,
        feature_size: int = 80,
        sampling_rate: int = SAMPLE_RATE,
        hop_length: int = HOP,
        chunk_length: int = 30,
        n_fft: int = FFT,
    ) -> None:
        if (sampling_rate, hop_length, n_fft) != (SAMPLE_RATE, HOP, FFT):
            raise OptionError(f"Whisper's features have sampling_rate={SAMPLE_RATE}, hop_length={HOP} and n_fft={FFT}.")
        self._mel_bins = feature_size
        self.sampling_rate = sampling_rate
        self.hop_length = hop_length
        self.chunk_length = chunk_length
        self.n_fft = n_fft
        self.n_samples = chunk_length * sampling_rate
        self.nb_max_frames = self.n_samples // hop_length
        self.time_per_frame = hop_length / sampling_rate

    def __call__(self, waveform: np.ndarray, padding: int = HOP, chunk_length: int | None = None) -> np.ndarray:
        """The features `[feature_size, frames]`. `chunk_length` does not change them."""
        frames = (len(waveform) + padding) // HOP
        samples = torch.tensor(waveform, dtype=torch.float32)
        return log_mel(samples, self._mel_bins, frames + 1)[:, :frames].numpy()
