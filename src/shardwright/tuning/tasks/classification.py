"""Choosing each clip's label."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwright.errors import DataError, ModelError, OptionError
from shardwright.tuning.data.checks import class_of
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.frontend import AudioFrontend
from shardwright.tuning.tasks.pretrained import POSITIONS_PER_SECOND
from shardwright.tuning.tasks.scores import Figures, RowResult, label_figures
from shardwright.tuning.tasks.task import Measure, SampleSeed, Task

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.step.batches import Batch

logger = logging.getLogger(__name__)


@dataclass
class Classification(Task[Clip, tuple[Tensor, int]]):
    """The task of choosing each clip's label among `classes`."""

    model_class = "WhisperForAudioClassification"
    head = ("projector", "classifier")
    learning_rate = 1e-4
    hub_tag = "audio-classification"
    measure = Measure("accuracy", "Accuracy", "errors", "rows", falls=False)

    frontend: AudioFrontend
    classes: dict[str, int]

    def check(self, row: Clip) -> None:
        class_of(row, self.classes)

    def example(self, row: Clip, seed: SampleSeed | None) -> tuple[Tensor, int]:
        samples = self.frontend.load(row)
        return self.frontend.features(samples, seed, self.frontend.speed(samples, seed)), class_of(row, self.classes)

    def batch(self, examples: Sequence[tuple[Tensor, int]]) -> Batch:
        return {
            "input_features": self.frontend.stack([features for features, _ in examples]),
            "labels": torch.tensor([label for _, label in examples], dtype=torch.long),
        }

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Clip]) -> list[RowResult]:
        chosen = parallel(input_features=batch["input_features"]).logits.argmax(-1).cpu()
        return [{"errors": int(wrong), "rows": 1} for wrong in chosen != batch["labels"]]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return label_figures(results)

    def describe(self, folder: Path, trained: bool) -> None:
        self.frontend.save_processor(folder)


def classification(clips: Sequence[Clip], frontend: AudioFrontend, settings: Settings) -> Classification:
    """The task for the labels of `clips`. It gives the model's config those labels, and its window."""
    _check_settings(settings)
    config = frontend.config
    name_classes(config, {clip.label for clip in clips if clip.label}, Classification.model_class, settings)
    if settings.window is not None:
        if settings.window > frontend.window:
            raise OptionError(f"--window can be at most the model's {frontend.window:g} s, not {settings.window}.")
        config.max_source_positions = settings.window * POSITIONS_PER_SECOND
    return Classification(frontend, config.label2id)


def name_classes(
    config: PreTrainedConfig, labels: set[str], model_class: str, settings: Settings, least: int = 2
) -> None:
    """Give `config` the labels to choose among, at `least` so many. A classifier that knows them all keeps its own."""
    known = [str(config.id2label[number]) for number in sorted(config.id2label)]
    has_head = model_class in (config.architectures or ())
    in_order = sorted(labels, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    names = known if has_head and labels <= set(known) else in_order
    data = ", ".join(map(str, settings.data))
    if len(names) < least:
        advice = "To train on transcripts, name their column with --text-column."
        advice = advice if config.model_type == "whisper" else "To leave the column out, give --ignore-column."
        raise DataError(f"A classifier needs two labels or more, and {data} has {len(names)}. {advice}")
    if has_head and len(names) != len(known):
        raise ModelError(
            f"{settings.model} is a classifier of {len(known)} labels, and {data} has {len(names)}, "
            "some of them new. Give --model the model that it was trained from."
        )
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}


def _check_settings(settings: Settings) -> None:
    reason = "is for transcripts, and the data has a label column. Name a --text-column to use."
    settings.refuse("task timestamps borrow_language", reason)
    if settings.lora and settings.freeze_encoder:
        raise OptionError("--lora adapts a classifier's encoder, and --freeze-encoder leaves it as it is. Give one.")
    if settings.language:
        logger.warning("--language has no effect: the data has a label column, so this trains a classifier.")
