"""The model of a job: loaded with the right parts trainable, and saved as an ordinary model."""

from __future__ import annotations

import copy
from pathlib import Path

import torch
import transformers

from shardwright.common.processes import Group
from shardwright.errors import ModelError
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.checkpoint.loading import not_finite, read_into
from shardwright.store.model_folder import CONFIG
from shardwright.tuning.run.folder import writing
from shardwright.tuning.run.prepare import Job
from shardwright.tuning.tasks.adapters import FOUR_BIT_NOTE, TUNED_CONFIG, replacing_head


def load_model(job: Job) -> ParallelModel:
    """This rank's share of the model. Collective."""
    settings = job.settings
    torch.manual_seed(settings.seed)
    with replacing_head(job.start, bool(job.task.head)):
        parallel = ParallelModel.from_pretrained(
            job.start.weights,
            job.recipe.layout,
            job.recipe.options,
            model_class=getattr(transformers, job.task.model_class),
            config=job.config,
            lora=copy.deepcopy(job.lora),
        )
    if job.start.is_adapter:
        read_into(parallel._executor.shards, parallel.module, job.start.source)
    if job.lora:  # PEFT has noted the folder in the cache that a revision was read from.
        adapter = parallel.module.active_peft_config
        adapter.base_model_name_or_path = job.start.base
        adapter.revision = job.start.revision
    if job.trainable.frozen:
        parallel.freeze(job.trainable.frozen)
    return parallel


def require_finite(parallel: ParallelModel, world: Group, name: str) -> None:
    """Refuse a model with a weight that is NaN or infinite, which no step could train. Collective."""
    own = not_finite(parallel._executor.shards)
    if bad := list(dict.fromkeys(path for found in world.all_gather_object(own) for path in found)):
        more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        raise ModelError(f"{name} has weights that are not finite: {bad[0]}{more}. Copy or download it again.")


def describe(job: Job, parallel: ParallelModel, folder: Path, trained: bool, first_rank: bool) -> None:
    """Write all of a model but its whole weights: its config, its processor and any adapter. Collective."""
    if job.lora:
        parallel.save_pretrained(folder)
    if first_rank:
        config = copy.deepcopy(job.config)
        config.dtype = torch.float32
        with writing(folder):
            config.to_json_file(folder / (TUNED_CONFIG if job.lora else CONFIG))
            if job.recipe.options.frozen_dtype == "nf4":
                (folder / FOUR_BIT_NOTE).write_text("This adapter was trained with --frozen-dtype nf4.\n")
            job.task.describe(folder, trained)


def save_model(job: Job, parallel: ParallelModel, folder: Path, trained: bool, first_rank: bool) -> None:
    """Write a plain model to `folder` and, with LoRA, its adapter within. Collective."""
    parallel.save_pretrained(folder, merge_lora=bool(job.lora), dtype=job.settings.save_dtype)
    if job.lora:
        describe(job, parallel, folder / "adapter", trained, first_rank)
    if first_rank:
        with writing(folder):
            job.task.describe(folder, trained)
