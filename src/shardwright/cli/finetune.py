"""`shardwright finetune`."""

from __future__ import annotations

import datetime
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli.data_flags import COLUMNS, DATA_HELP, MAX_LENGTH, SKIP_BAD_ROWS, quiet_transformers, row_counter
from shardwright.cli.flags import (
    COMMON,
    FILE,
    FOLDER,
    NAME,
    NUMBER,
    ON,
    SWITCH,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Given,
    Kind,
    list_of,
    or_none,
    with_flags,
)
from shardwright.cli.layout_flags import DEVICE, LAYOUT, OPTIONS
from shardwright.cli.terminal import console, emit, is_first_rank, memory_advice, progress_bar, say, show_log
from shardwright.parallel.layout import world_size
from shardwright.tuning.settings import Settings

if TYPE_CHECKING:
    from shardwright.tuning.run.prepare import Job
    from shardwright.tuning.run.recipe import Recipe
    from shardwright.tuning.run.train import Outcome

_SECONDS_BETWEEN_LINES = 10
_SMOOTHING = 0.1


def _loan(text: str) -> tuple[str, str]:
    code, lender = text.split("=")
    return code, lender


_RUN = FlagGroup(
    COMMON,
    Flag("model", TEXT, "Whisper or a text model: a hub name, a short name such as small, or a folder."),
    Flag("output", FOLDER, "The folder for the model, its metrics and its checkpoints.", required=True),
    Flag("steps", WHOLE, "Optimiser steps in all."),
    Flag("epochs", NUMBER, "Passes over the data, instead. Default: 3."),
    Flag("batch_size", WHOLE, "Rows in a step, over all ranks."),
    Flag("learning_rate", NUMBER, "The peak. Default: 1e-5 to 1e-4, by the task; 5e-4 with --lora."),
    Flag("lora", Kind("RANK", WHOLE.expected, int), "Train adapters of this rank only."),
    Flag("language", TEXT, "For rows that have none. Default: detected."),
    Flag("eval_data", FILE, "Held-out data to score while training. Repeatable.", repeatable=True),
    Flag("keep_best", SWITCH, "Leave the model with the best held-out score, not the last."),
    DEVICE,
    Flag("processes", WHOLE, "Run on so many, under the layout that fits and should be fastest."),
    Flag("memory", TEXT, "With --processes: what each has, such as 80GB. Default: that of this machine's devices."),
    Flag("resume", ON, "Continue the run in --output, if there is one, with its own settings unless told others."),
    Flag("overwrite", ON, "Discard the run in --output."),
    defaults=Settings,
)
_TRAINING = FlagGroup(
    "Training",
    Flag("warmup_steps", WHOLE, "Steps to reach the peak. Default: a tenth of the run, at most 500."),
    Flag("decay", NAME, "After the peak: linear, cosine or none."),
    Flag("weight_decay", NUMBER, "AdamW's, sparing biases and norms."),
    Flag("max_grad_norm", NUMBER, "Clip gradients to this norm. 0 is off."),
    Flag("seed", WHOLE, "For the order of clips, dropout, masks and new weights."),
    Flag("freeze_encoder", ON, "Leave the encoder as it is."),
    Flag("spec_augment", SWITCH, "Mask random bands and spans of the features."),
    Flag("augment", Kind("KINDS", "a list", or_none(list_of(str.lower), [])), "Any of speed,noise,telephone; or none."),
    Flag("noise", FOLDER, "Recordings without speech, for --augment noise."),
    Flag("weights", Kind("W,...", "numbers, such as 9,1", list_of(float)), "Each DATA's share. Default: its size."),
    Flag("timestamps", SWITCH, "Train with timestamp tokens. Default: on for subtitled data."),
    Flag(
        "borrow_language",
        Kind("NEW=KNOWN", "pairs such as ga=cy", list_of(_loan)),
        "Train a language that Whisper lacks under a known one's token, as in ga=cy.",
        repeatable=True,
    ),
    Flag("dropout", NUMBER, "Dropout in each layer. Default: the model's."),
    Flag("task", NAME, "transcribe, or translate if the text is a translation."),
    Flag(
        "window", Kind("SECONDS", WHOLE.expected, int), "A classifier's longest clip. Shorter is faster. Default: 30."
    ),
    Flag("eval_every", WHOLE, "Steps between scores. 0: first and last only. Default: 500, or less to find the best."),
    Flag("early_stopping", WHOLE, "End the run after this many scores in a row that are no better. 0 is never."),
    Flag("save_every", WHOLE, "Steps between checkpoints. 0: only if stopped."),
    Flag("keep_checkpoints", WHOLE, "The newest checkpoints to keep."),
    Flag("tensorboard", SWITCH, "Also write the metrics for TensorBoard."),
    Flag("workers", WHOLE, "Threads on each rank that load clips."),
    MAX_LENGTH,
    SKIP_BAD_ROWS,
    Flag("allow_empty_text", ON, "An empty transcript means no speech."),
    defaults=Settings,
)


