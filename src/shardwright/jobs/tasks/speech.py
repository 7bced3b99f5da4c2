"""From the settings of a run on recordings to its model's config, its task and its rows."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright.engine.runtime import files, hub
from shardwright.errors import ModelError, OptionError
from shardwright.families.registry import registered
from shardwright.jobs.finetune.settings import Settings
from shardwright.jobs.pretrained import POSITIONS_PER_SECOND
from shardwright.jobs.rows import refuse_or_skip, usable_clips
from shardwright.jobs.tasks.classification import classification
from shardwright.jobs.tasks.sound import Sound
from shardwright.jobs.tasks.task import Task
from shardwright.jobs.tasks.transcription import transcription
from shardwright.languages import LANGUAGES, bare_name
from shardwright.layers.padding import grouping_of
from shardwright.rewrite.skeleton import read_config
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.augment import Augmentation, find_noises
from shardwright.speech.manifest import Clip, Manifest, read_manifest
from shardwright.speech.packing import in_windows

logger = logging.getLogger(__name__)

_LENGTH_SAMPLE = 16
_WORTH_SAYING = 0.3


@dataclass(frozen=True)
class Speech:
    """What a run learns, and from which rows. Those are yet to be checked."""

    sound: Sound
    task: Task
    labelled: bool
    training: Sequence[Manifest]
    held_out: Sequence[Manifest]


def open_speech(settings: Settings, was_labelled: bool | None) -> Speech:
    """Read the rows and the model's description. `was_labelled` is what a resumed run has learned so far."""
    added = {*settings.borrow_language, *filter(None, [settings.language])} - LANGUAGES.keys()
    manifests = _read(settings, added)  # Before a model is fetched.
    noises = find_noises(settings.noise) if settings.noise and "noise" in settings.augment else []
    if settings.noise and not noises:
        logger.warning("--noise has no effect without --augment noise.")
    folder = _model_folder(settings.model)
    listed = (files.ModelFiles(folder).generation() or {}).get("lang_to_id") or ()
    if own := set(map(bare_name, listed)) - LANGUAGES.keys() - added:
        manifests = _read(settings, added | own)
    for manifest in manifests[: len(settings.data)]:
        if not manifest.clips:
            refuse_or_skip(manifest.problems, settings.skip_bad_rows)
            usable_clips(manifest, manifest.problems)
    clips = [clip for manifest in manifests[: len(settings.data)] for clip in manifest.clips]
    labelled = settings.columns.text is None and any(clip.label is not None for clip in clips)
    if was_labelled not in (None, labelled):
        learns, how = ("labels", "without") if was_labelled else ("transcripts", "with")
        raise OptionError(f"The run in {settings.output} learns {learns}, and must resume {how} --text-column.")

    config = read_config(settings.model)
    if config.model_type != "whisper":
        raise ModelError(
            f"finetune trains Whisper, and {settings.model} is a {config.model_type} model. "
            "Use one such as openai/whisper-small, or train this one with ParallelModel in Python."
        )
    sound = Sound(config, folder, Augmentation(settings.augment, noises), settings.spec_augment)
    task: Task
    if labelled:
        task = classification(clips, sound, settings)
        manifests = [in_windows(manifest, sound.window) for manifest in manifests]
    else:
        task = writer = transcription(sound, settings)
        manifests = [in_windows(manifest, sound.window, writer.fits) for manifest in manifests]
    return Speech(sound, task, labelled, manifests[: len(settings.data)], manifests[len(settings.data) :])


def _read(settings: Settings, added: Collection[str]) -> list[Manifest]:
    return [
        read_manifest(path, settings.columns, language=settings.language, task=settings.task, added=added)
        for path in (*settings.data, *settings.eval_data)
    ]


def _model_folder(name: str) -> Path:
    """Where the starting model lies. Refuses what is no whole model, or has a damaged file that ours would copy."""
    folder = hub.find_folder(name)
    if (folder / files.MANIFEST).exists():
        raise ModelError(f"{name} is an export, which holds weights for transcribing. Give the model it was made from.")
    if files.is_training_checkpoint(folder):
        raise ModelError(f"{name} is a checkpoint. Go on from it with --resume, or give the run's finished model.")
    if (folder / files.ADAPTER_CONFIG).exists() and not files.first_with([folder], files.CHECKPOINT_FILES):
        raise ModelError(f"{name} is an adapter. Give the model with the adapter merged into it.")
    files.require_checkpoint(folder, name)
    for file in (files.GENERATION, *files.PROCESSOR_FILES, *files.TOKENIZER_FILES, files.NORMALIZER):
        if file.endswith(".json") and (folder / file).exists():
            files.read_json(folder / file)
    return folder


def suggest_merging(sound: Sound, rows: Sequence[Clip]) -> None:
    """Say what --merge-padding would save on these rows, if that is much."""
    policy = registered(sound.config.model_type)
    padding = next((stack.padding for stack in policy.stacks if stack.padding), None) if policy else None
    if padding is None:
        return
    positions = sound.config.max_source_positions
    seconds = [len(sound.load(row)) / SAMPLE_RATE for row in rows[:: math.ceil(len(rows) / _LENGTH_SAMPLE)]]
    groups = [grouping_of(padding).groups(math.ceil(length * POSITIONS_PER_SECOND), positions) for length in seconds]
    saved = 1 - statistics.mean(positions if each is None else each.length for each in groups) / positions
    if saved >= _WORTH_SAYING:
        logger.info(
            "Clips fill about %.0f%% of the window: --merge-padding would save %.0f%% of the encoder's positions, "
            "and is a little lossy.",
            100 * statistics.mean(seconds) / sound.window,
            100 * saved,
        )
