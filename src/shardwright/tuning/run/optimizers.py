"""The optimisers that `--optimizer` names. Each is set up so that AdamW's learning rate suits it."""

from __future__ import annotations

import re

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.errors import OptionError
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.rewrite.skeleton import core_of


def build_optimizers(name: str, parallel: ParallelModel, weight_decay: float) -> list[Optimizer]:
    """The optimisers that share the model's trainable parameters between them."""
    groups = parallel.parameter_groups(weight_decay=weight_decay)
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return [Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)]
    if name == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        return [AdamW8bit(groups)]
    optimizers: list[Optimizer] = []
    if name == "muon":
        hidden = _hidden_matrices(core_of(parallel.module))
        if not hidden:
            raise OptionError("--optimizer muon is for the matrices of a model's layers, and none of them trains.")
        own = [parameter for parameter in groups[0]["params"] if parameter in hidden]
        groups[0]["params"] = [parameter for parameter in groups[0]["params"] if parameter not in hidden]
        optimizers.append(
            torch.optim.Muon([{"params": own}], weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")
        )
    return [*optimizers, torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)]


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The matrices that train in the numbered layers. Muon is not meant for tables, heads or convolutions."""
    return {
        parameter
        for path, module in model.named_modules()
        if re.search(r"\.\d+\.", path) and not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 2 and parameter.requires_grad
    }
