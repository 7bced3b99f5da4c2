"""A weightless model with LoRA, as `ParallelModel.from_pretrained` would hold it, for `plan` to count."""

from __future__ import annotations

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


def _paths(model: nn.Module, targets: Sequence[str]) -> list[str]:
    linears = [path for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    places = parameter_paths(model)
    linears = [path for path in linears if len(places[model.get_parameter(f"{path}.weight")]) == 1]
    if list(targets) in ([], ["all-linear"]):
        in_layers = (path for path in linears if "*" in without_numbers(path) and not is_expert(path))
        if found := [path for path in in_layers if not path.endswith((".gate", ".router"))]:
            return found
        raise OptionError(f"{type(model).__name__} has no linear layers in attention or MLPs for --lora to adapt.")
    matches = {name: [path for path in linears if fnmatchcase(f".{path}", f"*.{name}")] for name in targets}
    if missing := [name for name, paths in matches.items() if not paths]:
        known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linears))
        raise OptionError(
            f"--lora-targets has {missing[0]!r}, which is no untied linear layer. The model's are: {known}."
        )
    return list(dict.fromkeys(path for paths in matches.values() for path in paths))
