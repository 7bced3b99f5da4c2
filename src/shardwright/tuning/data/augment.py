"""Changes to a clip's sound that leave its words as they are."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardwright.errors import DataError
from shardwright.speech.audio import SAMPLE_RATE, audio_seconds, load_audio
from shardwright.speech.audio.suffixes import MEDIA_SUFFIXES

_CHANCE = 0.5
_SPEEDS = (0.9, 0.95, 1.05, 1.1)
_DECIBELS = (5, 20)  # How far the noise is below the clip.
_BAND = ([200, 300, 3400, 3700], [0, 1, 1, 0])  # Hertz, and the gain there.


def find_noises(folder: Path) -> list[tuple[str, float]]:
    """The recordings below `folder`, each with its length."""
    files = sorted(file for file in folder.rglob("[!.]*") if file.suffix.lower() in MEDIA_SUFFIXES)
    if not files:
        raise DataError(f"--noise takes a folder of recordings, and {folder} has none.")
    return [(os.fspath(file), audio_seconds(file)) for file in files]


@dataclass(frozen=True)
class Augmentation:
    """Each of `kinds` changes half of the clips. A `seed` decides all, and each kind has a stream of its own."""

    kinds: Sequence[str] = ()
    noises: Sequence[tuple[str, float]] = ()

    def speed(self, seed: Sequence[int], slowest: float) -> float:
        """How many times as fast to play a clip that fits its window down to the speed `slowest`."""
        random = self._stream("speed", seed)
        return float(random.choice([speed for speed in _SPEEDS if speed >= slowest])) if random else 1.0

    def apply(self, samples: np.ndarray, speed: float, seed: Sequence[int]) -> np.ndarray:
        """Play `samples` at `speed`, then perhaps add noise, and then perhaps filter them as a telephone does."""
        if speed != 1:
            samples = load_audio(samples, sample_rate=round(SAMPLE_RATE * speed))
        if random := self._stream("noise", seed):
            samples = samples + self._noise(samples, random)
        if self._stream("telephone", seed):
            size = 1 << (len(samples) + SAMPLE_RATE // 10).bit_length()  # Room for the filter's ringing.
            gains = np.interp(np.fft.rfftfreq(size, 1 / SAMPLE_RATE), *_BAND)
            samples = np.fft.irfft(np.fft.rfft(samples, size) * gains)[: len(samples)]
        return samples.astype(np.float32)

    def _stream(self, kind: str, seed: Sequence[int]) -> np.random.Generator | None:
        """The random stream of `kind` for this clip, or None if the clip is spared."""
        if kind not in self.kinds:
            return None
        random = np.random.default_rng([*seed, *kind.encode()])
        return random if random.random() < _CHANCE else None

    def _noise(self, samples: np.ndarray, random: np.random.Generator) -> np.ndarray:
        path, length = self.noises[int(random.integers(len(self.noises)))]
        seconds = len(samples) / SAMPLE_RATE
        offset = random.uniform(0, max(length - seconds - 1, 0))
        noise = np.resize(load_audio(path, offset=offset, duration=seconds, allow_damage=True), len(samples))
        gain = samples.std() / max(noise.std(), 1e-6) * 10 ** (-random.uniform(*_DECIBELS) / 20)
        return (noise - noise.mean()) * gain
