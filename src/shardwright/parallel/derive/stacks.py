"""The lists of layers, and when each other module runs beside them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwright.parallel.derive.trace import ModuleCall, Trace
from shardwright.parallel.policy import Stack
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.structure import ancestors, is_within, join, outside


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def layer_lists(model: nn.Module) -> list[str]:
    """The outermost lists of different modules with parameters."""
    found: list[str] = []
    for path, module in model.named_modules():
        listed = isinstance(module, nn.ModuleList) and len(set(module)) == len(module) and size_of(module)
        if listed and not any(is_within(path, outer) for outer in found):
            found.append(path)
    return found


def home_of(model: nn.Module, path: str) -> str:
    """The nearest transformers model above `path`."""
    return next(above for above in ancestors(path) if isinstance(model.get_submodule(above), PreTrainedModel))


def main_lists(real: PreTrainedModel, small: PreTrainedModel, traces: Sequence[Trace]) -> list[str]:
    """The largest list of each model within, if every batch runs it once from end to end. They are in order."""
    by_home: dict[str, list[str]] = {}
    for path in set(layer_lists(small)) & set(layer_lists(real)):
        by_home.setdefault(home_of(small, path), []).append(path)
    largest = [max(sorted(paths), key=lambda path: size_of(real.get_submodule(path))) for paths in by_home.values()]
    regular = [path for path in largest if all(_runs_in_turn(small, path, trace) for trace in traces)]
    return sorted(regular, key=lambda path: traces[0].calls[f"{path}.0"][0].start)


def _layer_calls(model: PreTrainedModel, path: str, trace: Trace) -> list[list[ModuleCall]]:
    return [trace.calls.get(f"{path}.{index}", []) for index in range(len(model.get_submodule(path)))]


def _runs_in_turn(model: nn.Module, path: str, trace: Trace) -> bool:
    calls = _layer_calls(model, path, trace)
    if any(len(each) != 1 or each[0].hidden is None for each in calls):
        return False
    return all(before[0].end < after[0].start for before, after in itertools.pairwise(calls))


def describe_stacks(
    real: PreTrainedModel, small: PreTrainedModel, paths: Sequence[str], traces: Sequence[Trace]
) -> tuple[list[Stack], list[str]]:
    """The stacks at `paths` with their stems and tails, and the modules that fit neither these nor the task head."""
    phases = {unit: _phases(small, unit, paths, traces) for unit in outside(real, paths)}
    for aliases in parameter_paths(real).values():  # A module that only lends its weight goes with one that uses it.
        tied = [unit for unit in phases if any(is_within(alias, unit) for alias in aliases)]
        for unit in tied:
            if not phases[unit] and len(list(real.get_submodule(unit).parameters())) == 1:
                phases[unit] = next((phases[other] for other in tied if phases[other]), set())

    def only_in(phase: tuple[str, int]) -> list[str]:
        return [f"^{unit}" for unit, found in phases.items() if found == {phase}]

    stacks = [
        dataclasses.replace(
            describe_stack(real, path),
            stem=only_in(("stem", place)),
            tail=only_in(("tail", place)),
            reads=f"^{paths[place - 1]}" if place and real.config.is_encoder_decoder else None,
            positions=2048 if len(paths) == 1 and "input_ids" in traces[0].batch else 512,
            plain=all(_is_plain(call) for trace in traces for (call,) in _layer_calls(small, path, trace)),
            hands_on=_handed_on(*(each[0] for each in _layer_calls(small, path, traces[0])[:2])),
        )
        for place, path in enumerate(paths)
    ]
    return stacks, [f"^{unit}" for unit, found in phases.items() if len(found) != 1 or ("anywhere", 0) in found]


def describe_stack(model: PreTrainedModel, path: str) -> Stack:
    """What can be seen of a stack without running it."""
    home = home_of(model, path)
    owner = model.get_submodule(ancestors(path)[0])
    within = ancestors(path)[0].removeprefix(home).lstrip(".")
    places = [(within, vars(owner)), (join(within, "config"), getattr(getattr(owner, "config", None), "__dict__", {}))]
    chances = [join(at, name) for at, fields in places for name in ("layerdrop", "layer_drop") if name in fields]
    return Stack(
        f"^{path}",
        memory=None,
        layerdrop=next(iter(chances), None),
        every_layer="use_weighted_layer_sum" if vars(model.config).get("use_weighted_layer_sum") else None,
    )


def _phases(model: nn.Module, unit: str, stacks: Sequence[str], traces: Sequence[Trace]) -> set[tuple[str, int]]:
    """Whether `unit` runs in a stem, a tail or the task head. "anywhere" is elsewhere, or only for some inputs."""
    found = set()
    for trace in traces:
        for call in trace.calls.get(unit, []):
            found.add(_phase(model, call, stacks, trace))
        inner = (call for path, calls in trace.calls.items() if is_within(path, unit) for call in calls)
        if not all(any(own.start <= call.start < own.end for own in trace.calls.get(unit, [])) for call in inner):
            return {("anywhere", 0)}  # Its parts are called from outside it.
    return found | ({("anywhere", 0)} if found and not all(trace.calls.get(unit) for trace in traces) else set())


def _phase(model: nn.Module, call: ModuleCall, stacks: Sequence[str], trace: Trace) -> tuple[str, int]:
    for place, path in enumerate(stacks):
        layers = _layer_calls(model, path, trace)
        homes = trace.calls[home_of(model, path)]
        if call.end < layers[0][0].start:
            return "stem", place
        if call.start < layers[-1][0].end:
            return "anywhere", 0
        if homes and call.end < homes[-1].end:
            return "tail", place
    return "head", 0


def _is_plain(call: ModuleCall) -> bool:
    return isinstance(call.output, Tensor) and call.output.shape == call.values[call.hidden or ""].shape


def _handed_on(first: ModuleCall, second: ModuleCall | None = None) -> str | None:
    if second is None or not isinstance(first.returned, tuple) or len(first.returned) != 2:
        return None
    return next((name for name in second.values if second.given[name] is first.returned[1]), None)
