"""What a fine-tuning run is asked to do, and the schedule that follows from it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.config import require_choice, require_count
from shardwright.errors import OptionError
from shardwright.speech.languages import language_code
from shardwright.speech.manifest_columns import Columns

_DEFAULT_EPOCHS = 3
_LONGEST_WARMUP = 500


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `shardwright finetune`, less the layout. docs/finetuning.md describes each."""

    data: Path
    model: str
    output: Path
    columns: Columns = field(default_factory=Columns)
    skip_bad_rows: bool = False
    allow_empty_text: bool = False
    language: str | None = None
    task: str = "transcribe"
    window: int | None = None

    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    warmup_steps: int | None = None
    decay: str = "linear"
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0

    freeze_encoder: bool = False
    lora: int | None = None
    spec_augment: bool = False
    dropout: float | None = None

    eval_data: Path | None = None
    eval_every: int = 500
    save_every: int = 500
    keep_checkpoints: int = 2
    resume: bool = False
    overwrite: bool = False
    tensorboard: bool = False
    workers: int = 2

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("steps", "batch_size", "lora", "window", "keep_checkpoints", "workers"), 1)
        for name, least in (counts | dict.fromkeys(("warmup_steps", "seed", "eval_every", "save_every"), 0)).items():
            if getattr(self, name) is not None:
                require_count(flag(name), getattr(self, name), least)
        for name, low, high in (
            ("epochs", 1e-6, 1e6),
            ("learning_rate", 0, 1),
            ("weight_decay", 0, 10),
            ("max_grad_norm", 0, math.inf),
            ("dropout", 0, 0.9),
            ("seed", 0, 2**32),
            ("workers", 1, 256),
        ):
            if getattr(self, name) is not None and not low <= getattr(self, name) <= high:
                raise OptionError(f"{flag(name)} must be from {low:.10g} to {high:.10g}, not {getattr(self, name)}.")
        require_choice("--decay", self.decay, ("linear", "cosine", "none"))
        require_choice("--task", self.task, ("transcribe", "translate"))
        if self.steps is not None and self.epochs is not None:
            raise OptionError("--steps and --epochs both set the length of the run. Give one.")
        if self.resume and self.overwrite:
            raise OptionError("--resume continues the run in --output, and --overwrite discards it. Give one.")
        if self.language is not None:
            object.__setattr__(self, "language", language_code(self.language))

    def total_steps(self, clips: int) -> int:
        """The length of the run. An epoch's last batch may be short, so that every clip is seen once in each."""
        return self.steps or max(round((self.epochs or _DEFAULT_EPOCHS) * math.ceil(clips / self.batch_size)), 1)

    def rate_at(self, step: int, total: int, default_peak: float) -> float:
        """The learning rate of `step`, counted from 1. Neither the first step's nor the last one's is zero."""
        peak = default_peak if self.learning_rate is None else self.learning_rate
        warmup = min(total // 10, _LONGEST_WARMUP) if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        done = (step - warmup - 1) / (total - warmup)
        return peak * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "none": 1}[self.decay]


def flag(name: str) -> str:
    """The flag for a field of `Settings`."""
    return "--" + name.replace("_", "-")
