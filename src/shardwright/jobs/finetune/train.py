"""The training loop, as each rank runs it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.comm.mesh import Group, world_group
from shardwright.config import world_size
from shardwright.errors import JobError, OptionError, StorageError
from shardwright.jobs.finetune.batches import Batch, clip_features, in_order, load_ahead, shuffled
from shardwright.jobs.finetune.folder import RunFolder, writing
from shardwright.jobs.finetune.model import load_model, save_model
from shardwright.jobs.finetune.objectives import Transcription
from shardwright.jobs.finetune.prepare import Job
from shardwright.jobs.signals import StopRequest, deferred_stop

logger = logging.getLogger(__name__)

# Called on rank 0 with a step's line of metrics.jsonl and the run's number of steps.
OnStep = Callable[[dict[str, Any], int], None]

_ADAPTER_LEARNING_RATE = 5e-4
_LANGUAGE_SAMPLE = 4
# More than fp16's loss scale needs to come down from its start.
_MOST_SKIPPED_IN_A_ROW = 25


@dataclass(frozen=True)
class Outcome:
    """Where a run ended, and the signal that stopped it early (0 if none did)."""

    step: int
    total: int
    signal: int


def train(job: Job, on_step: OnStep | None = None) -> Outcome:
    """Run or resume `job` to its end, or to the end of the step in which a signal comes. Collective."""
    with contextlib.ExitStack() as stack:
        run = _Run(job, stack)
        run.start()
        return run.loop(stack.enter_context(deferred_stop()), on_step)


class _Run:
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        self.job, self.settings, self.objective, self.stack = job, job.settings, job.objective, stack
        self.folder = RunFolder(job.settings.output)
        self.total = job.settings.total_steps(len(job.clips))
        self.parallel = load_model(job)
        self.world = world_group() if world_size(job.layout) > 1 else Group()
        self.first_rank = self.world.rank == 0
        groups = self.parallel.parameter_groups(weight_decay=job.settings.weight_decay)
        self.optimizer = torch.optim.AdamW(groups, weight_decay=job.settings.weight_decay, fused=True)
        self.step = self.skipped_in_a_row = 0
        self.board: Any = None

    def start(self) -> None:
        """Take the folder, and the last good checkpoint in it if the run is resumed."""
        checkpoints = []
        if self.first_rank:
            self.stack.enter_context(self.folder.held())
            # Asked again under the lock: another run may have finished here while the rows were checked.
            if self.folder.earlier_run(self.settings.resume, self.settings.overwrite):
                checkpoints = self.folder.checkpoints()
            else:
                self.folder.begin(self.job.record)
        extra = self._load_newest(self.world.share_object(checkpoints))
        if self.step > self.total:
            raise OptionError(f"The run is already at step {self.step}, past {self.total}. Ask for more --steps.")
        if self.first_rank:
            self.folder.rewind(self.step)
            if self.settings.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                with writing(self.folder.tensorboard):
                    writer = SummaryWriter(str(self.folder.tensorboard), purge_step=self.step + 1)
                self.board = self.stack.enter_context(writer)
        if isinstance(self.objective, Transcription) and self.objective.language is None:
            self.objective.language = extra.get("language") or self._detect_language(self.objective)

    def _load_newest(self, checkpoints: list[Any]) -> dict[str, Any]:
        decays = [group["weight_decay"] for group in self.optimizer.param_groups]
        for path in checkpoints:
            try:
                extra = self.parallel.load_checkpoint(path, self.optimizer)
            except StorageError as error:
                if path == checkpoints[-1]:
                    raise StorageError(f"{error} No checkpoint of this run loads; --overwrite starts again.") from None
                logger.warning("%s Trying the checkpoint before it.", error)
                continue
            for group, decay in zip(self.optimizer.param_groups, decays, strict=True):
                group["weight_decay"] = decay  # Loading put the checkpoint's in place of the flag's.
            self.step = extra["step"]
            logger.info("Resuming after step %d.", self.step)
            if extra["total"] != self.total:
                logger.info("The run had %d steps; its learning rate now follows %d.", extra["total"], self.total)
            return extra
        if self.settings.resume:
            logger.info("%s has no checkpoint yet: starting at step 1.", self.folder.path)
        return {}

    def _detect_language(self, objective: Transcription) -> str | None:
        clips = [clip for clip in self.job.clips if not clip.language]
        clips = clips or [clip for clip in self.job.eval_clips if not clip.language]
        if not clips:
            return None
        sample = clips[:: math.ceil(len(clips) / _LANGUAGE_SAMPLE)]
        features = torch.stack([clip_features(clip, self.job.config) for clip in sample])
        self.parallel.eval()
        return self.world.share_object(objective.detect_language(self.parallel, features.to(self.parallel.device)))

    def loop(self, stop: StopRequest, on_step: OnStep | None) -> Outcome:
        """Train, evaluate and save, step after step."""
        settings, first = self.settings, self.step
        order = itertools.islice(
            shuffled(self.job.clips, settings.batch_size, settings.seed, first), self.total - first
        )
        masks = (lambda number, row: (settings.seed, first + number + 1, row)) if settings.spec_augment else None
        batches = self.stack.enter_context(contextlib.closing(self._load(order, masks)))
        before = self._evaluate(stop, "initial_eval") if first == 0 else {}
        started = time.perf_counter()
        for batch in batches:
            metrics = self._train_step(batch)
            seconds = time.perf_counter() - started
            metrics |= {"seconds": seconds, "clips_per_second": len(batch.everyone) / seconds, **before}
            before, last = {}, self.step == self.total
            if last or (settings.eval_every and self.step % settings.eval_every == 0):
                metrics |= self._evaluate(stop, "eval")
            signal = self._agreed_signal(stop)
            due = bool(settings.save_every) and (last or self.step % settings.save_every == 0)
            self._report(metrics, on_step, durable=due or bool(signal))
            self._require_progress()
            if due or signal:
                self._save_checkpoint()
            if signal and not last:
                return Outcome(self.step, self.total, signal)
            started = time.perf_counter()
        save_model(self.job, self.parallel, self.folder, self.first_rank)
        return Outcome(self.step, self.total, 0)

    def _load(self, batches: Any, masks: Any = None) -> Any:
        parallel = self.parallel
        return load_ahead(batches, self.job.config, parallel.dp_rank, parallel.dp_size, self.settings.workers, masks)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        return {"input_features": batch.features, "labels": self.objective.labels(batch.clips)}

    def _train_step(self, batch: Batch) -> dict[str, Any]:
        self.step += 1
        settings, parallel = self.settings, self.parallel
        peak = _ADAPTER_LEARNING_RATE if settings.lora else self.objective.learning_rate
        rate = settings.rate_at(self.step, self.total, peak)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        parallel.train()
        loss = float(parallel.forward_backward(self._inputs(batch)))
        norm = math.nan if parallel.skipped else float(parallel.clip_grad_norm_(settings.max_grad_norm or math.inf))
        skipped = not math.isfinite(loss + norm)
        if skipped:
            overflow = self.job.options.precision == "fp16" and math.isfinite(loss)  # The loss scale adapts.
            level = logging.DEBUG if overflow else logging.WARNING
            logger.log(level, "step %d is skipped: its loss or gradients are not finite.", self.step)
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        epoch = self.step / math.ceil(len(self.job.clips) / settings.batch_size)
        metrics = {"step": self.step, "loss": loss, "grad_norm": norm, "learning_rate": rate, "epoch": epoch}
        scale = {"loss_scale": float(parallel.loss_scale)} if self.job.options.precision == "fp16" else {}
        return {**metrics, "skipped": skipped, **scale}

    def _require_progress(self) -> None:
        if self.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.total):
            raise JobError(
                f"The loss or its gradients were not finite for {self.skipped_in_a_row} steps in a row, so those steps "
                "changed nothing. Lower --learning-rate or use --precision bf16 or fp32, and add --resume."
            )

    def _evaluate(self, stop: StopRequest, prefix: str) -> dict[str, float]:
        """Loss and scores on the held-out rows. Nothing if there are none, or a signal leaves no time for it."""
        if not self.job.eval_clips:
            return {}
        parallel, objective = self.parallel, self.objective
        parallel.eval()
        loss, terms, verdicts = 0.0, 0, []
        with contextlib.closing(self._load(in_order(self.job.eval_clips, self.settings.batch_size))) as batches:
            for batch in batches:
                if self._agreed_signal(stop):
                    return {}
                count = sum(map(objective.count, batch.everyone))
                loss, terms = loss + count * float(parallel.loss(self._inputs(batch))), terms + count
                # A rank with no rows still has to take part, so it judges one that is not its own.
                clips = batch.clips or batch.everyone[:1]
                features = batch.features if batch.clips else clip_features(clips[0], self.job.config)[None]
                verdicts += objective.judge(parallel, features.to(parallel.device), clips)[: len(batch.clips)]
        by_share = dict(self.world.gather_objects((parallel.dp_rank, verdicts)))
        scores = {"loss": loss / terms, **objective.summary(list(itertools.chain(*by_share.values())))}
        logger.info("Held out, at step %d: %s", self.step, ", ".join(f"{k} {v:.4f}" for k, v in scores.items()))
        return {f"{prefix}_{name}": value for name, value in scores.items()}

    def _agreed_signal(self, stop: StopRequest) -> int:
        """The signal that any rank has had, on every rank."""
        signals = torch.zeros(self.world.size, dtype=torch.int32, device=self.parallel.device)
        signals[self.world.rank] = stop.signal
        return next(filter(None, self.world.sum(signals).tolist()), 0)

    def _report(self, metrics: dict[str, Any], on_step: OnStep | None, durable: bool) -> None:
        if not self.first_rank:
            return
        self.folder.log(metrics, durable)
        if self.board is not None:
            with writing(self.folder.tensorboard):
                for name, value in metrics.items():
                    if name != "step":
                        step = 0 if name.startswith("initial_") else self.step
                        self.board.add_scalar(name.removeprefix("initial_"), float(value), step)
        if on_step is not None:
            on_step(metrics, self.total)

    def _save_checkpoint(self) -> None:
        # The step is also the schedule's state and the position in the data.
        extra = {"step": self.step, "total": self.total, "language": getattr(self.objective, "language", None)}
        self.parallel.save_checkpoint(self.folder.checkpoint(self.step), self.optimizer, extra=extra)
        if self.first_rank:
            self.folder.prune(self.settings.keep_checkpoints)
