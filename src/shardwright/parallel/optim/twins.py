"""Twins of an optimiser: copies of it that run its own `step` on other tensors."""

from __future__ import annotations

import copy
import inspect
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_TWIN = "shardwright_twin"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def attributes_of(optimizer: Optimizer) -> Iterator[object]:
    """What an optimiser keeps beside its groups and its state, with its lists and dicts opened."""

    def opened(value: object, depth: int) -> Iterator[object]:
        yield value
        if depth and isinstance(value, dict | list | tuple | set | frozenset):
            for each in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from opened(each, depth - 1)

    for name, value in vars(optimizer).items():
        if name not in ("param_groups", "state"):
            yield from opened(value, 2)


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimisers that do the work: itself, or those that it wraps, as one that joins Muon and AdamW does."""
    wrapped = [each for each in attributes_of(optimizer) if isinstance(each, Optimizer) and each is not optimizer]
    return list(dict.fromkeys(inner for each in wrapped for inner in inner_optimizers(each))) or [optimizer]


def is_twin(optimizer: Optimizer) -> bool:
    return _TWIN in vars(optimizer)


def stand_in_for(parameter: Tensor, values: Tensor) -> nn.Parameter:
    """A parameter that has these `values`, and any tags that a user has put on `parameter`."""
    stand_in = nn.Parameter(values)
    vars(stand_in).update({name: value for name, value in vars(parameter).items() if not name.startswith("_")})
    return stand_in


def twin_of(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Optimizer:
    """A twin holds only the stand-ins, which share their parameters' state. It has no hooks, and its own counters.

    Constructors differ too much to be called.
    """
    twin: Any = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        elif inspect.ismethod(value) and value.__self__ is optimizer:
            vars(twin)[name] = types.MethodType(value.__func__, twin)
        elif name != "step":  # A schedule puts a wrapper there.
            vars(twin)[name] = _apart(value)
    vars(twin)[_TWIN] = True
    twin.state = defaultdict(dict, {stand_in: optimizer.state[real] for real, stand_in in stand_ins.items()})
    twin.param_groups = [
        {name: _apart(value) for name, value in group.items()}
        | {"params": [stand_ins[parameter] for parameter in group["params"] if parameter in stand_ins]}
        for group in optimizer.param_groups
    ]
    if hasattr(manager := vars(twin).get("mng"), "pid2config"):
        twin.mng = _manager_for(manager, stand_ins)
    return twin


def _manager_for(manager: Any, stand_ins: Mapping[Tensor, Tensor]) -> Any:
    """bitsandbytes keeps some parameters' settings, such as 32 bits for embeddings, by their identity."""
    by_module = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    configs = manager.pid2config | by_module
    ours = copy.copy(manager)
    ours.pid2config = {id(stand_in): configs[id(real)] for real, stand_in in stand_ins.items() if id(real) in configs}
    ours.index2config = {}
    ours.module_weight_config_triple = []
    return ours


def is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)


def _apart(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.ndim == 0 else value


def step_in_turns(optimizer: Optimizer, turns: Iterable[Mapping[Tensor, Tensor]]) -> None:
    """Take one step, with a twin for each turn's stand-ins. What the optimiser itself counts goes up only once."""
    counters: dict[str, Any] = {}
    settings: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
    for stand_ins in turns:
        twin = twin_of(optimizer, stand_ins)
        twin.step()
        optimizer.state.update({real: twin.state[stand_in] for real, stand_in in stand_ins.items()})
        if stand_ins or not counters:
            counters = {name: value for name, value in vars(twin).items() if is_number(value)}
        for latest, group in zip(settings, twin.param_groups, strict=True):
            if group.pop("params") or not latest:
                latest |= group
    counters.pop(_TWIN, None)
    vars(optimizer).update(counters)
    for group, latest in zip(optimizer.param_groups, settings, strict=True):
        group |= latest
