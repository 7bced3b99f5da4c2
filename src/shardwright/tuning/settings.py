"""What a fine-tuning run is asked to do, and the schedule that follows from it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.common.validation import require_choice, require_count
from shardwright.errors import OptionError
from shardwright.speech.text.languages import LANGUAGES, language_code, possible_language
from shardwright.tuning.data.columns import Columns

_DEFAULT_EPOCHS = 3
_LONGEST_WARMUP = 500
_EVAL_EVERY = 500
_AUGMENTATIONS = ("speed", "noise", "telephone")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `shardwright finetune`, less the layout. docs/finetuning.md describes each."""

    data: Sequence[Path]
    model: str
    output: Path
    columns: Columns = field(default_factory=Columns)
    weights: Sequence[float] = ()
    skip_bad_rows: bool = False
    allow_empty_text: bool = False
    language: str | None = None
    borrow_language: Mapping[str, str] = field(default_factory=dict)
    task: str = "transcribe"
    timestamps: bool | None = None
    window: int | None = None
    max_length: int | None = None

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
    augment: Sequence[str] = ()
    noise: Path | None = None
    dropout: float | None = None

    eval_data: Sequence[Path] = ()
    eval_every: int | None = None
    keep_best: bool = False
    early_stopping: int = 0
    save_every: int = 500
    keep_checkpoints: int = 2
    resume: bool = False
    overwrite: bool = False
    tensorboard: bool = False
    workers: int = 2
    device: str | None = None

    def __post_init__(self) -> None:
        for name in ("data", "eval_data"):
            paths = getattr(self, name)
            object.__setattr__(self, name, tuple(map(Path, [paths] if isinstance(paths, str | Path) else paths)))
        object.__setattr__(self, "weights", tuple(self.weights))
        object.__setattr__(self, "augment", tuple(self.augment))
        self._check_ranges()
        self._check_pairs()
        self._settle_languages()

    def _check_ranges(self) -> None:
        counts = dict.fromkeys(
            ("steps", "batch_size", "lora", "window", "max_length", "keep_checkpoints", "workers"), 1
        )
        counts |= dict.fromkeys(("warmup_steps", "seed", "eval_every", "save_every", "early_stopping"), 0)
        for name, least in counts.items():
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
        for kind in self.augment:
            require_choice("--augment", kind, _AUGMENTATIONS)
        if not all(1e-6 <= weight <= 1e6 for weight in self.weights):
            raise OptionError(f"--weights must each be from 1e-06 to 1e+06, not {list(self.weights)}.")

    def _check_pairs(self) -> None:
        if self.weights and len(self.weights) != len(self.data):
            raise OptionError(
                f"--weights has {len(self.weights)} numbers for {len(self.data)} data sets. Give one each."
            )
        if "noise" in self.augment and self.noise is None:
            raise OptionError("--augment noise needs --noise, a folder of recordings without speech.")
        for name in ("keep_best", "early_stopping"):
            if getattr(self, name) and not self.eval_data:
                raise OptionError(f"{flag(name)} goes by the score on held-out data. Add --eval-data.")
        if self.early_stopping and self.eval_every == 0:
            raise OptionError("--early-stopping needs scores along the way, and --eval-every is 0.")
        if self.steps is not None and self.epochs is not None:
            raise OptionError("--steps and --epochs both set the length of the run. Give one.")
        if self.resume and self.overwrite:
            raise OptionError("--resume continues the run in --output, and --overwrite discards it. Give one.")

    def _settle_languages(self) -> None:
        borrowed = {code.lower(): language_code(lender) for code, lender in self.borrow_language.items()}
        for code, lender in borrowed.items():
            if code in LANGUAGES:
                raise OptionError(f"--borrow-language is for a language that Whisper lacks, and it has {code!r}.")
            if not re.fullmatch("[a-z]{2,3}", code):
                raise OptionError(f"--borrow-language takes a code of two or three letters, as in ga=cy, not {code!r}.")
            if list(borrowed.values()).count(lender) > 1:
                raise OptionError(
                    f"--borrow-language gives the token of {lender!r} to two languages. Each needs its own."
                )
        object.__setattr__(self, "borrow_language", borrowed)
        if self.language is not None:
            possible_language(self.language)
            with contextlib.suppress(OptionError):  # The model may have added it.
                object.__setattr__(self, "language", language_code(self.language, borrowed))

    def total_steps(self, steps_per_epoch: int) -> int:
        """The length of the run."""
        return self.steps or max(round((self.epochs or _DEFAULT_EPOCHS) * steps_per_epoch), 1)

    def steps_between_scores(self, total: int) -> int:
        """0 is for none between the first and the last. A choice among models needs several to choose from."""
        if self.eval_every is not None:
            return self.eval_every
        return min(math.ceil(total / 10), _EVAL_EVERY) if self.keep_best or self.early_stopping else _EVAL_EVERY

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
