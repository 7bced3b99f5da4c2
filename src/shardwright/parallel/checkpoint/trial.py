"""One step of an optimiser on a stand-in for a parameter, to see before training what its state will be."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.errors import OptionError
from shardwright.parallel.checkpoint.shards import local

_LARGE = 2**12  # Optimisers that quantise their state leave smaller tensors alone.


class Trial(NamedTuple):
    """The stand-in, and its state after the step."""

    parameter: Tensor
    state: dict[str, Any]


def trial_step(optimizer: torch.optim.Optimizer) -> Trial | None:
    """Try a step, and refuse an optimiser that cannot take one on FSDP's shards. None if it cannot be tried."""
    held = [(p, group) for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    large = [pair for pair in held if pair[0].ndim > 1 and pair[0].numel() >= _LARGE]
    if not held:
        return None
    parameter, group = min(large, key=lambda pair: pair[0].numel()) if large else max(held, key=lambda x: x[0].numel())
    try:
        return _step(optimizer, group, parameter)
    except Exception as error:
        try:
            _step(optimizer, group, local(parameter))
        except Exception:  # It fails on a plain tensor too, so the fault is the trial's.
            return None
        raise OptionError(
            f"{type(optimizer).__module__}.{type(optimizer).__name__} cannot step weights that FSDP has sharded. Use "
            "torch's AdamW, or a layout without FSDP: tp, pp, or dp with zero=0."
        ) from error


def _step(optimizer: torch.optim.Optimizer, group: dict[str, Any], like: Tensor) -> Trial:
    stand_in = nn.Parameter(torch.ones_like(like))
    stand_in.grad = torch.ones_like(like)
    # A copy that has none of the optimiser's state, hooks or wrapped methods. Constructors differ too much to call.
    trial = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if not callable(value):
            vars(trial)[name] = OrderedDict() if name.endswith("_hooks") else value
    trial.state = defaultdict(dict)
    trial.param_groups = [{**group, "params": [stand_in]}]
    with torch.random.fork_rng(devices=[like.device] if like.is_cuda else []):
        getattr(trial, "train", lambda: None)()  # Schedule-free optimisers have modes.
        trial.step()
    return Trial(stand_in, trial.state[stand_in])
