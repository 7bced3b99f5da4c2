"""The flags for the fields of `Layout` and `Options`, shared by the commands that train or plan."""

from __future__ import annotations

from typing import Annotated

import typer

from shardwright.cli.flags import TEXT, Flag, FlagGroup, flags_of
from shardwright.parallel.layout import Layout, Options

ModelName = Annotated[str, typer.Argument(help="A hub name or a folder.")]
MODEL_CLASS = Flag(
    "model_class", TEXT, "A class in transformers, such as BertForTokenClassification. Default: the saved one."
)

LAYOUT = FlagGroup("Layout", *flags_of(Layout).values())
OPTIONS = FlagGroup("Computation", *flags_of(Options).values())
