"""Everything that can be refused, before a rank starts or a weight is read."""

from __future__ import annotations

import dataclasses
import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import transformers

from shardwright.common.processes import Group, join_processes, world_group
from shardwright.errors import DataError, OptionError
from shardwright.parallel.api.functions import plan
from shardwright.parallel.comm.launch import joins_group
from shardwright.parallel.layout import world_size
from shardwright.store.names import full_model_name
from shardwright.tuning.data import digests
from shardwright.tuning.data.checks import OnProgress, refuse_or_skip, set_names, usable_rows
from shardwright.tuning.data.clips import Clip, Manifest
from shardwright.tuning.data.rows import Listing, Problem, Row
from shardwright.tuning.run import first_release
from shardwright.tuning.run.choice import with_chosen_layout
from shardwright.tuning.run.folder import RunFolder
from shardwright.tuning.run.recipe import Recipe, compare, start_anew
from shardwright.tuning.run.record import RunRecord, damaged
from shardwright.tuning.settings import Settings, flag
from shardwright.tuning.tasks.speech import open_speech
from shardwright.tuning.tasks.task import Dataset, Subset, Task, Trainable
from shardwright.tuning.tasks.texts import open_texts, takes_text

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked run, as each rank gets it. `record` is what identifies the run in its folder."""

    recipe: Recipe
    config: PreTrainedConfig
    task: Task
    training: Sequence[Subset]
    held_out: Sequence[Subset]
    record: RunRecord
    trainable: Trainable
    unit: str

    @property
    def settings(self) -> Settings:
        return self.recipe.settings


def prepare(recipe: Recipe, on_check: OnProgress | None = None) -> Job:
    """Check the output folder, the model, the layout and every row. Under torchrun it is collective."""
    in_group = joins_group(world_size(recipe.layout))
    settings = _with_full_model_name(recipe.settings)
    recipe = recipe._replace(settings=settings)
    _require_extras(settings)
    names = set_names(settings.data)
    held_out_names = set_names(settings.eval_data)
    folder = RunFolder(settings.output)
    if (earlier := folder.earlier_run(settings.resume, settings.overwrite, bool(settings.lora))) and not recipe.open:
        compare(earlier, recipe, folder)
    was_labelled = earlier.classifier if earlier else None
    open_dataset = open_texts if takes_text(settings.model) else open_speech
    dataset: Dataset = open_dataset(settings, was_labelled)
    config = dataset.config
    task = dataset.task
    config.architectures = [task.model_class]
    if recipe.open:
        recipe = with_chosen_layout(recipe, dataset)
        if earlier:
            compare(earlier, recipe, folder)
    plan(config, recipe.layout, recipe.options, model_class=getattr(transformers, task.model_class))

    if in_group:
        join_processes()
    world = world_group() if in_group else Group()
    listed = _rows(dataset.training)
    digest = dataset.digest([each.rows for each in dataset.training])
    problems = _left_out(earlier, digest, dataset, settings) if earlier else []
    if not earlier or earlier.version == 1:
        out = {problem[:2] for problem in problems}
        problems += dataset.problems([row for row in listed if (row.listed_in, row.row) not in out], on_check, world)
    unread = [problem for listing in (*dataset.training, *dataset.held_out) for problem in listing.problems]
    held_out_problems = dataset.problems(_rows(dataset.held_out), on_check, world) if dataset.held_out else []
    skipped = refuse_or_skip([*unread, *problems, *held_out_problems], settings.skip_bad_rows)
    training = _subsets(names, dataset.training, problems)
    held_out = _subsets(held_out_names, dataset.held_out, held_out_problems)

    rows = _rows(training)
    causes = {problem[:2]: problem.cause for problem in problems}
    record = RunRecord(
        **recipe.stored(),
        data=digest,
        classifier=dataset.labelled,
        bad_rows=[(index, causes[at]) for index, r in enumerate(listed) if (at := (r.listed_in, r.row)) in causes],
        skipped_rows=skipped,
        audio=digests.audio_marks(dataset.recordings(rows)),
        held_out=dataset.digest([data.rows for data in held_out]) if held_out else "",
    )
    if earlier and earlier.version > 1:
        _require_same_sound(earlier, record, dataset.recordings(rows), folder)
        _require_comparable_scores(earlier, record, folder)
    dataset.advise(rows, recipe.options)
    if not set(map(dataset.identity, _rows(held_out))).isdisjoint(map(dataset.identity, rows)):
        logger.warning("some held-out %s are trained on too, so their scores say little about new ones.", dataset.unit)
    return Job(recipe, config, task, training, held_out, record, dataset.trainable, dataset.unit)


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


def _rows(sets: Sequence[Listing[Row] | Subset[Row]]) -> list[Row]:
    return [row for each in sets for row in each.rows]


def _subsets(names: Sequence[str], listings: Sequence[Listing[Row]], problems: Sequence[Problem]) -> list[Subset[Row]]:
    return [Subset(name, usable_rows(listing, problems)) for name, listing in zip(names, listings, strict=True)]


def _left_out(earlier: RunRecord, digest: str, dataset: Dataset, settings: Settings) -> list[Problem]:
    """The rows that the run skipped. Checking again would hold up every resume, and could change which are in."""
    folder = RunFolder(settings.output)
    rows = _rows(dataset.training)
    try:
        if earlier.version == 1:
            problems = first_release.skipped_rows(earlier, settings, cast(Sequence[Manifest], dataset.training))
        elif earlier.data == digest:
            problems = [Problem(rows[at].listed_in, rows[at].row, cause) for at, cause in earlier.bad_rows]
        else:
            problems = None
    except (IndexError, TypeError, ValueError):
        raise damaged(folder.record, "its bad_rows are not rows of the data") from None
    if problems is None:
        data = ", ".join(map(str, settings.data))
        raise DataError(f"The rows of {data} are not those of the run in {folder.path}. {start_anew(folder)}")
    return problems


def _require_same_sound(earlier: RunRecord, record: RunRecord, rows: Sequence[Clip], folder: RunFolder) -> None:
    if earlier.audio != record.audio:
        changed = digests.changed_recordings(rows, earlier.audio, record.audio)
        listing = "".join(f"\n  {Problem(clip.listed_in, clip.row, clip.path)}" for clip in changed[:10])
        raise DataError(
            f"{len(changed):,} of the recordings have changed or gone since the run in {folder.path} began:{listing}\n"
            f"Restore them. {start_anew(folder)}"
        )


def _require_comparable_scores(earlier: RunRecord, record: RunRecord, folder: RunFolder) -> None:
    if earlier.held_out != record.held_out and all(each.settings.get("keep_best") for each in (earlier, record)):
        raise DataError(
            f"The held-out rows are not those by which the run in {folder.path} chose its best step. "
            "Give those, or add --no-keep-best."
        )
