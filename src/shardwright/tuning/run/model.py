"""The model of a job: loaded with the right parts trainable, and saved as an ordinary model."""

from __future__ import annotations

import copy
import logging
from pathlib import Path

import torch
import transformers

from shardwright.common.processes import Group
from shardwright.errors import ModelError
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.checkpoint.loading import spare_weights
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.tuning.run.choice import lora_config
from shardwright.tuning.run.folder import writing
from shardwright.tuning.run.prepare import Job


def load_model(job: Job) -> ParallelModel:
    """This rank's share of the model. Collective."""
    settings = job.settings
    torch.manual_seed(settings.seed)
    if job.task.head:  # It takes the place of the saved one, whose weights are then spare.
        spare_weights.setLevel(logging.ERROR)
    parallel = ParallelModel.from_pretrained(
        settings.model,
        job.recipe.layout,
        job.recipe.options,
        model_class=getattr(transformers, job.task.model_class),
        config=job.config,
        lora=lora_config(settings.lora, job.task, job.trainable) if settings.lora else None,
    )
    spare_weights.setLevel(logging.NOTSET)
    if job.trainable.frozen:
        parallel.freeze(job.trainable.frozen)
    return parallel


def require_finite(parallel: ParallelModel, world: Group, name: str) -> None:
    """Refuse a model with a weight that is NaN or infinite, which no step could train. Collective."""
    held = ((path, local(p)) for path, p in core_of(parallel.module).named_parameters() if not p.is_meta)
    own = [path for path, values in held if not values.isfinite().all()]
    if bad := list(dict.fromkeys(path for found in world.all_gather_object(own) for path in found)):
        more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        raise ModelError(f"{name} has weights that are not finite: {bad[0]}{more}. Copy or download it again.")


def describe(job: Job, folder: Path, trained: bool) -> None:
    """Write all of a saved model but its weights."""
    config = copy.deepcopy(job.config)
    config.dtype = torch.float32
    with writing(folder):
        config.save_pretrained(folder)
        job.task.describe(folder, trained)


def save_model(job: Job, parallel: ParallelModel, folder: Path, trained: bool, first_rank: bool) -> None:
    """Write a plain model to `folder` and, with LoRA, its adapter within. Collective."""
    folders = [folder, folder / "adapter"] if job.settings.lora else [folder]
    for each in folders:
        parallel.save_pretrained(each, merge_lora=bool(job.settings.lora) and each == folder)
    if first_rank:
        for each in folders:
            with writing(each):
                job.task.describe(each, trained)
