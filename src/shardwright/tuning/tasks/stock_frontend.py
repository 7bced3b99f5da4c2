"""A row's sound as the inputs of a recogniser other than Whisper: those that the engine would give it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.conformer.features import SETTINGS, GraniteFeatures
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.recognizer.protocol import Utterance
from shardwright.speech.stock.loading import Kind, load_processor
from shardwright.speech.stock.network import StockNetwork
from shardwright.speech.stock.requests import Requests
from shardwright.store.model_folder import PROCESSOR_FILES, read_json
from shardwright.tuning.tasks.frontend import Frontend, blank_out
from shardwright.tuning.tasks.task import SampleSeed

Inputs = dict[str, Tensor]

_SHORTEST = SAMPLE_RATE // 4  # The engine pads a shorter sound too, as strided convolutions leave no frame of it.


class _Processor(NamedTuple):
    """What turns a sound and its language into a batch of one row, and the value that pads its features."""

    run: Callable[[np.ndarray, str | None], Any]
    padding: float = 0.0
    needs_language: bool = False


@dataclass(frozen=True)
class StockFrontend(Frontend):
    """Turns rows into the inputs of the model `name`."""

    name: str
    kind: Kind

    @property
    def window(self) -> float:
        return StockNetwork.window_seconds

    @property
    def padding(self) -> float:
        return self._processor.padding

    @property
    def needs_language(self) -> bool:
        return self._processor.needs_language

    @property
    def _processor(self) -> _Processor:
        return _open(self.folder, self.name, self.kind)

    def length(self, samples: int) -> int:
        """The length of the input that so many `samples` become."""
        inputs = self.inputs(np.zeros(samples, np.float32), None)
        masks = [tensor for name, tensor in inputs.items() if name.endswith("mask")]
        return int(masks[0].sum()) if masks else len(inputs["input_values"])

    def inputs(
        self, samples: np.ndarray, language: str | None, seed: SampleSeed | None = None, speed: float = 1.0
    ) -> Inputs:
        """The model's arguments for one sound. A `seed` augments them."""
        samples = self.augmented(samples, seed, speed)
        made = self._processor.run(np.pad(samples, (0, max(_SHORTEST - len(samples), 0))), language)
        inputs = {name: value[0] for name, value in made.items() if isinstance(value, Tensor)}
        if "input_features" in inputs:  # Only some models of waveforms were trained without a mask.
            inputs.setdefault("attention_mask", torch.ones(len(inputs["input_features"]), dtype=torch.long))
        if seed and self.masks:
            name = next(name for name, tensor in inputs.items() if tensor.is_floating_point())
            inputs[name] = inputs[name].clone()
            blank_out(inputs[name].view(1, -1) if name == "input_values" else inputs[name].T, seed)
        return inputs


@functools.lru_cache(4)  # A job is pickled for its ranks, and a processor's parts need not allow that.
def _open(folder: Path, name: str, kind: Kind) -> _Processor:
    if kind != "ctc":
        processor = load_processor(folder, name, kind)
        requests = Requests(processor, types.SimpleNamespace(device="cpu", dtype=torch.float32), name)
        return _Processor(
            lambda samples, language: requests.inputs(Utterance(samples, language, TranscribeOptions())),
            processor.feature_extractor.padding_value,
            requests.needs_language,
        )
    saved = next((read_json(folder / file) for file in PROCESSOR_FILES if (folder / file).exists()), {})
    saved = saved.get("feature_extractor", saved)
    is_usual = all(saved.get(key, value) == value for key, value in SETTINGS.items())
    if saved.get("feature_extractor_type") == "GraniteSpeech5FeatureExtractor" and is_usual:  # It needs torchaudio.
        features = GraniteFeatures(saved.get("num_mel_bins", 80), torch.device("cpu"))
        return _Processor(lambda samples, _: {"input_features": features(torch.tensor(samples))[None]})
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    return _Processor(
        lambda samples, _: extractor([samples], sampling_rate=SAMPLE_RATE, return_tensors="pt"), extractor.padding_value
    )