@with_flags(run=_RUN, training=_TRAINING, columns=COLUMNS, layout=LAYOUT, options=OPTIONS)
def finetune(
    data: Annotated[list[Path] | None, typer.Argument(help=DATA_HELP, show_default=False)] = None,
    *,
    run: Given,
    training: Given,
    columns: Given,
    layout: Given,
    options: Given,
) -> None:
    """Fine-tune Whisper on recordings, or a text model on chats, texts, labels or targets, on any devices."""
    from shardwright.tuning.run.recipe import resolve

    told: Given = run | training | columns | ({"data": data} if data else {})
    if loans := [loan for loans in told.get("borrow_language", ()) for loan in loans]:
        told["borrow_language"] = dict(loans)
    _run(resolve(told, layout, options))


def _run(recipe: Recipe) -> None:
    from shardwright.parallel.comm.launch import launch
    from shardwright.tuning.run.prepare import prepare

    quiet_transformers()
    with progress_bar() as progress:
        job = prepare(recipe, row_counter(progress, "Checking"))
    outcome = launch(_train, (job,), world_size(job.recipe.layout))
    if outcome.signal:
        say("\n".join(outcome.summary))
        raise typer.Exit(128 + outcome.signal)
    if is_first_rank():
        emit("".join(f"{line}\n" for line in outcome.summary))


def _train(job: Job) -> Outcome:
    """What each rank runs."""
    from shardwright.tuning.run.train import train

    show_log()
    quiet_transformers()
    display = _Display(job.unit)
    try:
        with memory_advice("Add --microbatches N, --recompute 1 or --precision {half}, or more GPUs; then --resume."):
            return train(job, display.show)
    finally:
        if display.progress.live.is_started:
            display.progress.stop()


class _Display:
    """A bar on a terminal. In a log file, where a bar would show only at the end, a line now and then."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self.progress = progress_bar()
        self._task = self.progress.add_task("Training", detail="")
        self._pace = 0.0
        self._last_line = -math.inf

    def show(self, metrics: dict[str, Any], total: int) -> None:
        unit = self._unit
        step = metrics["step"]
        detail = f"loss {metrics['loss']:.4f}, {metrics[f'{unit}_per_second']:.3g} {unit}/s"
        self._pace += (metrics["seconds"] - self._pace) * (_SMOOTHING if self._pace else 1)
        if console.is_terminal:
            if not self.progress.live.is_started:
                # A resumed run did not do the earlier steps just now.
                self.progress.reset(self._task, completed=step - 1, total=total)
                self.progress.speed_estimate_period = 600
                self.progress.start()
            self.progress.update(self._task, completed=step, total=total, detail=detail)
        elif step == total or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            left = datetime.timedelta(seconds=round(self._pace * (total - step)))
            console.print(f"Step {step}/{total}: {detail}, {left} left")
