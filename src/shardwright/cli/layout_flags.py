"""The flags for the fields of `Layout` and `Options`, shared by the commands that train or plan."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardwright.config import Layout, Options
from shardwright.errors import OptionError

MODEL = Annotated[str, typer.Argument(help="A hub name or a folder.")]
MODEL_CLASS = Annotated[
    str | None,
    typer.Option(help="A class in transformers, such as BertForTokenClassification. Default: the saved one."),
]

_FLAGS: dict[str, tuple[Any, str]] = {
    "tp": (int, "Tensor-parallel ranks: each layer is split between them."),
    "pp": (int, "Pipeline ranks: each holds some of the layers."),
    "dp": (int, "Data-parallel ranks: each takes a share of the batch."),
    "sequence_parallel": (bool, "Also split activations by position over the --tp ranks."),
    "zero": (int, "What --dp ranks shard: 0 nothing, 2 state between steps, 3 also within a step."),
    "fp8_communication": (bool, "Send activations and their gradients in 8 bits. Lossy."),
    "schedule": (str, "Pipeline schedule: gpipe, 1f1b, interleaved or zbv."),
    "microbatches": (int | None, "Parts that a rank's batch is run in. Default: one per pipeline stage."),
    "stages_per_rank": (int | None, "Pipeline stages on each rank. Default: what the schedule needs."),
    "layers_per_stage": (str | None, "Layers in each stage, such as 3,-1; each -1 shares the rest."),
    "precision": (str, "Type of the products: fp32, bf16 or fp16. Weights stay in fp32."),
    "fuse": (bool, "Fused attention and norms, and the loss in slices."),
    "compile": (bool, "Compile each layer."),
    "recompute": (float, "Fraction of layers that recompute their activations, from 0 to 1."),
    "vocab_multiple": (int, "Pad each rank's vocabulary to a multiple of this in products."),
}


def _layer_counts(text: str) -> list[int]:
    try:
        return [int(count) for count in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise OptionError(f"--layers-per-stage takes whole numbers, such as 3,-1, not {text!r}.") from None


def with_layout_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's keyword-only `layout` and `options` parameters into one flag per field."""
    groups = {"layout": Layout, "options": Options}
    own = inspect.signature(command, eval_str=True).parameters
    parameters = [parameter for name, parameter in own.items() if name not in groups]
    for group in groups.values():
        for field in dataclasses.fields(group):
            kind, text = _FLAGS[field.name]
            annotation = Annotated[kind, typer.Option(help=text)]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(
                    field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
                )
            )

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        if flags["layers_per_stage"] is not None:
            flags["layers_per_stage"] = _layer_counts(flags["layers_per_stage"])
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        command(**flags)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
