"""Sending a run's metrics to TensorBoard, Weights & Biases and MLflow, through accelerate's trackers."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.errors import JobError
from shardwright.tuning.run.folder import EVENTS_SUFFIX, RunFolder

logger = logging.getLogger(__name__)

_PROJECT = "shardwright"


class Trackers:
    """The trackers of one run, on rank 0.

    Attributes:
        ids: What each service calls the run. A checkpoint keeps them, so that a resume adds to the same curves.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.ids: dict[str, str] = {}
        self._folder = folder
        self._open: list[Any] = []
        self._failing: set[str] = set()

    @contextlib.contextmanager
    def running(self, names: Sequence[str], settings: Mapping[str, Any], step: int) -> Iterator[None]:
        """Start the trackers for a run that goes on after `step`, and end them afterwards."""
        with _accelerate_state() if names else contextlib.nullcontext():
            failed = True
            try:
                for name in names:
                    try:
                        self._start(name, settings, step)
                    except Exception as error:  # The services' errors share no base.
                        raise JobError(
                            f"Cannot report to {name}: {error}\nMend that or change --report-to, and add --resume."
                        ) from error
                yield
                failed = False
            finally:
                for tracker in self._open:
                    with self._tolerating(tracker):
                        _end(tracker, failed)

    def _start(self, name: str, settings: Mapping[str, Any], step: int) -> None:
        from accelerate import tracking

        folder = self._folder
        title = folder.path.resolve().name
        known = self.ids.get(name)
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker(
                folder.tensorboard.name, folder.path, purge_step=step + 1 if step else 0, filename_suffix=EVENTS_SUFFIX
            )
        elif name == "wandb":
            usual = {"project": _PROJECT, "name": title, "dir": str(folder.path)}
            chosen = {key: os.environ.get(f"WANDB_{key.upper()}", value) for key, value in usual.items()}
            resumed = {"id": known, "resume": "allow"} if known else {}
            tracker = tracking.WandBTracker(chosen.pop("project"), **chosen, **resumed)
        else:
            known = known if known and _mlflow_has(known) else None
            tracker = tracking.MLflowTracker(_PROJECT, run_id=known, run_name=title)
        tracker.start()
        self._open.append(tracker)
        if name != "tensorboard":
            self.ids[name] = tracker.tracker.id if name == "wandb" else tracker.tracker.info.run_id
        if name == "wandb" or (name == "mlflow" and not known):  # MLflow lets no parameter change.
            tracker.store_init_configuration(dict(settings))

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        """Send a step's metrics. Their names hold those of data sets, and MLflow refuses most signs."""
        values = {re.sub(r"[^\w./ -]", "_", name): float(value) for name, value in metrics.items()}
        for tracker in self._open:
            with self._tolerating(tracker):
                tracker.log(values, step)

    @contextlib.contextmanager
    def _tolerating(self, tracker: Any) -> Iterator[None]:
        """A service that fails must not end the training."""
        try:
            yield
        except Exception as error:
            if tracker.name not in self._failing:
                logger.warning("%s is missing metrics, which metrics.jsonl has: %s", tracker.name, error)
            self._failing.add(tracker.name)


def _mlflow_has(run: str) -> bool:
    """A run may resume with another store: by default, each working folder has its own."""
    import mlflow

    try:
        return mlflow.get_run(run).info.lifecycle_stage == "active"
    except mlflow.MlflowException:
        return False


def _end(tracker: Any, failed: bool) -> None:
    if failed and tracker.name == "wandb":
        tracker.tracker.finish(exit_code=1)
    elif failed and tracker.name == "mlflow":
        import mlflow

        mlflow.end_run("FAILED")
    else:
        tracker.finish()


@contextlib.contextmanager
def _accelerate_state() -> Iterator[None]:
    """The trackers need accelerate's global state. This one joins no ranks, and is not left for a later Trainer."""
    from accelerate import PartialState
    from accelerate.utils import patch_environment

    with contextlib.ExitStack() as stack:
        if not PartialState._shared_state:
            with patch_environment(local_rank=-1, accelerate_torch_device="cpu"):
                PartialState()
            stack.callback(PartialState._reset_state)
        yield
