"""Everything that can be refused, before a rank starts or a weight is read."""

from __future__ import annotations

import dataclasses
import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from shardwright.common.processes import Group, join_processes, world_group
from shardwright.errors import DataError, OptionError
from shardwright.parallel.api.functions import plan
from shardwright.parallel.comm.launch import joins_group
from shardwright.parallel.layout import Options, world_size
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.store.names import full_model_name
from shardwright.tuning.data import digests
from shardwright.tuning.data.checks import OnProgress, refuse_doubts, refuse_or_skip, set_names, usable_rows
from shardwright.tuning.data.rows import Listing, Problem, Row
from shardwright.tuning.data.sources import shard_doubts
from shardwright.tuning.run import same_data
from shardwright.tuning.run.choice import with_chosen_layout
from shardwright.tuning.run.folder import RunFolder
from shardwright.tuning.run.lora import lora_config, with_lora_of
from shardwright.tuning.run.recipe import Recipe, compare
from shardwright.tuning.run.record import VERSION, RunRecord
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.adapters import Start, find_start
from shardwright.tuning.tasks.speech import is_on_recordings, open_speech
from shardwright.tuning.tasks.task import Dataset, Subset, Task, Trainable
from shardwright.tuning.tasks.texts import open_texts

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

_STRAY = 0.01  # Public test sets repeat a few training rows. More than this share is a mistake.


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
    start: Start
    lora: LoraConfig | None

    @property
    def settings(self) -> Settings:
        return self.recipe.settings


def prepare(recipe: Recipe, on_check: OnProgress | None = None) -> Job:
    """Check the output folder, the model, the layout and every row. Under torchrun it is collective."""
    in_group = joins_group(world_size(recipe.layout))
    settings, start = _with_start(recipe.settings)
    recipe = recipe._replace(settings=settings)
    if start.is_on_4_bits and recipe.options.frozen_dtype is None:
        recipe = recipe._replace(options=dataclasses.replace(recipe.options, frozen_dtype="nf4"))
    _require_extras(settings, recipe.options)
    names = set_names(settings.data)
    held_out_names = set_names(settings.eval_data)
    folder = RunFolder(settings.output)
    if (earlier := folder.earlier_run(settings.resume, settings.overwrite, bool(settings.lora))) and not recipe.open:
        compare(earlier, recipe, folder)
    if in_group:
        join_processes()
    world = world_group() if in_group else Group()
    dataset = _open_dataset(dataclasses.replace(settings, model=start.source), earlier, world)
    # A run's doubts were settled when it began, and its digest holds it to the same rows.
    new_held_out = not earlier or not same_data.has_same_names(earlier, "eval_data", settings)
    refuse_doubts(_doubts(dataset, settings, not earlier, new_held_out))
    config = dataset.config
    task = dataset.task
    config.architectures = [task.model_class]
    lora = lora_config(settings, start, dataset)
    if recipe.open:
        recipe = with_chosen_layout(recipe, dataset, lora)
        if earlier:
            compare(earlier, recipe, folder)
    skeleton = build_skeleton(config, getattr(transformers, task.model_class))
    plan(skeleton.train(settings.train_batch_norm), recipe.layout, recipe.options)

    listed = _rows(dataset.training)
    known = same_data.skipped_rows(earlier, dataset, settings) if earlier else None
    problems = known or []
    # An earlier release checked less, but recordings that it marked need not be decoded again.
    if known is None or (earlier and earlier.version < VERSION and not earlier.audio):
        out = {problem[:2] for problem in problems}
        problems += dataset.problems([row for row in listed if (row.listed_in, row.row) not in out], on_check, world)
    listings = [*dataset.training, *dataset.held_out]
    unread = [problem for listing in listings for problem in listing.problems]
    held_out_problems = dataset.problems(_rows(dataset.held_out), on_check, world) if dataset.held_out else []
    all_problems = [*unread, *problems, *held_out_problems]
    skips = settings.skip_bad_rows or (earlier is not None and _may_skip(earlier, all_problems, known is None))
    skipped = refuse_or_skip(listings, all_problems, skips)
    training = _subsets(task, names, dataset.training, problems)
    held_out = _subsets(task, held_out_names, dataset.held_out, held_out_problems)
    if (
        held_out
        and not settings.allow_eval_overlap
        and not (earlier and earlier.held_out == _digest(dataset, held_out))
    ):
        held_out = _unseen(
            dataset, training, held_out, refuses=new_held_out or not earlier or earlier.version == VERSION
        )

    rows = _rows(training)
    causes = {problem[:2]: problem.cause for problem in problems}
    record = RunRecord(
        **recipe.stored(),
        data=_digest(dataset, dataset.training),
        classifier=dataset.labelled,
        bad_rows=[(index, causes[at]) for index, r in enumerate(listed) if (at := (r.listed_in, r.row)) in causes],
        skipped_rows=skipped,
        audio=digests.audio_marks(dataset.recordings(rows)),
        uncued=list(dataset.uncued),
        held_out=_digest(dataset, held_out) if held_out else "",
    )
    if earlier:
        same_data.require_same(earlier, record, dataset, training, settings)
    dataset.advise(rows, recipe.options)
    return Job(recipe, config, task, training, held_out, record, dataset.trainable, dataset.unit, start, lora)


