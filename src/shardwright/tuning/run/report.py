"""What a run says of itself at its end: the summary, and the model card."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shardwright
from shardwright.common.options import flag
from shardwright.store.model_folder import CARD
from shardwright.tuning.run.figures import TITLES, shown
from shardwright.tuning.run.folder import PLOT, RunFolder, writing
from shardwright.tuning.run.held_out import History, Score
from shardwright.tuning.run.metrics_logger import Divergence
from shardwright.tuning.run.plot import save_curves
from shardwright.tuning.run.prepare import Job
from shardwright.tuning.run.recipe import DEFAULTS, Recipe
from shardwright.tuning.tasks.scores import paired_change

_DETECTION_DROP = 0.05
# Where the data lay and how the run was watched say nothing about the model.
_NOT_ON_CARD = "data eval_data model noise device workers tensorboard report_to save_every keep_checkpoints eval_every"


def stopped(folder: RunFolder, step: int, total: int, model_step: int | None) -> list[str]:
    """The summary of a run that a signal has ended."""
    where = f"and saved after step {step} of {total}" if step else "before step 1"
    whose = "an earlier one" if model_step is None else f"that of step {model_step}"
    lines = [f"The model in {folder.path} is still {whose}."] if folder.has_model() else []
    return [*lines, f"Stopped {where}. Add --resume to go on."]


@dataclass(frozen=True)
class RunSummary:
    """What a finished run came to. As text, it is the command's closing lines.

    Attributes:
        output: The folder that holds the model.
        steps: The steps that the run has taken in all.
        model_step: The step whose weights the model has. With `keep_best`, it may be an earlier one.
        before: The starting model's held-out figures, such as "loss" and "wer". Empty without `eval_data`.
        after: The saved model's held-out figures.
        metrics: The lines of metrics.jsonl.
    """

    output: Path
    steps: int
    model_step: int
    before: dict[str, float]
    after: dict[str, float]
    metrics: list[dict[str, Any]] = field(repr=False)
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Report:
    """A run that went from step `first` to `last`, of a planned `total`, and leaves the model of step `chosen`."""

    job: Job
    history: History
    lines: list[dict[str, Any]]
    first: int
    last: int
    total: int
    chosen: int

    def summary(self) -> RunSummary:
        """The run's summary."""
        before, after = (score.figures if (score := self.history.at(step)) else {} for step in (0, self.chosen))
        text = "\n".join(self._closing_lines())
        return RunSummary(self.job.settings.output, self.last, self.chosen, before, after, self.lines, text)

    def _closing_lines(self) -> list[str]:
        """The closing lines: the scores before and after, then warnings, and last what happened."""
        settings = self.job.settings
        skipped = self.job.record.skipped_rows
        if self.first == self.last:
            happened = f"The run had already ended, after step {self.last:,}: nothing more was trained."
        else:
            resumed = f" (resumed after step {self.first:,})" if self.first else ""
            rows = sum(len(data.rows) for data in self.job.training)
            steps = "1 step" if self.last == 1 else f"{self.last:,} steps"
            happened = f"Trained for {steps}{resumed} on {rows:,} {self.job.unit}."
        if skipped:
            happened += f" Bad rows skipped: {skipped:,}."
        return [*self._findings(), f"{happened} The model is in {settings.output}"]

    def _findings(self) -> Iterator[str]:
        before = next(iter(self.history.scores), None)
        after = self.history.at(self.chosen)
        if before and after:
            compared = self.history.at(self.last) if before is after else after
            assert compared is not None
            yield from self._comparison(before, compared)
        elif len(losses := [line["loss"] for line in self.lines if not line["skipped"]]) > 1:
            yield f"The training loss went from {losses[0]:.4f} to {losses[-1]:.4f}. --eval-data shows if that helped."
        if self.last < self.total:
            yield f"Ended early, at step {self.last:,} of {self.total:,}: {self.history.stale} scores did not improve."
        if self.history.bests and self.chosen:
            yield f"The best score was that of step {self.chosen:,}, and the model has that step's weights."
        elif self.history.bests:
            yield "Warning: no step scored better than the starting model, so the model has the starting weights."
        yield from (f"Warning: {warning}" for warning in self._warnings())

    def _comparison(self, before: Score, after: Score) -> Iterator[str]:
        measure = self.job.task.measure
        rows = [(f"Held out: {len(before.sizes):,} {self.job.unit}", f"Step {before.step:,}", f"Step {after.step:,}")]
        for name in [*TITLES, *(name for name in before.figures if "/" in name)]:
            if name in before.figures and name in after.figures:
                group, _, figure = name.partition("/")[2].rpartition("/")
                title = f"{TITLES[figure]}, {group}" if group else TITLES[name]
                rows.append((title, shown(name, before.figures[name]), shown(name, after.figures[name])))
        width = max(len(title) for title, *_ in rows)
        yield from (f"{title:<{width}}  {old:>10}  {new:>10}" for title, old, new in rows)
        if before is not after:
            rate = measure.title if measure.falls else "The error rate"
            yield f"{rate} changed by {paired_change(before.errors, after.errors, before.sizes)}."
        for name, old in before.figures.items():
            if name.endswith("language_accuracy") and after.figures.get(name, old) < old - _DETECTION_DROP:
                yield (
                    f"Warning: language detection fell from {old:.0%} to {after.figures[name]:.0%}"
                    + (f" for {name.split('/', 1)[1].rpartition('/')[0]}" if "/" in name else "")
                    + ". Give --language when transcribing, or train with some data in the other languages."
                )
                break

    def _warnings(self) -> Iterator[str]:
        divergence = Divergence()
        if any(map(divergence.watch, self.lines)):
            yield str(divergence.warning)
        if skipped := sum(line["skipped"] for line in self.lines):
            yield f"{skipped:,} of the steps changed nothing, as their loss or gradients were not finite."
        if self.lines and not any(line["learning_rate"] for line in self.lines):
            yield "the learning rate was 0, so the weights are the starting ones."

    def write_card(self, folder: Path) -> None:
        """Write the model card and the plot. They name no folder of this machine."""
        job = self.job
        settings = self.job.settings
        on_hub = not os.path.isabs(settings.model)
        base = settings.model if on_hub else Path(settings.model).name
        front = {"library_name": "transformers", "pipeline_tag": job.task.hub_tag}
        if on_hub:
            front["base_model"] = base
        sets = [f"Trained on: {data.name}, {len(data.rows):,} {job.unit}" for data in job.training]
        sets += [f"Held out: {data.name}, {len(data.rows):,} {job.unit}" for data in job.held_out]
        lines = [
            "---",
            *(f"{key}: {json.dumps(value)}" for key, value in front.items()),
            "---",
            "",
            "# A fine-tuned model",
            "",
            f"Tuned for {self.last:,} steps with Shardwright {shardwright.__version__}. It loads in `transformers`.",
            *_section("Model and data", [f"Starting model: {base}", *sets]),
            *_section("Results", list(self._findings())),
            f"\n![The loss and the held-out score by step]({PLOT})",
            *_section("Settings", _unusual_settings(job.recipe) or ["The defaults"]),
        ]
        with writing(folder):
            (folder / CARD).write_bytes("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
            save_curves(folder / PLOT, self.lines, job.task.measure, self.chosen)


def _section(title: str, lines: Sequence[str]) -> list[str]:
    """A section of the card. Its lines are indented, so that Markdown takes nothing in users' names for markup."""
    return ["", f"## {title}", "", *(f"    {part}" for line in lines for part in line.splitlines())]


def _unusual_settings(recipe: Recipe) -> list[str]:
    return [
        f"{flag(name)} {json.dumps(value, ensure_ascii=False)}"
        for name, value in recipe.flat().items()
        if name not in _NOT_ON_CARD.split() and value != DEFAULTS[name]
    ]
