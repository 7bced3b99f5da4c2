"""Scoring a text model, by the figures that `finetune` gives its held-out rows."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from shardwright.common.cpu import use_threads
from shardwright.common.options import flag
from shardwright.common.processes import Group
from shardwright.common.validation import require_choice
from shardwright.errors import OptionError
from shardwright.parallel.api import planning
from shardwright.parallel.api.functions import parallelize
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.comm.devices import use_device
from shardwright.parallel.layout import Options
from shardwright.tuning.data.checks import refuse_or_skip, set_names, usable_rows
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.evaluate.speech import Checks
from shardwright.tuning.run.held_out import evaluate_sets
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.adapters import base_of, load_whole, silenced
from shardwright.tuning.tasks.scores import RowResult, by_group, paired_change
from shardwright.tuning.tasks.task import RunStart, Subset
from shardwright.tuning.tasks.texts import TextDataset, open_texts

_PRECISIONS = ("fp32", "bf16", "fp16")


def score_texts(
    data: Sequence[Path], columns: Columns, models: Sequence[str], given: Mapping[str, Any], checks: Checks
) -> dict[str, Any]:
    """The report for the first of `models`, with its change from a second. Its `results` has an entry for each row."""
    if others := sorted(given.keys() - {"device", "dtype", "batch_size", "threads", "max_length"}):
        raise OptionError(f"{flag(others[0])} is for transcription, and {models[0]} takes text.")
    require_choice("--dtype", given.get("dtype", "fp32"), _PRECISIONS)
    use_device(given.get("device"))
    use_threads(given.get("threads"))
    sizes = {name: given[name] for name in ("batch_size", "max_length") if name in given}
    shared = {**columns.flags(), **sizes, "skip_bad_rows": checks.skip_bad_rows}
    each_settings = [Settings(data=data, model=model, output=Path(), **shared) for model in models]
    datasets = [open_texts(settings, None, learns=False) for settings in each_settings]
    if len({type(dataset.task) for dataset in datasets}) > 1:
        raise OptionError(f"--baseline {models[1]} has another task than {models[0]}, so it cannot be compared.")
    listings = datasets[0].training
    checks.refuse_unclear(listings)
    problems = [problem for listing in listings for problem in listing.problems]
    for dataset in datasets:
        problems += dataset.problems([row for listing in listings for row in listing.rows], checks.on_check, Group())
    skipped = refuse_or_skip(listings, list(dict.fromkeys(problems)), checks.skip_bad_rows)
    sets = [Subset(name, usable_rows(each, problems)) for name, each in zip(set_names(data), listings, strict=True)]
    started = time.perf_counter()
    task = datasets[0].task
    loss, results = _evaluated(datasets[0], each_settings[0], sets, given.get("dtype", "fp32"), checks)
    errors = task.measure.errors
    size = task.measure.size
    groups = by_group(results, "set", task.figures)
    report = {
        "loss": loss,
        **task.figures(results),
        "rows": len(results),
        "skipped_rows": skipped,
        "seconds": time.perf_counter() - started,
        "sets": {
            name: {"rows" if key == "clips" else key: v for key, v in each.items()} for name, each in groups.items()
        },
        "worst": sorted((r for r in results if r[errors]), key=lambda r: -r[errors] / r[size])[: checks.worst],
        "results": results,
    }
    if len(models) > 1:
        _, before = _evaluated(datasets[1], each_settings[1], sets, given.get("dtype", "fp32"), checks)
        if [each[size] for each in before] != [each[size] for each in results]:
            raise OptionError(f"--baseline {models[1]} cuts the rows into other tokens, so it cannot be compared.")
        then = [each[errors] for each in before]
        now = [each[errors] for each in results]
        report["baseline"] = paired_change(then, now, [each[size] for each in results])._asdict()
    return report


def _evaluated(
    dataset: TextDataset, settings: Settings, sets: Sequence[Subset], precision: Any, checks: Checks
) -> tuple[float, list[RowResult]]:
    task = dataset.task
    sets = [Subset(each.name, [block for row in each.rows for block in task.blocks(row)]) for each in sets]
    rows = [row for each in sets for row in each.rows]
    kind = getattr(transformers, task.model_class)
    options = Options(precision=precision)
    with silenced(planning.logger):
        if base_of(settings.model):
            parallel = parallelize(load_whole(settings.model, kind, dataset.config), None, options).eval()
        else:
            parallel = ParallelModel.from_pretrained(settings.model, None, options, kind, config=dataset.config)
    task.begin(RunStart(parallel, Group(), (), sets, {}))
    found = evaluate_sets(
        task, sets, parallel, Group(), settings.batch_size, 1, lambda done: checks.on_progress(done, len(rows))
    )
    assert found is not None
    checks.on_progress(len(rows), len(rows))
    return found[0], [{"file": row.listed_in, "row": row.row} | each for row, each in zip(rows, found[1], strict=True)]
