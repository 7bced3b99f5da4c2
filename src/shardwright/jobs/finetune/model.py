"""The model of a job: loaded with the right parts trainable, and saved as an ordinary checkpoint."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from shardwright.jobs.finetune.folder import RunFolder, writing
from shardwright.jobs.finetune.objectives import Transcription
from shardwright.jobs.finetune.prepare import Job
from shardwright.speech.languages import LANGUAGES
from shardwright.training.model import ParallelModel


def load_model(job: Job) -> ParallelModel:
    """This rank's share of the model. Collective."""
    settings = job.settings
    torch.manual_seed(settings.seed)
    parallel = ParallelModel.from_pretrained(
        settings.model,
        job.layout,
        job.options,
        model_class=getattr(transformers, job.objective.model_class),
        config=job.config,
        lora=_lora(job) if settings.lora else None,
    )
    # The encoder's positions are a fixed table, which loading leaves trainable.
    parallel.freeze("*encoder.*" if settings.freeze_encoder else "*encoder.embed_positions.*")
    return parallel


def _lora(job: Job) -> Any:
    from peft import LoraConfig

    assert job.settings.lora is not None
    stacks = "decoder" if job.settings.freeze_encoder else "(encoder|decoder)"
    return LoraConfig(
        r=job.settings.lora,
        lora_alpha=2 * job.settings.lora,
        target_modules=rf".*{stacks}\.layers\.\d+\.(\w+_attn\.(q|k|v|out)_proj|fc1|fc2)",
        modules_to_save=list(job.objective.head) or None,
    )


def save_model(job: Job, parallel: ParallelModel, folder: RunFolder, first_rank: bool) -> None:
    """Write a plain model to the folder and, with LoRA, its adapter beside it. Collective."""
    objective = job.objective
    if isinstance(objective, Transcription):
        generation = parallel.module.generation_config
        generation.trained_without_timestamps = True
        if objective.vocabulary.multilingual:
            # A language that was only detected is not forced on the model's users.
            stated = job.settings.language
            if objective.language is not None and objective.language not in LANGUAGES:
                stated = f"<|{objective.language}|>"  # The only spelling of an added language that `generate` takes.
            given = {clip.language or stated for clip in job.clips}
            generation.language = given.pop() if len(given) == 1 else None
            generation.task = objective.task
            generation.forced_decoder_ids = None
    if job.settings.lora:
        parallel.save_pretrained(folder.adapter)
    parallel.save_pretrained(folder.path, merge_lora=bool(job.settings.lora))
    if job.settings.window and first_rank:
        extractor = transformers.WhisperFeatureExtractor(job.config.num_mel_bins, chunk_length=job.settings.window)
        with writing(folder.path):
            # It would take precedence, with the old window.
            (folder.path / "processor_config.json").unlink(missing_ok=True)
            extractor.save_pretrained(folder.path)
