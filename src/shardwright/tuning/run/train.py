"""The training loop, as each rank runs it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardwright.common.processes import Group, world_group
from shardwright.errors import JobError, OptionError, StorageError
from shardwright.parallel.comm.signals import HANG_UP, StopRequest, deferred_stop
from shardwright.parallel.layout import world_size
from shardwright.tuning.run import held_out, report
from shardwright.tuning.run.batches import RowOrder, StepBatch, load_ahead
from shardwright.tuning.run.figures import one_line
from shardwright.tuning.run.folder import RunFolder, writing
from shardwright.tuning.run.metrics_logger import MetricsLogger, OnStep
from shardwright.tuning.run.model import describe, load_model, require_finite, save_model
from shardwright.tuning.run.optimizers import build_optimizers
from shardwright.tuning.run.prepare import Job
from shardwright.tuning.tasks.task import RunStart

logger = logging.getLogger(__name__)

_ADAPTER_LEARNING_RATE = 5e-4
# More than fp16's loss scale needs to come down from its start.
_MOST_SKIPPED_IN_A_ROW = 25


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where a run ended, the signal that stopped it early (0 if none did), what to tell the user, and its result."""

    step: int
    total: int
    signal: int
    summary: Sequence[str]
    result: report.RunSummary | None = None


def train(job: Job, on_step: OnStep | None = None) -> Outcome:
    """Run or resume `job` to its end, or to the end of the step in which a signal comes. Collective."""
    with contextlib.ExitStack() as stack:
        run = _Run(job, stack, on_step)
        run.start()
        return run.loop(stack.enter_context(deferred_stop()))


