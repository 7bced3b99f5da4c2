"""`shardwright.finetune`: the command, from Python."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from shardwright.errors import JobError, OptionError
from shardwright.parallel.comm.launch import launch
from shardwright.parallel.families.registry import is_shipped, registered
from shardwright.parallel.layout import world_size
from shardwright.tuning.run.prepare import Job, prepare
from shardwright.tuning.run.recipe import recipe_for
from shardwright.tuning.run.report import RunSummary
from shardwright.tuning.run.train import Outcome, train

_Path = str | os.PathLike[str]
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def finetune(
    data: _Path | Sequence[_Path] | None = None, *, config: _Path | None = None, **settings: Any
) -> RunSummary:
    """Do what `shardwright finetune` does, and return the run's summary. It starts its own ranks, or joins torchrun's.

    Ctrl-C saves a checkpoint at the end of the step, and then raises `KeyboardInterrupt`.

    Args:
        data: One data set, or several.
        config: A YAML file of settings, over which the others win.
        settings: The command's flags, such as `model="small"`, `output="out"`, `lora=8` and `tp=2`. None stands for
            a setting's default. docs/training/runs.md lists them.
    """
    with _devices_restored():
        visible = os.environ.get(_VISIBLE)
        recipe = recipe_for(settings if data is None else {"data": data, **settings}, config)
        if torch.cuda.is_initialized() and recipe.settings.device != "cuda" and os.environ.get(_VISIBLE) != visible:
            raise OptionError("This process has used its GPUs, so device cannot hide any. Call finetune first.")
        job = prepare(recipe)
        ranks = world_size(job.recipe.layout)
        policy = registered(job.config.model_type)
        needs_script = ranks == 1 or (policy is not None and not is_shipped(policy))
        with contextlib.nullcontext() if needs_script else _script_hidden():
            outcome = launch(_train, (job,), ranks)
    if outcome.signal:
        signal.raise_signal(outcome.signal)
    if outcome.result is None:
        raise JobError(f"A signal stopped the run after step {outcome.step} of {outcome.total}. Add resume=True.")
    return outcome.result


def _train(job: Job) -> Outcome:
    """Train one rank's share of the job. Rank 0 shows a bar, on a terminal or in a notebook."""
    with contextlib.ExitStack() as stack:
        bars: list[Any] = []

        def show(metrics: dict[str, Any], total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(tqdm(total=total, initial=metrics["step"] - 1, disable=None)))
            bars[0].set_postfix(loss=metrics["loss"], refresh=False)
            bars[0].update()

        return train(job, show)


@contextlib.contextmanager
def _devices_restored() -> Iterator[None]:
    """A run hides the GPUs that it is not to use, and the caller's later processes must see them again."""
    visible = os.environ.get(_VISIBLE)
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE, None)
        if visible is not None:
            os.environ[_VISIBLE] = visible


@contextlib.contextmanager
def _script_hidden() -> Iterator[None]:
    """Python runs the caller's script again in each new process. Ranks need it only for a policy that it registers."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
