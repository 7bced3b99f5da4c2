"""Where rank 0 sends each step's metrics, and watching them for a loss that runs away."""

from __future__ import annotations

import collections
import logging
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from shardwright.tuning.run.folder import RunFolder
from shardwright.tuning.run.trackers import Trackers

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
    """Sends each step's metrics to metrics.jsonl, the trackers and the display."""

    def __init__(self, folder: RunFolder, total: int, on_step: OnStep | None) -> None:
        self.trackers = Trackers(folder)
        self._folder = folder
        self._total = total
        self._on_step = on_step
        self._divergence = Divergence()

    def start(self) -> None:
        """Go on after the steps that metrics.jsonl has."""
        for line in self._folder.logged():
            self._divergence.watch(line)

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add a score that came late to the last step's metrics."""
        self._folder.amend(step, metrics)
        self.trackers.log(metrics, step)

    def add(self, metrics: dict[str, Any], durable: bool, shown: bool = True) -> None:
        """Log one step's metrics. After a hang-up they are not `shown`, as the display's reader may be gone."""
        self._folder.log(metrics, durable)
        initial = {name for name in metrics if name.startswith("initial_")}
        if initial:
            self.trackers.log({name.removeprefix("initial_"): metrics[name] for name in initial}, 0)
        self.trackers.log({name: metrics[name] for name in metrics.keys() - initial - {"step"}}, metrics["step"])
        if self._divergence.watch(metrics):
            logger.warning("%s", self._divergence.warning)
        if shown and self._on_step is not None:
            self._on_step(metrics, self._total)
