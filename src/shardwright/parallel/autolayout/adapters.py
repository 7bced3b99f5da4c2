"""A weightless model with LoRA, as `ParallelModel.from_pretrained` would hold it, for `plan` to count."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardwright.common.adapting import ready_for_peft
from shardwright.errors import OptionError
from shardwright.parallel.derive.regions import is_expert
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.skeleton import build_skeleton, core_of
from shardwright.parallel.rewrite.structure import without_numbers


def adapted_skeleton(
    config: PreTrainedConfig, model_class: type | None, rank: int, targets: Sequence[str]
) -> PreTrainedModel:
    """Its base is frozen, in the type that it was saved in. With no `targets`, all attention and MLPs are adapted."""
    if importlib.util.find_spec("peft") is None:
        raise OptionError("--lora needs the peft package: pip install peft")
    import peft

    model = build_skeleton(config, model_class)
    if config.dtype == torch.bfloat16:
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    paths = _paths(model, targets)
    transposed = all(isinstance(model.get_submodule(path), Conv1D) for path in paths)
    lora = peft.LoraConfig(r=rank, target_modules=paths, fan_in_fan_out=transposed)
    with torch.device("meta"), ready_for_peft(model):
        return core_of(peft.get_peft_model(model, lora))


def adaptable(model: nn.Module) -> list[str]:
    """The paths of the linear layers whose adapters can be merged, which a tied one's cannot."""
    places = parameter_paths(model)
    linears = ((path, module) for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
    return [path for path, module in linears if len(places[module.weight]) == 1]


def targeted(names: Sequence[str], usable: Sequence[str]) -> list[str]:
    """The `usable` paths that end in one of `names`. PEFT would pass over a name that matches none."""
    found = []
    for name in names:
        if not (matched := [path for path in usable if fnmatchcase(f".{path}", f"*.{name}")]):
            known = list(dict.fromkeys(path.rpartition(".")[2] for path in usable))
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1, 0.75))
            raise OptionError(
                f"--lora-targets has {name!r}, which is no linear layer that can take an adapter.{hint} Those that "
                f"are not frozen, tied or in a new head are: {', '.join(known)}."
            )
        found += matched
    return list(dict.fromkeys(found))


def _paths(model: nn.Module, targets: Sequence[str]) -> list[str]:
    if list(targets) not in ([], ["all-linear"]):
        return targeted(targets, adaptable(model))
    in_layers = (path for path in adaptable(model) if "*" in without_numbers(path) and not is_expert(path))
    if found := [path for path in in_layers if not path.endswith((".gate", ".router"))]:
        return found
    raise OptionError(f"{type(model).__name__} has no linear layers in attention or MLPs for --lora to adapt.")
