"""Where rank 0 sends each step's metrics, and watching them for a loss that runs away."""

from __future__ import annotations

import collections
import contextlib
import logging
import statistics
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from shardwright.tuning.run.folder import EVENTS_SUFFIX, RunFolder, writing

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

logger = logging.getLogger(__name__)

# Called on rank 0 with a step's line of metrics.jsonl and the run's number of steps.
OnStep = Callable[[dict[str, Any], int], None]

_RECENT = 5
_RISE = 3.0  # Nats on top of twice the first loss. A hard batch or two adds less to the mean.


class Divergence:
    """Watches the losses. Once they have run away, `warning` is what to tell the user."""

    def __init__(self) -> None:
        self.warning: str | None = None
        self._first: float | None = None
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT)

    def watch(self, line: Mapping[str, Any]) -> bool:
        """Take a step's line. Returns whether the loss has run away just now."""
        if line["skipped"] or self.warning:
            return False
        self._first = line["loss"] if self._first is None else self._first
        self._recent.append(line["loss"])
        if statistics.mean(self._recent) > 2 * self._first + _RISE:
            self.warning = (
                f"the loss rose from {self._first:.3g} to {max(self._recent):,.1f} by step {line['step']:,}, which "
                "can ruin a model. Try a lower --learning-rate."
            )
        return self.warning is not None


class MetricsLogger:
    """Sends each step's metrics to metrics.jsonl, TensorBoard and the display."""

    def __init__(self, folder: RunFolder, total: int, on_step: OnStep | None) -> None:
        self._folder = folder
        self._total = total
        self._on_step = on_step
        self._board: SummaryWriter | None = None
        self._divergence = Divergence()

    def start(self, step: int, board: contextlib.ExitStack | None) -> None:
        """Go on after `step`. With a `board` to close it, also write for TensorBoard."""
        for line in self._folder.logged():
            self._divergence.watch(line)
        if board is not None:
            from torch.utils.tensorboard import SummaryWriter

            with writing(self._folder.tensorboard):
                writer = SummaryWriter(self._folder.tensorboard, purge_step=step + 1, filename_suffix=EVENTS_SUFFIX)
            self._board = board.enter_context(writer)

    def add(self, metrics: dict[str, Any], durable: bool, shown: bool = True) -> None:
        """Log one step's metrics. After a hang-up they are not `shown`, as the display's reader may be gone."""
        self._folder.log(metrics, durable)
        if self._board is not None:
            with writing(self._folder.tensorboard):
                for name, value in metrics.items():
                    if name != "step":
                        step = 0 if name.startswith("initial_") else metrics["step"]
                        self._board.add_scalar(name.removeprefix("initial_"), float(value), step)
        if self._divergence.watch(metrics):
            logger.warning("%s", self._divergence.warning)
        if shown and self._on_step is not None:
            self._on_step(metrics, self._total)
