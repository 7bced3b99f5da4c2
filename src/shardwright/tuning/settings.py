"""What a fine-tuning run is asked to do, and the schedule that follows from it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from shardwright.common.options import check_options, declared, flag, option
from shardwright.errors import OptionError
from shardwright.speech.text.languages import LANGUAGES, language_code, possible_language
from shardwright.tuning.data.columns import Columns

_DEFAULT_EPOCHS = 3
_LONGEST_WARMUP = 500
_EVAL_EVERY = 500


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A run's settings, beside its `Layout` and `Options`. Each is a flag, a key of a config file and a keyword."""

    data: Sequence[Path] = option(
        MISSING, "Data sets: each an index such as metadata.csv, Parquet, subtitles beside recordings, or texts."
    )
    model: str = option(MISSING, "A hub name, a short name such as small, or a model, adapter or checkpoint folder.")
    revision: str | None = option(None, "The branch, tag or commit of a model on the hub. Default: main.")
    output: Path = option(MISSING, "The folder for the model, its metrics and its checkpoints.")
    weights: Sequence[float] = option((), "Each DATA's share. Default: its size.", low=1e-6, high=1e6, example=(9, 1))
    skip_bad_rows: bool = option(False, "Leave out rows that cannot be used, and count them.")
    allow_empty_text: bool = option(False, "An empty transcript means no speech.")
    drop_punctuation: bool = option(False, "Remove punctuation that the model's vocabulary lacks from transcripts.")
    allow_missing_shards: bool = option(False, "Use the shards that are there, even if others are missing.")
    labels_as_written: bool = option(False, "Each label is a class, even if it looks like a score or a misspelling.")
    language: str | None = option(None, "The language of rows that have none. Default: detected.")
    borrow_language: Mapping[str, str] = option({}, "Train a language that Whisper lacks as a known one, as in ga=cy.")
    task: str = option("transcribe", "translate if the text is a translation.", choices=("transcribe", "translate"))
    timestamps: bool | None = option(None, "Train with timestamp tokens. Default: on for subtitled data.")
    window: int | None = option(None, "A classifier's longest clip, in seconds. Shorter is faster. Default: 30.", low=1)
    max_length: int | None = option(None, "For a text model, the most tokens in a row. Default: its limit.", low=1)

    audio_column: str | None = option(None, "The column of file names. Default: file_name, audio_filepath or path.")
    text_column: str | None = option(None, "The column of texts. Default: text, transcription or sentence.")
    label_column: str | None = option(None, "The column of labels, or for texts several as a,b. Default: label.")
    pair_column: str | None = option(None, "For a text model, the column of a second text, such as sentence2.")
    score_column: str | None = option(None, "For a text model, the column of numbers to predict. Default: score.")
    target_column: str | None = option(None, "For a text model, the column to write. Default: target or summary.")
    messages_column: str | None = option(None, "For a text model, the column of chats. Default: messages.")
    language_column: str | None = option(None, "The column of languages, or none. Default: language or locale.")
    ignore_column: Sequence[str] = option((), "A column that plays no role, whatever its name. Repeatable.")
    plain_text: bool = option(False, "Each line of a .txt file is a text, even if it looks like JSON or a table.")
    multi_label: bool = option(False, "A text may have several labels, divided by | or ; or commas.")

    steps: int | None = option(None, "Optimiser steps in all.", low=1)
    epochs: float | None = option(None, "Passes over the data, in place of --steps. Default: 3.", low=1e-6, high=1e6)
    batch_size: int = option(8, "Rows in a step, over all ranks.", low=1)
    pack: bool = option(False, "For a causal text model, pack a step's rows together: faster, with the same loss.")
    learning_rate: float | None = option(None, "The peak rate. Default: 1e-5 to 1e-4; 5e-4 with --lora.", high=1)
    warmup_steps: int | None = option(None, "Steps to reach the peak. Default: a tenth of the run, at most 500.")
    decay: str = option("linear", "How the rate falls after the peak.", choices=("linear", "cosine", "none"))
    optimizer: Literal["adamw", "adamw_8bit", "adafactor", "muon"] = option("adamw", "The optimiser.")
    weight_decay: float = option(0.0, "The optimiser's weight decay, which spares biases and norms.", high=10)
    max_grad_norm: float = option(1.0, "Clip gradients to this norm. 0 is off.")
    seed: int = option(0, "Seeds the order of rows, dropout, masks and new weights.", high=2**32)

    freeze_encoder: bool = option(False, "Do not train the encoder.")
    train_batch_norm: bool = option(False, "Batch norms use each batch's statistics, and not their saved ones.")
    lora: int | None = option(None, "Train only LoRA adapters, of this rank.", low=1)
    lora_alpha: float | None = option(None, "LoRA's alpha. Default: twice the rank.", low=1e-6, high=1e6)
    lora_dropout: float | None = option(None, "Dropout on the adapters' inputs. Default: 0.", high=0.9)
    lora_targets: Sequence[str] = option(
        (), "The linear layers to adapt. Default: all in attention and MLPs.", example=("q_proj", "v_proj")
    )
    spec_augment: bool = option(False, "Mask random bands and spans of the features.")
    augment: Sequence[str] = option(
        (), "Any of speed,noise,telephone; or none.", choices=("speed", "noise", "telephone")
    )
    noise: Path | None = option(None, "A folder of recordings without speech, for --augment noise.")
    dropout: float | None = option(None, "Dropout in each layer. Default: the model's.", high=0.9)

    eval_data: Sequence[Path] = option((), "Held-out data to score while training. Repeatable.")
    allow_eval_overlap: bool = option(False, "Score held-out rows even if they are trained on too.")
    eval_every: int | None = option(None, "Steps between scores. 0: first and last only. Default: 500 or fewer.")
    keep_best: bool = option(False, "Save the model with the best held-out score, and not the last one.")
    early_stopping: int = option(0, "End the run after this many scores in a row that are no better. 0 is never.")
    save_every: int = option(500, "Steps between checkpoints. 0: only if stopped.")
    keep_checkpoints: int = option(2, "The newest checkpoints to keep.", low=1)
    save_dtype: Literal["fp32", "bf16", "fp16"] | None = option(None, "The saved model's type. Default: as it came.")
    resume: bool = option(False, "Continue the run in --output, if any, with its own settings unless told others.")
    same_data: bool = option(False, "With --resume: the data is the run's own, which an earlier release misread.")
    overwrite: bool = option(False, "Discard the run in --output.")
    report_to: Sequence[Literal["tensorboard", "wandb", "mlflow"]] = option(
        (), "Also send the metrics to any of tensorboard,wandb,mlflow; or none."
    )
    tensorboard: bool = option(False, "Add tensorboard to --report-to.")
    workers: int = option(2, "Threads on each rank that load rows.", low=1, high=256)
    device: str | None = option(None, "cpu, cuda, or cuda:N for the GPUs from N on. Default: the GPUs if any.")
    processes: int | None = option(None, "Use this many processes, and choose the fastest layout that fits.", low=1)
    memory: str | None = option(None, "With --processes: each one's memory, such as 80GB. Default: the device's.")

    def __post_init__(self) -> None:
        check_options(self, spell=flag)
        self._check_pairs()
        self._settle_languages()

    @property
    def columns(self) -> Columns:
        """The columns that the settings name."""
        return Columns.from_flags(vars(self))

    @property
    def trackers(self) -> list[str]:
        """The services that get the run's metrics."""
        return sorted({*self.report_to, "tensorboard"} if self.tensorboard else set(self.report_to))

    def refuse(self, names: str, reason: str) -> None:
        """Raise `OptionError` if one of the settings in `names`, which spaces divide, is in use."""
        for name in names.split():
            value = getattr(self, name)
            if value and value != declared(Settings)[name].default:
                shown = f"--task {value}" if name == "task" else flag(name)
                raise OptionError(f"{shown} {reason}")

    def _check_pairs(self) -> None:
        if self.weights and len(self.weights) != len(self.data):
            raise OptionError(
                f"--weights has {len(self.weights)} numbers for {len(self.data)} data sets. Give one each."
            )
        if "noise" in self.augment and self.noise is None:
            raise OptionError("--augment noise needs --noise, a folder of recordings without speech.")
        if not self.eval_data:
            self.refuse("keep_best early_stopping", "goes by the score on held-out data. Add --eval-data.")
        if self.early_stopping and self.eval_every == 0:
            raise OptionError("--early-stopping needs scores along the way, and --eval-every is 0.")
        if self.steps is not None and self.epochs is not None:
            raise OptionError("--steps and --epochs both set the length of the run. Give one.")
        if self.resume and self.overwrite:
            raise OptionError("--resume continues the run in --output, and --overwrite discards it. Give one.")

    def _settle_languages(self) -> None:
        if not isinstance(self.borrow_language, Mapping) or not all(self.borrow_language.values()):
            raise OptionError(f"--borrow-language takes pairs such as {{'ga': 'cy'}}, not {self.borrow_language!r}.")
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
        """Return the length of the run, in steps."""
        return self.steps or max(round((self.epochs or _DEFAULT_EPOCHS) * steps_per_epoch), 1)

    def steps_between_scores(self, total: int) -> int:
        """Return the steps between scores, or 0 for only the first and last. Choosing the best model needs several."""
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