class _Run:
    def __init__(self, job: Job, stack: contextlib.ExitStack, on_step: OnStep | None) -> None:
        settings = job.settings
        self.job = job
        self.settings = settings
        self.stack = stack
        self.folder = RunFolder(settings.output)
        self.order = RowOrder(
            [data.rows for data in job.training], settings.weights, settings.batch_size, settings.seed
        )
        self.total = settings.total_steps(self.order.steps_per_epoch)
        self.parallel = load_model(job)
        self.world = world_group() if world_size(job.recipe.layout) > 1 else Group()
        self.first_rank = self.world.rank == 0
        require_finite(self.parallel, self.world, settings.model)
        self.optimizers = build_optimizers(settings.optimizer, self.parallel, settings.weight_decay)
        self.metrics_logger = MetricsLogger(self.folder, self.total, on_step) if self.first_rank else None
        self.history = held_out.History(job.record.held_out)
        self.step = 0
        self.skipped_in_a_row = 0
        self.saved_step: int | None = None
        self.model_step: int | None = None
        self.task_state: dict[str, Any] = {}

    def start(self) -> None:
        """Take the folder, and the last good checkpoint in it if the run is resumed."""
        job = self.job
        settings = self.settings
        checkpoints = []
        if self.first_rank:
            self.stack.enter_context(self.folder.held())
            # Asked again under the lock: another run may have finished here while the rows were checked.
            if self.folder.earlier_run(settings.resume, settings.overwrite, bool(settings.lora)):
                checkpoints = self.folder.checkpoints()
        extra = self._load_newest(self.world.broadcast_object(checkpoints))
        if self.step > self.total:
            raise OptionError(f"The run is already at step {self.step}, past {self.total}. Ask for more --steps.")
        self.history = held_out.History.restored(extra.get("history"), job.record.held_out, settings.keep_best)
        # It may still refuse the rows, so the folder is not changed before.
        self.task_state = job.task.begin(RunStart(self.parallel, self.world, job.training, job.held_out, extra))
        if self.metrics_logger:
            if not checkpoints:
                self.folder.begin(job.record)
            self.model_step = self.folder.go_on(job.record).model_step
            self.folder.rewind(self.step)
            self.metrics_logger.start()
            trackers = self.metrics_logger.trackers
            trackers.ids |= extra.get("trackers", {})
            self.stack.enter_context(trackers.running(settings.trackers, job.recipe.flat(), self.step))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _load_newest(self, checkpoints: list[Path]) -> dict[str, Any]:
        decays = [group["weight_decay"] for group in self._groups()]
        for path in checkpoints:
            try:
                extra = self.parallel.load_checkpoint(path, self.optimizers)
            except StorageError as error:
                if path == checkpoints[-1]:
                    raise StorageError(f"{error} No checkpoint of this run loads; --overwrite starts again.") from None
                logger.warning("%s Trying the checkpoint before it.", error)
                continue
            for group, decay in zip(self._groups(), decays, strict=True):
                group["weight_decay"] = decay  # Loading put the checkpoint's in place of the flag's.
            self.step = extra["step"]
            self.saved_step = self.step
            logger.info("Resuming after step %d.", self.step)
            if extra["total"] != self.total:
                logger.info("The run had %d steps; its learning rate now follows %d.", extra["total"], self.total)
            return extra
        if self.settings.resume:
            logger.info("%s has no checkpoint yet: starting at step 1.", self.folder.path)
        return {}

    def loop(self, stop: StopRequest) -> Outcome:
        """Train, score and save, step after step."""
        settings = self.settings
        parallel = self.parallel
        first = self.step
        steps = ((step, self.order.rows(step)) for step in range(first + 1, self.total + 1))
        batches = load_ahead(self.job.task, steps, settings.seed, parallel.dp_rank, parallel.dp_size, settings.workers)
        self.stack.enter_context(contextlib.closing(batches))
        # The starting model's score, or one that a signal cut short.
        if (late := self._score(stop)) and first and self.metrics_logger:
            self.metrics_logger.amend(first, late)
        if settings.keep_best and self.history.keep_if_best(first):
            self._save_checkpoint()
        signal = self._agreed_signal(stop) if self._score_is_owed() else 0
        while not (signal or self._is_over()):
            started = time.perf_counter()
            batch = next(batches)
            metrics = self._train_step(batch)
            seconds = time.perf_counter() - started
            metrics |= {"seconds": seconds, f"{self.job.unit}_per_second": len(batch.all_rows) / seconds}
            if self.step == 1:
                metrics |= self._figures(0, "initial_eval")
            metrics |= self._score(stop)
            signal = self._agreed_signal(stop)
            due = settings.keep_best and (self.history.keep_if_best(self.step) or self._is_over())
            due |= bool(settings.save_every) and (self._is_over() or self.step % settings.save_every == 0)
            if self.metrics_logger:
                self.metrics_logger.add(metrics, durable=due or bool(signal), shown=signal != HANG_UP)
            self._require_progress()
            if due or signal:
                self._save_checkpoint()
        if not self._is_over():
            summary = report.stopped(self.folder, self.step, self.total, self.model_step)
            return Outcome(self.step, self.total, signal, summary)
        result = self._finish(first)
        return Outcome(self.step, self.total, 0, result.text.split("\n"), result)

    def _is_over(self) -> bool:
        stalled = 0 < self.settings.early_stopping <= self.history.stale
        return (self.step == self.total or stalled) and not self._score_is_owed()

    def _train_step(self, batch: StepBatch) -> dict[str, Any]:
        self.step += 1
        settings = self.settings
        parallel = self.parallel
        fp16 = self.job.recipe.options.precision == "fp16"
        peak = _ADAPTER_LEARNING_RATE if settings.lora else self.job.task.learning_rate
        rate = settings.rate_at(self.step, self.total, peak)
        for group in self._groups():
            group["lr"] = rate
        parallel.train()
        loss = float(parallel.forward_backward(batch.inputs))
        norm = math.nan if parallel.skipped else float(parallel.clip_grad_norm_(settings.max_grad_norm or math.inf))
        skipped = not math.isfinite(loss + norm)
        if skipped:
            level = logging.DEBUG if fp16 and math.isfinite(loss) else logging.WARNING  # The loss scale adapts.
            logger.log(level, "step %d is skipped: its loss or gradients are not finite.", self.step)
        else:
            for optimizer in self.optimizers:
                optimizer.step()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        epoch = self.step / self.order.steps_per_epoch
        metrics = {"step": self.step, "loss": loss, "grad_norm": norm, "learning_rate": rate, "epoch": epoch}
        return {**metrics, "skipped": skipped, **({"loss_scale": float(parallel.loss_scale)} if fp16 else {})}

    def _require_progress(self) -> None:
        if self.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise JobError(
                f"The loss or its gradients were not finite for {self.skipped_in_a_row} steps in a row, so those steps "
                "changed nothing. Lower --learning-rate or use --precision bf16 or fp32, and add --resume."
            )

    def _score_is_owed(self) -> bool:
        if not self.job.held_out or self.history.at(self.step):
            return False
        every = self.settings.steps_between_scores(self.total)
        return not self.history.scores or self.step == self.total or bool(every and self.step % every == 0)

    def _score(self, stop: StopRequest) -> dict[str, float]:
        """The held-out figures, if they are due and no signal leaves too little time for them."""
        if not self._score_is_owed():
            return {}
        if score := held_out.score(self.job, self.parallel, self.world, self.step, lambda: self._agreed_signal(stop)):
            self.history.add(score)
            logger.info("Held out, at step %d: %s", self.step, one_line(score.figures))
        return self._figures(self.step, "eval")

    def _figures(self, step: int, prefix: str) -> dict[str, float]:
        score = self.history.at(step)
        return {f"{prefix}_{name}": value for name, value in score.figures.items()} if score else {}

    def _agreed_signal(self, stop: StopRequest) -> int:
        """The signal that any rank has had, on every rank."""
        signals = [stop.signal if rank == self.world.rank else 0 for rank in range(self.world.size)]
        return next(filter(None, self.world.sum_counts(signals, self.parallel.device)), 0)

    def _save_checkpoint(self) -> None:
        """Save a checkpoint with the model's description beside it, so that it can be used as a model."""
        if self.saved_step == self.step:
            return
        # The step is also the schedule's state and the position in the data.
        extra = {**self.task_state, "step": self.step, "total": self.total, "history": dataclasses.asdict(self.history)}
        if self.metrics_logger:
            extra["trackers"] = self.metrics_logger.trackers.ids
        path = self.folder.checkpoint(self.step)
        self.parallel.save_checkpoint(path.with_suffix(".new"), self.optimizers, extra=extra)
        self.saved_step = self.step
        describe(self.job, self.parallel, path.with_suffix(".new"), self.step > 0, self.first_rank)
        if self.first_rank:
            with writing(path):
                path.with_suffix(".new").rename(path)
            self.folder.prune(self.settings.keep_checkpoints, self.history.bests)

    def _finish(self, first: int) -> report.RunSummary:
        """Put the last or the best model in the folder, with its card and its plot. Returns the summary."""
        # An optimiser has state from its first step on, and a checkpoint keeps that.
        if not any(self.world.all_gather_object(any(optimizer.state for optimizer in self.optimizers))):
            raise JobError(
                f"None of the {self.step} steps counted: the loss or its gradients were never finite, so no model is "
                "written. Use --precision bf16 or fp32, and start again with --overwrite."
            )
        chosen = self.history.bests[-1] if self.history.bests else self.step
        result = report.Report(self.job, self.history, self.folder.logged(), first, self.step, self.total, chosen)
        published = self.model_step == chosen and first == self.step and self.folder.has_model()
        if not self.world.broadcast_object(published):
            if chosen != self.step:
                self.parallel.load_checkpoint(self.folder.checkpoint(chosen), self.optimizers)
            save_model(self.job, self.parallel, self.folder.staging, chosen > 0, self.first_rank)
            if self.first_rank:
                result.write_card(self.folder.staging)
                self.folder.publish(chosen)
        return self.world.broadcast_object(result.summary() if self.first_rank else None)
