"""`shardwright finetune`."""

from __future__ import annotations

import datetime
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from shardwright.cli.data_flags import (
    Data,
    SkipBadRows,
    columns_from,
    quiet_transformers,
    row_counter,
    with_column_flags,
)
from shardwright.cli.layout_flags import with_layout_flags
from shardwright.cli.terminal import console, is_first_rank, memory_advice, progress_bar, show_log
from shardwright.config import Layout, Options, world_size
from shardwright.jobs.finetune.settings import Settings

if TYPE_CHECKING:
    from shardwright.jobs.finetune.prepare import Job
    from shardwright.jobs.finetune.train import Outcome

_SECONDS_BETWEEN_LINES = 10
_SMOOTHING = 0.1


def _switch(name: str, text: str) -> Any:
    return Option(name, help=text)


@with_layout_flags
@with_column_flags
def finetune(
    data: Data,
    *,
    model: Annotated[str, Option(help="A Whisper model: a hub name, a short name such as small, or a folder.")],
    output: Annotated[Path, Option(help="The folder for the model, its metrics and its checkpoints.")],
    steps: Annotated[int | None, Option(help="Optimiser steps in all.")] = Settings.steps,
    epochs: Annotated[float | None, Option(help="Passes over the data, instead. Default: 3.")] = Settings.epochs,
    batch_size: Annotated[int, Option(help="Clips in a step, over all ranks.")] = Settings.batch_size,
    learning_rate: Annotated[
        float | None, Option(help="The peak. Default: 1e-5; 1e-4 for a classifier; 5e-4 with --lora.")
    ] = Settings.learning_rate,
    warmup_steps: Annotated[
        int | None, Option(help="Steps to reach the peak. Default: a tenth of the run, at most 500.")
    ] = Settings.warmup_steps,
    decay: Annotated[str, Option(help="After the peak: linear, cosine or none.")] = Settings.decay,
    weight_decay: Annotated[float, Option(help="AdamW's, sparing biases and norms.")] = Settings.weight_decay,
    max_grad_norm: Annotated[float, Option(help="Clip gradients to this norm. 0 is off.")] = Settings.max_grad_norm,
    seed: Annotated[int, Option(help="For the order of clips, dropout, masks and new weights.")] = Settings.seed,
    freeze_encoder: Annotated[bool, _switch("--freeze-encoder", "Leave the encoder as it is.")] = False,
    lora: Annotated[int | None, Option(metavar="RANK", help="Train adapters of this rank only.")] = Settings.lora,
    spec_augment: Annotated[bool, _switch("--spec-augment", "Mask random bands and spans of the features.")] = False,
    dropout: Annotated[float | None, Option(help="Dropout in each layer. Default: the model's.")] = Settings.dropout,
    language: Annotated[str | None, Option(help="For rows that have none. Default: detected.")] = Settings.language,
    task: Annotated[str, Option(help="transcribe, or translate if the text is a translation.")] = Settings.task,
    window: Annotated[
        int | None, Option(metavar="SECONDS", help="A classifier's longest clip. Shorter is faster. Default: 30.")
    ] = Settings.window,
    eval_data: Annotated[Path | None, Option(help="Held-out data to score while training.")] = Settings.eval_data,
    eval_every: Annotated[int, Option(help="Steps between scores. 0: first and last only.")] = Settings.eval_every,
    save_every: Annotated[int, Option(help="Steps between checkpoints. 0: only if stopped.")] = Settings.save_every,
    keep_checkpoints: Annotated[int, Option(help="The newest checkpoints to keep.")] = Settings.keep_checkpoints,
    resume: Annotated[bool, _switch("--resume", "Continue the run in --output, if there is one.")] = False,
    overwrite: Annotated[bool, _switch("--overwrite", "Discard the run in --output.")] = False,
    tensorboard: Annotated[bool, _switch("--tensorboard", "Also write the metrics for TensorBoard.")] = False,
    workers: Annotated[int, Option(help="Threads on each rank that load clips.")] = Settings.workers,
    skip_bad_rows: SkipBadRows = False,
    allow_empty_text: Annotated[bool, _switch("--allow-empty-text", "An empty transcript means no speech.")] = False,
    column_flags: dict[str, str],
    layout: Layout,
    options: Options,
) -> None:
    """Fine-tune Whisper on transcripts, or train a classifier on labels, on any number of devices."""
    flags = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    settings = Settings(**flags, columns=columns_from(column_flags))

    from shardwright.jobs.finetune.prepare import prepare
    from shardwright.jobs.launch import launch

    quiet_transformers()
    with progress_bar() as progress:
        job = prepare(settings, layout, options, row_counter(progress, "Checking"))
    outcome = launch(_train, (job,), world_size(layout))
    if outcome.signal:
        if is_first_rank():
            console.print(f"Stopped and saved after step {outcome.step} of {outcome.total}. Add --resume to go on.")
        raise typer.Exit(128 + outcome.signal)
    if is_first_rank():
        skipped = f" Bad rows skipped: {job.record['skipped_rows']:,}." if job.record["skipped_rows"] else ""
        typer.echo(f"Trained for {outcome.step:,} steps on {len(job.clips):,} clips.{skipped} The model is in {output}")


def _train(job: Job) -> Outcome:
    """What each rank runs."""
    from shardwright.jobs.finetune.train import train

    show_log()
    quiet_transformers()
    display = _Display()
    try:
        with memory_advice("Add --microbatches N, --recompute 1 or --precision bf16, or use more GPUs; then --resume."):
            return train(job, display.show)
    finally:
        if display.progress.live.is_started:
            display.progress.stop()


class _Display:
    """A bar on a terminal. In a log file, where a bar would show only at the end, a line now and then."""

    def __init__(self) -> None:
        self.progress = progress_bar()
        self._task = self.progress.add_task("Training", detail="")
        self._pace = 0.0
        self._last_line = -math.inf

    def show(self, metrics: dict[str, Any], total: int) -> None:
        step, detail = metrics["step"], f"loss {metrics['loss']:.4f}, {metrics['clips_per_second']:.3g} clips/s"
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
