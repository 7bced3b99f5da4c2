"""`shardwright plan`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from shardwright.cli.layout_flags import MODEL, MODEL_CLASS, with_layout_flags
from shardwright.config import Layout, Options


@with_layout_flags
def plan(
    model: MODEL,
    model_class: MODEL_CLASS = None,
    processes: Annotated[
        int | None, typer.Option(min=1, envvar="WORLD_SIZE", help="Refuse a layout that needs another number.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    layout: Layout,
    options: Options,
) -> None:
    """Show what a layout replaces and what each rank holds, without loading weights."""
    from shardwright.rewrite.skeleton import class_named
    from shardwright.training import api

    found = api.plan(model, layout, options, model_class=class_named(model_class), processes=processes)
    print(json.dumps(found.to_dict()) if as_json else found)
