"""Everything that can be refused, before a rank starts or a weight is read."""

from __future__ import annotations

import dataclasses
import importlib.util
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from shardwright.comm.mesh import Group, join_processes, world_group
from shardwright.config import world_size
from shardwright.data.rows import Problem
from shardwright.engine.options import full_model_name
from shardwright.errors import DataError, OptionError
from shardwright.jobs.finetune import first_release, identity
from shardwright.jobs.finetune.folder import RunFolder
from shardwright.jobs.finetune.recipe import Recipe, compare, start_anew
from shardwright.jobs.finetune.record import Record, damaged
from shardwright.jobs.finetune.settings import Settings, flag
from shardwright.jobs.launch import joins_group
from shardwright.jobs.rows import OnProgress, find_problems, refuse_or_skip, set_names, usable_clips
from shardwright.jobs.tasks.speech import Speech, open_speech, suggest_merging
from shardwright.jobs.tasks.task import DataSet, Task
from shardwright.speech.manifest import Clip, Manifest
from shardwright.training.api import plan

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked run, as each rank gets it. `record` is what identifies the run in its folder."""

    recipe: Recipe
    config: Any
    task: Task
    training: Sequence[DataSet]
    held_out: Sequence[DataSet]
    record: Record

    @property
    def settings(self) -> Settings:
        """Those of the recipe."""
        return self.recipe.settings


def prepare(recipe: Recipe, on_check: OnProgress | None = None) -> Job:
    """Check the output folder, the model, the layout and every row. Under torchrun it is collective."""
    in_group = joins_group(world_size(recipe.layout))
    settings = _with_full_model_name(recipe.settings)
    recipe = recipe._replace(settings=settings)
    _require_extras(settings)
    names, held_out_names = set_names(settings.data), set_names(settings.eval_data)
    folder = RunFolder(settings.output)
    if earlier := folder.earlier_run(settings.resume, settings.overwrite, bool(settings.lora)):
        compare(earlier, recipe, folder)
    speech = open_speech(settings, earlier.classifier if earlier else None)
    config = speech.sound.config
    config.architectures = [speech.task.model_class]
    _set_dropout(config, settings)
    plan(config, recipe.layout, recipe.options, model_class=getattr(transformers, speech.task.model_class))

    if in_group:
        join_processes()
    world = world_group() if in_group else Group()

    def checked(clips: Sequence[Clip]) -> list[Problem]:
        return find_problems(clips, speech.task.check, speech.sound.window, on_check, world)

    clips, digest = _clips(speech.training), identity.rows_digest([each.clips for each in speech.training])
    problems = _left_out(earlier, digest, speech, settings) if earlier else []
    if not earlier or earlier.version == 1:
        out = {problem[:2] for problem in problems}
        problems += checked([clip for clip in clips if (clip.listed_in, clip.row) not in out])
    unread = [problem for manifest in (*speech.training, *speech.held_out) for problem in manifest.problems]
    held_out_problems = checked(_clips(speech.held_out)) if speech.held_out else []
    skipped = refuse_or_skip([*unread, *problems, *held_out_problems], settings.skip_bad_rows)
    training = _data_sets(names, speech.training, problems)
    held_out = _data_sets(held_out_names, speech.held_out, held_out_problems)

    rows, held_out_rows = ([row for data in sets for row in data.rows] for sets in (training, held_out))
    causes = {problem[:2]: problem.cause for problem in problems}
    record = Record(
        **recipe.stored(),
        data=digest,
        classifier=speech.labelled,
        bad_rows=[(index, causes[at]) for index, c in enumerate(clips) if (at := (c.listed_in, c.row)) in causes],
        skipped_rows=skipped,
        audio=identity.audio_marks(rows),
        held_out=identity.rows_digest([data.rows for data in held_out]) if held_out else "",
    )
    if earlier and earlier.version > 1:
        _require_same_sound(earlier, record, rows, folder)
        _require_comparable_scores(earlier, record, folder)
    if not recipe.options.merge_padding:
        suggest_merging(speech.sound, rows)
    if not set(map(_place, held_out_rows)).isdisjoint(map(_place, rows)):
        logger.warning("some held-out clips are trained on too, so their scores say little about new recordings.")
    return Job(recipe, config, speech.task, training, held_out, record)


def _with_full_model_name(settings: Settings) -> Settings:
    model = full_model_name(settings.model)
    model = Path(model).resolve() if Path(model).is_dir() else model
    if model == settings.output.resolve():
        raise OptionError("--output is the folder of --model, which a resumed run needs unchanged. Choose another.")
    return dataclasses.replace(settings, model=str(model))


def _require_extras(settings: Settings) -> None:
    for name, package in (("lora", "peft"), ("tensorboard", "tensorboard")):
        if getattr(settings, name) and importlib.util.find_spec(package) is None:
            raise OptionError(f"{flag(name)} needs the {package} package: pip install {package}")


def _set_dropout(config: Any, settings: Settings) -> None:
    if settings.dropout is None:
        return
    if settings.dropout > config.dropout and not math.isclose(settings.dropout, config.dropout):
        logger.warning(
            "this model was trained with a dropout of %g, and --dropout %g may raise its loss tenfold at first.%s "
            "The saved config keeps the new value.",
            config.dropout,
            settings.dropout,
            " The frozen encoder gets it too, and cannot adapt." * settings.freeze_encoder,
        )
    config.dropout = settings.dropout


def _clips(manifests: Sequence[Manifest]) -> list[Clip]:
    return [clip for manifest in manifests for clip in manifest.clips]


def _data_sets(names: Sequence[str], manifests: Sequence[Manifest], problems: Sequence[Problem]) -> list[DataSet]:
    return [DataSet(name, usable_clips(manifest, problems)) for name, manifest in zip(names, manifests, strict=True)]


def _left_out(earlier: Record, digest: str, speech: Speech, settings: Settings) -> list[Problem]:
    """The rows that the run skipped. Checking again would hold up every resume, and could change which are in."""
    folder, clips = RunFolder(settings.output), _clips(speech.training)
    try:
        if earlier.version == 1:
            problems = first_release.skipped_rows(earlier, settings, speech.training)
        elif earlier.data == digest:
            problems = [Problem(clips[at].listed_in, clips[at].row, cause) for at, cause in earlier.bad_rows]
        else:
            problems = None
    except (IndexError, TypeError, ValueError):
        raise damaged(folder.record, "its bad_rows are not rows of the data") from None
    if problems is None:
        data = ", ".join(map(str, settings.data))
        raise DataError(f"The rows of {data} are not those of the run in {folder.path}. {start_anew(folder)}")
    return problems


def _require_same_sound(earlier: Record, record: Record, rows: Sequence[Clip], folder: RunFolder) -> None:
    if earlier.audio != record.audio:
        changed = identity.changed_recordings(rows, earlier.audio, record.audio)
        listing = "".join(f"\n  {Problem(clip.listed_in, clip.row, clip.path)}" for clip in changed[:10])
        raise DataError(
            f"{len(changed):,} of the recordings have changed or gone since the run in {folder.path} began:{listing}\n"
            f"Restore them. {start_anew(folder)}"
        )


def _require_comparable_scores(earlier: Record, record: Record, folder: RunFolder) -> None:
    if earlier.held_out != record.held_out and all(each.settings.get("keep_best") for each in (earlier, record)):
        raise DataError(
            f"The held-out rows are not those by which the run in {folder.path} chose its best step. "
            "Give those, or add --no-keep-best."
        )


def _place(clip: Clip) -> object:
    return clip.embedded or (os.path.abspath(clip.path), clip.offset)
