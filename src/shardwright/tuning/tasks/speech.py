"""From the settings of a run on recordings to its model's config, its task and its rows."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from shardwright.common.processes import Group
from shardwright.errors import DataError, ModelError, OptionError
from shardwright.parallel.families.registry import registered
from shardwright.parallel.layers.padding import grouping_of
from shardwright.parallel.layout import Options
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.recognizer.languages import known_languages
from shardwright.speech.stock.loading import transcribes
from shardwright.speech.text.languages import LANGUAGES, bare_name
from shardwright.store import hub, model_folder
from shardwright.tuning.data import digests
from shardwright.tuning.data.augment import Augmentation, find_noises
from shardwright.tuning.data.checks import OnProgress, find_problems, require_rows
from shardwright.tuning.data.clips import Clip, Manifest, read_manifest
from shardwright.tuning.data.labels import label_doubts
from shardwright.tuning.data.overlap import shared_sound
from shardwright.tuning.data.rows import Problem
from shardwright.tuning.data.uncued import Uncued, find_uncued
from shardwright.tuning.data.windows import in_windows
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.adapters import adapted_config, base_of, described_in
from shardwright.tuning.tasks.classification import Classification, classification
from shardwright.tuning.tasks.frontend import AudioFrontend, Frontend
from shardwright.tuning.tasks.pretrained import POSITIONS_PER_SECOND, SIDE_FILES
from shardwright.tuning.tasks.recognition import Recognition
from shardwright.tuning.tasks.recognizers import recognition
from shardwright.tuning.tasks.task import Dataset, Trainable
from shardwright.tuning.tasks.transcription import Transcription, transcription

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

_LENGTH_SAMPLE = 16
_WORTH_SAYING = 0.3


@dataclass(frozen=True)
class SpeechDataset(Dataset[Clip]):
    """The rows of a run on recordings."""

    frontend: Frontend

    def problems(self, rows: Sequence[Clip], on_progress: OnProgress | None, world: Group) -> list[Problem]:
        check_length = self.task.check_length if isinstance(self.task, Recognition) else None
        return find_problems(rows, self.task.check, self.frontend.window, on_progress, world, check_length)

    def digest(self, sets: Sequence[Sequence[Clip]], version: int) -> str:
        return digests.rows_digest(sets, version)

    def shared(self, held_out: Sequence[Clip], training: Sequence[Clip]) -> list[bool]:
        return shared_sound(held_out, training)

    def doubts(self, settings: Settings) -> list[str]:
        clips = [clip for listing in self.training for clip in listing.rows]
        doubts = []
        if settings.noise and "noise" not in settings.augment:
            doubts.append(f"--noise {settings.noise} would not be used. Add --augment noise, or leave it out.")
        if settings.columns.text and settings.columns.label:
            doubts.append("A run learns transcripts or labels. Give either --text-column or --label-column.")
        elif self.labelled and not settings.columns.label and any(clip.text for clip in clips):
            doubts.append("The data has labels and transcripts. Choose with --text-column or --label-column.")
        elif self.labelled and not settings.labels_as_written:
            doubts += label_doubts([clip.label for clip in clips if clip.label])
        return doubts

    def recordings(self, rows: Sequence[Clip]) -> Sequence[Clip]:
        return rows

    def advise(self, rows: Sequence[Clip], options: Options) -> None:
        if not options.merge_padding:
            _suggest_merging(self.frontend, rows)


def is_on_recordings(settings: Settings) -> bool:
    """Whether a run is on recordings. If its model can take text too, the data decides."""
    try:
        config = adapted_config(settings.model)
    except ModelError:
        if hub.is_local(settings.model):
            _model_folder(settings.model)  # It says what the folder holds instead.
        raise
    if config.model_type == "whisper":
        return True
    if not transcribes(config.model_type):
        return False
    writers = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    if any(type(config) in table for table in writers):
        try:
            read_manifest(settings.data[0], settings.columns)
        except (DataError, OptionError):
            return False
    return True


def open_speech(settings: Settings, was_labelled: bool | None, known: Sequence[Uncued], world: Group) -> SpeechDataset:
    """Read the rows and the model's description. Collective.

    A resumed run tells whether it `was_labelled`, and the speech without cues that is `known` in its recordings.
    """
    reason = "is for a text model, and this one takes recordings."
    settings.refuse("max_length pair_column score_column multi_label pack", reason)
    added = {*settings.borrow_language, *filter(None, [settings.language])} - LANGUAGES.keys()
    manifests = _read(settings, added)  # Before the weights are fetched.
    noises = find_noises(settings.noise) if settings.noise and "noise" in settings.augment else []
    folder = _model_folder(settings.model)
    files = model_folder.ModelFiles(folder)
    listed = files.generation().get("lang_to_id", {}) if files.has_generation_config else {}
    config = adapted_config(settings.model)
    is_whisper = config.model_type == "whisper"
    codes = map(bare_name, listed or ()) if is_whisper else known_languages(folder) or ()
    if own := set(codes) - LANGUAGES.keys() - added:
        manifests = _read(settings, added | own)
    require_rows(manifests[: len(settings.data)])
    clips = [clip for manifest in manifests[: len(settings.data)] for clip in manifest.clips]
    labelled = settings.columns.text is None and any(clip.label is not None for clip in clips)
    if was_labelled not in (None, labelled):
        learns, how = ("labels", "without") if was_labelled else ("transcripts", "with")
        raise OptionError(f"The run in {settings.output} learns {learns}, and must resume {how} --text-column.")

    augmentation = Augmentation(settings.augment, noises)
    task: Transcription | Classification | Recognition
    if is_whisper:
        task, trainable = _whisper_task(config, folder, clips if labelled else None, augmentation, settings)
    elif labelled:
        raise ModelError(
            f"The data has labels, and only Whisper becomes a classifier. To have {settings.model} write them, or "
            "a column of transcripts, name that with --text-column."
        )
    else:
        task, trainable = recognition(config, folder, clips, augmentation, settings)
    subtitled = [clip for clip in clips if clip.whole]
    uncued = known if len(known) == len(subtitled) else find_uncued(subtitled, world)
    held_out = [clip for manifest in manifests[len(settings.data) :] for clip in manifest.clips if clip.whole]
    in_turn = iter([*uncued, *find_uncued(held_out, world)])
    fits = (lambda *_: True) if isinstance(task, Classification) else task.fits
    manifests = [in_windows(manifest, task.frontend.window, fits, in_turn) for manifest in manifests]
    sets = manifests[: len(settings.data)], manifests[len(settings.data) :]
    return SpeechDataset(config, task, labelled, *sets, trainable, "clips", task.frontend, uncued=uncued)


def _whisper_task(
    config: PreTrainedConfig,
    folder: Path,
    labelled: Sequence[Clip] | None,
    augmentation: Augmentation,
    settings: Settings,
) -> tuple[Transcription | Classification, Trainable]:
    reason = "is for other speech models: Whisper has every punctuation mark, and no batch norm."
    settings.refuse("drop_punctuation train_batch_norm", reason)
    frontend = AudioFrontend(config, folder, augmentation, settings.spec_augment)
    task = transcription(frontend, settings) if labelled is None else classification(labelled, frontend, settings)
    _set_dropout(config, settings)
    stacks = "decoder" if settings.freeze_encoder else "(encoder|decoder)"
    return task, Trainable(
        # The encoder's positions are a fixed table, which loading leaves trainable.
        frozen="*encoder.*" if settings.freeze_encoder else "*encoder.embed_positions.*",
        adapted=rf".*{stacks}\.layers\.\d+\.(\w+_attn\.(q|k|v|out)_proj|fc1|fc2)",
    )


def _set_dropout(config: PreTrainedConfig, settings: Settings) -> None:
    if settings.dropout is None:
        return
    if settings.dropout > config.dropout and not math.isclose(settings.dropout, config.dropout):
        logger.warning(
            "this model was trained with a dropout of %g, and --dropout %g may raise its loss tenfold at first.%s "
            "The saved config keeps the new value.",
            config.dropout,
            settings.dropout,
            " The frozen encoder gets it too, and cannot adapt." if settings.freeze_encoder else "",
        )
    config.dropout = settings.dropout


def _read(settings: Settings, added: Collection[str]) -> list[Manifest]:
    return [
        read_manifest(path, settings.columns, language=settings.language, task=settings.task, added=added)
        for path in (*settings.data, *settings.eval_data)
    ]


def _model_folder(name: str) -> Path:
    """Where the starting model lies. Refuses what is no whole model, or has a damaged file that ours would copy."""
    folder = hub.find_folder(described_in(name))
    if (folder / model_folder.MANIFEST).exists():
        raise ModelError(f"{name} is an export, which holds weights for transcribing. Give the model it was made from.")
    if not model_folder.is_training_checkpoint(folder) and not base_of(name):
        model_folder.require_checkpoint(folder, name)
    for file in SIDE_FILES:
        if file.endswith(".json") and (folder / file).exists():
            model_folder.read_json(folder / file)
    return folder


def _suggest_merging(frontend: Frontend, rows: Sequence[Clip]) -> None:
    """Say what --merge-padding would save on these rows, if that is much."""
    policy = registered(frontend.config.model_type)
    padding = next((stack.padding for stack in policy.stacks if stack.padding), None) if policy else None
    if padding is None:
        return
    positions = frontend.config.max_source_positions
    seconds = [len(frontend.load(row)) / SAMPLE_RATE for row in rows[:: math.ceil(len(rows) / _LENGTH_SAMPLE)]]
    groups = [grouping_of(padding).groups(math.ceil(length * POSITIONS_PER_SECOND), positions) for length in seconds]
    saved = 1 - statistics.mean(positions if each is None else each.length for each in groups) / positions
    if saved >= _WORTH_SAYING:
        logger.info(
            "Clips fill about %.0f%% of the window: --merge-padding would save %.0f%% of the encoder's work, "
            "and is a little lossy.",
            100 * statistics.mean(seconds) / frontend.window,
            100 * saved,
        )
