"""`shardwright plan`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from shardwright.cli.flags import COMMON, NAME, ON, TEXT, WHOLE, Flag, FlagGroup, Given, Kind, list_of, with_flags
from shardwright.cli.layout_flags import LAYOUT, MODEL_CLASS, OPTIONS, ModelName
from shardwright.cli.terminal import emit
from shardwright.common.options import flag
from shardwright.common.validation import require_count
from shardwright.errors import OptionError
from shardwright.parallel.layout import Layout, Options

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAMES = Kind("A,B", "names, such as q_proj,v_proj", list_of(str))
_PLAN = FlagGroup(
    COMMON,
    MODEL_CLASS,
    Flag("processes", WHOLE, "The number of processes. A layout that needs another is refused.", envvar="WORLD_SIZE"),
    Flag("memory", TEXT, "What each of --processes has, such as 80GB. With it, the best layouts that fit are listed."),
    Flag(
        "batch_size", WHOLE, "With --memory: the rows of a step, over all ranks. Default: 8, or one for each process."
    ),
    Flag("sequence_length", WHOLE, "With --memory: the tokens in a row. Default: the model's usual number."),
    Flag("device", NAME, "With --memory: cuda or cpu. Default: cuda, unless the processes could run on this CPU."),
    Flag("processes_per_host", WHOLE, "With --memory: the processes on each host. Default: 8."),
    Flag("lora", WHOLE, "Plan for adapters of this rank, on a frozen model."),
    Flag("lora_targets", _NAMES, "The linear layers to adapt. Default: all in attention and MLPs."),
    Flag("json", ON, "Print one JSON object."),
)
_BUDGET = ("memory", "batch_size", "sequence_length", "device", "processes_per_host")
_SHOWN = 4


@with_flags(own=_PLAN, layout=LAYOUT, options=OPTIONS)
def plan(model: ModelName, *, own: Given, layout: Given, options: Given) -> None:
    """Show what a layout replaces and what each rank holds, or choose a layout, without loading weights."""
    for name in ("processes", "lora"):
        require_count(flag(name), own.get(name, 1))
    if "lora" not in own and (own.get("lora_targets") or options.get("frozen_dtype")):
        needless = "lora_targets" if own.get("lora_targets") else "frozen_dtype"
        raise OptionError(f"{flag(needless)} is for a frozen model with adapters. Add --lora, such as --lora 16.")
    budget = {name: own[name] for name in _BUDGET if name in own}
    if "memory" in budget:
        return _choose(model, own, budget, layout, options)
    if budget:
        raise OptionError(f"{flag(min(budget))} is for choosing a layout. Add --memory, such as 80GB.")
    given = Layout(**layout)
    Options(**options)  # A mistake is told before the long imports.

    import torch

    from shardwright.parallel.api import functions

    chosen = _with_precision(options, "cuda" if torch.cuda.is_available() else "cpu")
    found = functions.plan(_skeleton(model, own), given, chosen, processes=own.get("processes"))
    emit(f"{json.dumps(found.to_dict()) if own.get('json') else f'{found}{_assumed(own, found.options)}'}\n")


def _choose(name: str, own: Given, budget: Given, layout: Given, options: Given) -> None:
    if "processes" not in own:
        raise OptionError("--memory is what each process has. Add --processes.")
    if fixed := layout.keys() - {"microbatches"}:
        raise OptionError(f"With --memory the layout is chosen, so leave out {flag(min(fixed))}.")
    count = Layout(**layout).microbatches
    Options(**options)

    from shardwright.parallel.autolayout import hardware, report
    from shardwright.parallel.autolayout.search import ANY_COUNT, Budget, LayoutSearch

    processes = own["processes"]
    usual = {"processes": processes, "batch_size": max(processes, 8), "device": hardware.usual_device(processes)}
    wanted = Budget(**usual | budget, microbatches=[count] if count else ANY_COUNT)
    model = _skeleton(name, own)
    search = LayoutSearch(model, wanted, _with_precision(options, (usual | budget)["device"]))
    best = search.best(_SHOWN)
    text = report.as_text(type(model).__name__, search.work, best) + _assumed(own, best[0].options)
    emit(f"{json.dumps({'choices': report.as_data(best)}) if own.get('json') else text}\n")


def _skeleton(name: str, own: Given) -> PreTrainedModel:
    from shardwright.parallel.api.functions import model_to_plan
    from shardwright.parallel.autolayout.adapters import adapted_skeleton
    from shardwright.parallel.rewrite.skeleton import class_named, read_config

    model_class = class_named(own.get("model_class"))
    if "lora" in own:
        return adapted_skeleton(read_config(name), model_class, own["lora"], own.get("lora_targets", ()))
    return model_to_plan(name, model_class)


def _with_precision(options: Given, device: str) -> Options:
    from shardwright.parallel.autolayout.hardware import has_bf16

    usual: Given = {"precision": "bf16"} if has_bf16(device) else {}
    return Options(**usual | options)


def _assumed(own: Given, options: Options) -> str:
    """A sentence with the flags that a run needs beside its layout's, to be as planned."""
    values = {
        "precision": options.precision != "fp32" and options.precision,
        "lora": own.get("lora"),
        "lora_targets": ",".join(own.get("lora_targets", ())),
        "frozen_dtype": options.frozen_dtype,
    }
    flags = " ".join(f"{flag(name)} {value}" for name, value in values.items() if value)
    return f"\nThis is for a run with {flags}." if flags else ""