def _open_dataset(settings: Settings, earlier: RunRecord | None, world: Group) -> Dataset:
    was_labelled = earlier.classifier if earlier else None
    if not is_on_recordings(settings):
        return open_texts(settings, was_labelled)
    return open_speech(settings, was_labelled, earlier.uncued if earlier else (), world)


def _with_start(settings: Settings) -> tuple[Settings, Start]:
    """The settings with the model's full name and an adapter's own, and where that model is."""
    model = full_model_name(settings.model)
    model = str(Path(model).resolve() if Path(model).is_dir() else model)
    start = find_start(model, settings.revision)
    for folder in (start.source, start.weights):
        if RunFolder(settings.output).may_replace(Path(folder)):
            raise OptionError(f"--output holds {folder}, the folder of --model or its base. A run needs it unchanged.")
    return with_lora_of(start, dataclasses.replace(settings, model=model)), start


def _require_extras(settings: Settings, options: Options) -> None:
    needs = {name: f"--report-to {name}" for name in settings.trackers}
    if settings.trackers:
        needs["accelerate"] = "--report-to"
    if settings.lora:
        needs["peft"] = "--lora"
    if settings.optimizer == "adamw_8bit":
        needs["bitsandbytes"] = "--optimizer adamw_8bit"
    if options.frozen_dtype == "nf4":
        if not settings.lora:
            raise OptionError("--frozen-dtype nf4 keeps a model in 4 bits under its adapters. Add --lora, such as 8.")
        needs["bitsandbytes"] = "--frozen-dtype nf4"
    for package, asked in needs.items():
        if importlib.util.find_spec(package) is None:
            raise OptionError(f"{asked} needs the {package} package: pip install {package}")


def _rows(sets: Sequence[Listing[Row] | Subset[Row]]) -> list[Row]:
    return [row for each in sets for row in each.rows]


def _subsets(task: Task, names: Sequence[str], listings: Sequence[Listing], problems: list[Problem]) -> list[Subset]:
    return [
        Subset(name, [block for row in usable_rows(listing, problems) for block in task.blocks(row)])
        for name, listing in zip(names, listings, strict=True)
    ]


def _digest(dataset: Dataset, sets: Sequence[Listing | Subset]) -> str:
    return dataset.digest([each.rows for each in sets], VERSION)


def _doubts(dataset: Dataset, settings: Settings, training: bool, held_out: bool) -> list[str]:
    """Why the `training` rows, or the `held_out` ones, may not be what the user meant."""
    doubts = []
    if training:
        doubts += [doubt for listing in dataset.training for doubt in listing.doubts]
        doubts += dataset.doubts(settings)
    if held_out:
        doubts += [doubt for listing in dataset.held_out for doubt in listing.doubts]
    if not settings.allow_missing_shards:
        settled = [] if training else shard_doubts(settings.data)
        found = shard_doubts([*settings.data, *settings.eval_data]) if held_out else []
        doubts += [doubt for doubt in found if doubt not in settled]
    return list(dict.fromkeys(doubts))


def _may_skip(earlier: RunRecord, problems: Sequence[Problem], reread: bool) -> bool:
    """A run goes on without rows that its release did not know to be bad, and then never misses them."""
    if earlier.version < VERSION:
        return earlier.version > 1 or reread
    return len({problem[:2] for problem in problems}) <= earlier.skipped_rows


def _unseen(dataset: Dataset, training: Sequence[Subset], held_out: Sequence[Subset], refuses: bool) -> list[Subset]:
    """The held-out sets, less their few rows that are trained on too."""
    sets = []
    for each in held_out:
        shared = dataset.shared(each.rows, _rows(training))
        seen = [row for row, is_shared in zip(each.rows, shared, strict=True) if is_shared]
        if seen:
            found = f"{len(seen):,} of the {len(each.rows):,} held-out {dataset.unit} of {each.name} are trained on too"
            found += f", such as row {seen[0].row} of {seen[0].listed_in}"
            if len(seen) <= _STRAY * len(each.rows):
                logger.warning("%s. They are not scored.", found)
                each = Subset(each.name, [row for row, out in zip(each.rows, shared, strict=True) if not out])
            elif refuses:
                raise DataError(f"{found}. Hold out others, or add --allow-eval-overlap to score them all the same.")
            else:
                logger.warning("%s, as they have been since the run began.", found)
        sets.append(each)
    return sets
