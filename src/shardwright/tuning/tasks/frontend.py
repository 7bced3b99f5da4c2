"""What the tasks on speech share: a row's sound as features, changed for training if the run asks for that."""

from __future__ import annotations

import abc
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from torch import Tensor

from shardwright.errors import AudioError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.whisper.model.features import HOP, log_mel
from shardwright.store.model_folder import read_json
from shardwright.tuning.data.augment import Augmentation
from shardwright.tuning.data.checks import load_clip
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.rows import Problem
from shardwright.tuning.tasks.pretrained import SPELLING_FILES, window_frames, window_seconds
from shardwright.tuning.tasks.task import SampleSeed

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MASKS = 2
_MASKED_BINS = 0.25
_MASKED_TIME = 0.1


@dataclass(frozen=True)
class Frontend(abc.ABC):
    """Loads rows for one model.

    Attributes:
        folder: The starting model's folder.
        masks: Whether SpecAugment blanks some bands, and some spans of the speech.
    """

    config: PreTrainedConfig
    folder: Path
    augmentation: Augmentation
    masks: bool

    @property
    @abc.abstractmethod
    def window(self) -> float:
        """The seconds that the model hears."""

    def load(self, clip: Clip) -> np.ndarray:
        """A row's samples. They were checked, but a file may change while a run lasts."""
        samples = load_clip(clip)
        if len(samples) > self.window * SAMPLE_RATE:
            cause = f"{clip.path} now lasts {len(samples) / SAMPLE_RATE:.2f} s, and the model hears {self.window:g} s."
            raise AudioError(str(Problem(clip.listed_in, clip.row, cause)))
        return samples

    def speed(self, samples: np.ndarray, seed: SampleSeed | None) -> float:
        """How many times as fast this training sample is played."""
        return self.augmentation.speed(seed, len(samples) / SAMPLE_RATE / self.window) if seed else 1.0

    def augmented(self, samples: np.ndarray, seed: SampleSeed | None, speed: float) -> np.ndarray:
        """The sound of a training sample, played at `speed`. A held-out row has no `seed`, and stays as it is."""
        if not (seed and self.augmentation.kinds):
            return samples
        return self.augmentation.apply(samples, speed, seed)[: round(self.window * SAMPLE_RATE)]


def blank_out(features: Tensor, seed: SampleSeed) -> None:
    """Apply SpecAugment to `features`, of shape [bins, frames]."""
    random = np.random.default_rng(seed)
    for dim, share in ((0, _MASKED_BINS), (1, _MASKED_TIME)) * _MASKS:
        width = int(random.integers(int(features.shape[dim] * share) + 1))
        features.narrow(dim, int(random.integers(features.shape[dim] - width + 1)), width).zero_()


class AudioFrontend(Frontend):
    """Turns rows into Whisper's input features."""

    @property
    def window(self) -> float:
        return window_seconds(self.config)

    def features(self, samples: np.ndarray, seed: SampleSeed | None = None, speed: float = 1.0) -> Tensor:
        """The log-mel features, of shape [mel_bins, frames]. A `seed` augments them."""
        samples = self.augmented(samples, seed, speed)
        features = log_mel(torch.from_numpy(samples), self.config.num_mel_bins, window_frames(self.config))
        if seed and self.masks:
            blank_out(features[:, : len(samples) // HOP], seed)
        return features

    def stack(self, features: Sequence[Tensor]) -> Tensor:
        """A batch of shape [rows, mel_bins, frames], even of no rows."""
        if not features:
            return torch.empty(0, self.config.num_mel_bins, window_frames(self.config))
        return torch.stack(list(features))

    def save_processor(self, folder: Path) -> None:
        """Write the starting model's tokenizer, and the feature extractor that training stood for."""
        for name in SPELLING_FILES:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)
        (folder / "processor_config.json").unlink(missing_ok=True)  # It would take precedence.
        own = self.folder / "preprocessor_config.json"
        stated = read_json(own) if own.exists() else {}
        seconds = round(self.window) if self.window.is_integer() else self.window
        if (stated.get("feature_size"), stated.get("chunk_length")) == (self.config.num_mel_bins, seconds):
            shutil.copyfile(own, folder / own.name)
        else:
            transformers.WhisperFeatureExtractor(self.config.num_mel_bins, chunk_length=seconds).save_pretrained(folder)
