"""`shardwright plan`."""

from __future__ import annotations

import json

from shardwright.cli.flags import COMMON, ON, WHOLE, Flag, Given, Group, with_flags
from shardwright.cli.layout_flags import LAYOUT, MODEL_CLASS, OPTIONS, ModelName
from shardwright.cli.terminal import emit
from shardwright.config import Layout, Options, require_count

_PLAN = Group(
    COMMON,
    MODEL_CLASS,
    Flag("processes", WHOLE, "Refuse a layout that needs another number.", envvar="WORLD_SIZE"),
    Flag("json", ON, "Print one JSON object."),
)


@with_flags(own=_PLAN, layout=LAYOUT, options=OPTIONS)
def plan(model: ModelName, *, own: Given, layout: Given, options: Given) -> None:
    """Show what a layout replaces and what each rank holds, without loading weights."""
    require_count("--processes", own.get("processes", 1))
    arguments = (model, Layout(**layout), Options(**options))

    from shardwright.rewrite.skeleton import class_named
    from shardwright.training import api

    found = api.plan(*arguments, model_class=class_named(own.get("model_class")), processes=own.get("processes"))
    emit(f"{json.dumps(found.to_dict()) if own.get('json') else found}\n")
