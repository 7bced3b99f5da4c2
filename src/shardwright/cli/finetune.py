"""`shardwright finetune`."""

from __future__ import annotations

import datetime
import itertools
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli.data_flags import COLUMNS, DATA_HELP, JOINED, SETTINGS, quiet_transformers, row_counter
from shardwright.cli.flags import PATH, Flag, FlagGroup, Given, with_flags
from shardwright.cli.layout_flags import LAYOUT, OPTIONS
from shardwright.cli.terminal import console, emit, is_first_rank, memory_advice, progress_bar, say, show_log
from shardwright.parallel.layout import world_size

if TYPE_CHECKING:
    from shardwright.tuning.run.prepare import Job
    from shardwright.tuning.run.recipe import Recipe
    from shardwright.tuning.run.train import Outcome

_SECONDS_BETWEEN_LINES = 10
_SMOOTHING = 0.1

_COMMON = "model output steps epochs batch_size learning_rate lora language eval_data keep_best device resume overwrite"
_TRAINING = FlagGroup(
    "Training",
    *SETTINGS.values(),
    Flag("config", PATH, "A YAML file of settings, under these flags' names. Flags win over it."),
    common=[*_COMMON.split(), "config", "processes", "memory"],
)


@with_flags(training=_TRAINING, columns=COLUMNS, layout=LAYOUT, options=OPTIONS)
def finetune(
    data: Annotated[list[Path] | None, typer.Argument(help=DATA_HELP, show_default=False)] = None,
    *,
    training: Given,
    columns: Given,
    layout: Given,
    options: Given,
) -> None:
    """Fine-tune a speech model on recordings, or a text model on chats, texts, labels or targets, on any devices."""
    from shardwright.tuning.run.recipe import recipe_for

    config = training.pop("config", None)
    settings = training | columns | layout | options
    if data:
        settings["data"] = data
    for name in settings.keys() & JOINED:
        settings[name] = list(itertools.chain(*settings[name]))
    if "borrow_language" in settings:
        settings["borrow_language"] = dict(settings["borrow_language"])
    _run(recipe_for(settings, config))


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
    """Train one rank's share of the job."""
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
    """Shows a bar on a terminal. A log file, where a bar would show only at the end, gets a line now and then."""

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
