"""Resuming a run that 0.1.0 began. It recorded few settings."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import pickle
from pathlib import Path
from typing import Any

from shardwright.store.model_folder import TRAINING_CHECKPOINT
from shardwright.tuning.run.folder import RunFolder
from shardwright.tuning.settings import Settings

UNRECORDED = (
    "0.1.0 began this run. Its length, learning rate and weight decay are taken from its metrics and its checkpoint. "
    "It did not record --dropout, --spec-augment, --max-grad-norm, --eval-data, the layout or the precision: "
    "give those again if it had them."
)
_RECENT = 50


def unrecorded_settings(folder: RunFolder) -> dict[str, Any]:
    """What the newest checkpoint that can be read, and the metrics up to it, tell of the run's settings."""
    import torch

    for path in folder.checkpoints():
        with contextlib.suppress(OSError, ValueError, KeyError, RuntimeError, EOFError, pickle.PickleError):
            extra = torch.load(path / "extra.pt", weights_only=True)
            group = json.loads((path / TRAINING_CHECKPOINT).read_bytes())["groups"][0]
            rates = {line["step"]: line["learning_rate"] for line in folder.logged() if line["step"] <= extra["step"]}
            schedule = _schedule(rates | {extra["step"]: group["lr"]}, extra["total"])
            return {"steps": extra["total"], "weight_decay": group["weight_decay"], **schedule}
    return {}


def _schedule(rates: dict[int, float], total: int) -> dict[str, Any]:
    """The peak, warm-up and decay that give the longest run of the latest `rates`. The defaults win a tie."""
    last = max(rates)
    top = max(rates, key=rates.__getitem__)
    steps = sorted(rates, reverse=True)
    steps = steps[:_RECENT] + steps[_RECENT :: len(steps) // _RECENT + 1]
    candidates = []
    for warmup, decay in itertools.product((None, top, top - 1), ("linear", "cosine", "none")):
        shape = Settings(data=(), model="", output=Path(), warmup_steps=warmup, decay=decay).rate_at
        peak = float(f"{rates[last] / shape(last, total, 1.0):.12g}")
        agree = (math.isclose(shape(step, total, peak), rates[step], rel_tol=1e-9) for step in steps)
        schedule = {"learning_rate": peak, "warmup_steps": warmup, "decay": decay}
        candidates.append((len(list(itertools.takewhile(bool, agree))), schedule))
    return max(candidates, key=lambda candidate: candidate[0])[1]
