"""`shardwright plan`."""

from __future__ import annotations

import json

from shardwright.cli.flags import COMMON, NAME, ON, TEXT, WHOLE, Flag, FlagGroup, Given, with_flags
from shardwright.cli.layout_flags import LAYOUT, MODEL_CLASS, OPTIONS, ModelName
from shardwright.cli.terminal import emit
from shardwright.common.options import flag
from shardwright.common.validation import require_count
from shardwright.errors import OptionError
from shardwright.parallel.layout import Layout, Options

_PLAN = FlagGroup(
    COMMON,
    MODEL_CLASS,
    Flag("processes", WHOLE, "Refuse a layout that needs another number.", envvar="WORLD_SIZE"),
    Flag("memory", TEXT, "What each of --processes has, such as 80GB. With it, the best layouts that fit are listed."),
    Flag(
        "batch_size", WHOLE, "With --memory: the rows of a step, over all ranks. Default: 8, or one for each process."
    ),
    Flag("sequence_length", WHOLE, "With --memory: the tokens in a row. Default: the model's usual number."),
    Flag("device", NAME, "With --memory: cuda or cpu. Default: cuda, unless the processes could run on this CPU."),
    Flag("processes_per_host", WHOLE, "With --memory. Default: 8."),
    Flag("json", ON, "Print one JSON object."),
)
_BUDGET = ("memory", "batch_size", "sequence_length", "device", "processes_per_host")
_SHOWN = 4


@with_flags(own=_PLAN, layout=LAYOUT, options=OPTIONS)
def plan(model: ModelName, *, own: Given, layout: Given, options: Given) -> None:
    """Show what a layout replaces and what each rank holds, or choose a layout, without loading weights."""
    require_count("--processes", own.get("processes", 1))
    budget = {name: own[name] for name in _BUDGET if name in own}
    if "memory" in budget:
        return _choose(model, own, budget, layout, Options(**options))
    if budget:
        raise OptionError(f"{flag(min(budget))} is for choosing a layout. Add --memory, such as 80GB.")
    arguments = (model, Layout(**layout), Options(**options))

    from shardwright.parallel.api import functions
    from shardwright.parallel.rewrite.skeleton import class_named

    found = functions.plan(*arguments, model_class=class_named(own.get("model_class")), processes=own.get("processes"))
    emit(f"{json.dumps(found.to_dict()) if own.get('json') else found}\n")


def _choose(name: str, own: Given, budget: Given, layout: Given, options: Options) -> None:
    if "processes" not in own:
        raise OptionError("--memory is what each process has. Add --processes.")
    if fixed := layout.keys() - {"microbatches"}:
        raise OptionError(f"With --memory the layout is chosen, so leave out {flag(min(fixed))}.")

    from shardwright.parallel.api.functions import model_to_plan
    from shardwright.parallel.autolayout import report
    from shardwright.parallel.autolayout.search import Budget, LayoutSearch
    from shardwright.parallel.rewrite.skeleton import class_named

    budget = {"processes": own["processes"], "batch_size": max(own["processes"], 8)} | budget
    wanted = Budget(**budget, microbatches=[Layout(**layout).microbatches])
    model = model_to_plan(name, class_named(own.get("model_class")))
    search = LayoutSearch(model, wanted, options)
    best = search.best(_SHOWN)
    text = report.as_text(type(model).__name__, search.work, best)
    emit(f"{json.dumps({'choices': report.as_data(best)}) if own.get('json') else text}\n")
