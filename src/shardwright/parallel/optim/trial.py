"""Trying an optimiser on a small matrix, to learn before training what it needs and what its state will be."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.parallel.comm import random
from shardwright.parallel.optim import twins

SIDE = 128  # Optimisers that quantise their state leave tensors alone that are smaller than a quarter of this square.
_PLAIN = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
# These may behave otherwise on a small matrix, or cannot be tried on one.
_BY_MATRIX = re.compile("Muon|Adafactor|Shampoo|SOAP|Galore|Apollo|Lamb|Lars|StableAdam", re.IGNORECASE)
_BY_MODEL = re.compile("LBFGS|Prodigy|DAdapt", re.IGNORECASE)

Cut = Callable[[Tensor], list[Tensor]]


@dataclass
class Needs:
    """What an optimiser needs to see.

    Attributes:
        model: Whether one parameter's step depends on the others.
        matrices: Whether it needs each parameter whole, as a plain tensor.
        obstacle: Why twins cannot take its steps, if they cannot.
    """

    model: bool = False
    matrices: bool = False
    obstacle: str | None = None


class _Outcome(NamedTuple):
    moves: Tensor
    state: dict[str, Any]


@dataclass
class _Trial:
    """Two steps with a group's settings, on a stand-in for one of its parameters."""

    optimizer: Optimizer
    group: dict[str, Any]
    parameter: Tensor
    builds: bool = False  # Whether the optimiser's constructor is called, where a twin does not work.
    collectives: list[object] = field(default_factory=list)

    def run(self, cut: Cut, spike: float = 1.0, in_turns: bool = False) -> _Outcome | None:
        """How it moves the parts of a matrix, if it runs. The first quarter's last gradient is times `spike`."""
        device = self.parameter.device
        start, *gradients = torch.arange(3.0 * SIDE**2, device=device).square().sin().view(3, SIDE, SIDE)
        gradients[-1][: SIDE // 2, : SIDE // 2] *= spike
        parts = [twins.stand_in_for(self.parameter, part.clone()) for part in cut(start)]
        try:
            with random.seeded(0, device), torch.compiler.set_stance("force_eager"), _NoCollectives(self.collectives):
                trial = self.holding(parts)
                for gradient in gradients:
                    for part, own in zip(parts, cut(gradient * torch.linspace(1, 8, SIDE, device=device)), strict=True):
                        part.grad = own.clone()
                    if in_turns:
                        twins.step_in_turns(trial, [{part: part} for part in parts])
                    else:
                        trial.step()
        except Exception:  # It is not made as torch's are, so nothing can be said of it.
            return None
        moves = [(part.detach() - was).flatten() for part, was in zip(parts, cut(start), strict=True)]
        return _Outcome(torch.cat(moves), trial.state[parts[0]])

    def holding(self, parts: list[Any]) -> Optimizer:
        """A new optimiser of this kind. Its learning rate is not the group's, which a warm-up starts at 0."""
        given = self.group.get("lr")
        rate: dict[str, Any] = {} if given is None else {"lr": given * 0 + 0.01}  # It stays a tensor if it is one.
        if self.builds:
            accepted = inspect.signature(type(self.optimizer)).parameters.keys() - {"fused", "foreach", "capturable"}
            settings = {name: value for name, value in (self.optimizer.defaults | rate).items() if name in accepted}
            group = {name: value for name, value in self.group.items() if name != "param_names"}
            kind: Any = type(self.optimizer)
            return kind([group | rate | {"params": parts}], **settings)
        trial = twins.twin_of(self.optimizer, {})
        settings = next(
            ours
            for ours, theirs in zip(trial.param_groups, self.optimizer.param_groups, strict=True)
            if theirs is self.group
        )
        trial.param_groups = [settings | rate | {"params": parts}]
        trial.state.update({part: _tags(self.optimizer.state.get(self.parameter, {})) for part in parts})
        getattr(trial, "train", lambda: None)()  # Schedule-free optimisers have modes.
        return trial

    def steps_shards(self) -> bool:
        """Whether it can step the tensors that FSDP makes."""
        stand_in = twins.stand_in_for(self.parameter, torch.ones_like(self.parameter))
        stand_in.grad = torch.ones_like(self.parameter)
        try:
            with random.seeded(0, stand_in.device), torch.compiler.set_stance("force_eager"):
                self.holding([stand_in]).step()
        except Exception:
            return False
        return True


class _NoCollectives(TorchDispatchMode):
    """Within it, a collective is noted and fails."""

    def __init__(self, seen: list[object]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self._seen.append(func)
            raise RuntimeError("A trial must not reach other ranks.")
        return func(*args, **kwargs or {})


def needs_of(optimizer: Optimizer) -> Needs:
    """Find by experiment what an optimiser needs. One that wraps others needs only what they do not explain."""
    if type(optimizer) in _PLAIN:
        return Needs()
    name = type(optimizer).__name__
    needs = Needs(bool(_BY_MODEL.search(name)), bool(_BY_MATRIX.search(name)))
    for trial in _trials(optimizer):
        _examine(trial, needs)
    ids = set(map(id, twins.parameters_of(optimizer)))
    if (inner := twins.inner_optimizers(optimizer)) != [optimizer]:
        needs.matrices = needs.matrices and not any(needs_of(each).matrices for each in inner)
        needs.obstacle = "it works around another optimiser"
    elif any((each if isinstance(each, int) else id(each)) in ids for each in twins.attributes_of(optimizer)):
        needs.obstacle = "it keeps parameters outside its param_groups"
    return needs


def _examine(trial: _Trial, needs: Needs) -> None:
    whole = trial.run(_whole)
    quarters = trial.run(_quarters)
    spiked = trial.run(_quarters, spike=1000.0)
    if trial.collectives:
        needs.matrices = True
        needs.obstacle = "it shares its work between processes by itself"
        return
    if whole is None or quarters is None or spiked is None:
        needs.matrices |= twins.inner_optimizers(trial.optimizer) == [trial.optimizer]  # Nothing says that it does not.
        needs.obstacle = "a copy of it could not take a step"
        return
    rest = slice(SIDE**2 // 4, None)
    needs.model |= _differ(quarters.moves[rest], spiked.moves[rest])
    needs.matrices |= _differ(whole.moves.sort().values, quarters.moves.sort().values)
    needs.matrices |= not is_elementwise(whole.state, (SIDE, SIDE))
    if not needs.matrices and isinstance(trial.parameter, DTensor):
        needs.matrices = not trial.steps_shards()
    in_turns = None if trial.builds else trial.run(_quarters, in_turns=True)
    if in_turns is None or _differ(quarters.moves, in_turns.moves):
        needs.obstacle = "it cannot take its parameters a few at a time"


def _trials(optimizer: Optimizer) -> list[_Trial]:
    """One for each way in which it treats parameters, on the smallest of them."""
    wraps = twins.inner_optimizers(optimizer) != [optimizer]
    trials = {}
    for group in optimizer.param_groups:
        for parameter in sorted(group["params"], key=lambda each: (not each.numel(), each.numel()), reverse=True):
            state = {} if wraps else optimizer.state.get(parameter, {})
            trials[repr((_switches(group), _tags(vars(parameter)), _tags(state), type(parameter)))] = _Trial(
                optimizer, group, parameter, wraps
            )
    for trial in trials.values():
        trial.builds = wraps or trial.run(_whole) is None
    return list(trials.values())


def sample_state(optimizer: Optimizer) -> dict[str, Any]:
    """Its state for a square matrix of `SIDE` rows, or nothing if it cannot be tried."""
    outcomes = (trial.run(_whole) for trial in _trials(optimizer))
    return next((outcome.state for outcome in outcomes if outcome), {})


def is_elementwise(state: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Whether the state can be cut like its parameter. Codes cannot, as they mean nothing without their scales."""
    arrays = [value for value in state.values() if not is_plain_data(value)]
    return all(is_plain_tensor(each) and each.shape == shape and each.is_floating_point() for each in arrays)


def is_plain_data(value: object) -> bool:
    """Whether JSON can hold a value of the state."""
    if isinstance(value, list | tuple):
        return all(isinstance(each, int | float) for each in value)
    return value is None or isinstance(value, str) or twins.is_number(value)


def is_plain_tensor(value: object) -> bool:
    return type(value.to_local() if isinstance(value, DTensor) else value) is Tensor


def _tags(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values by which an optimiser may choose what to do, such as `use_muon`."""
    return {name: value for name, value in values.items() if isinstance(value, bool)}


def _switches(group: Mapping[str, Any]) -> dict[str, object]:
    """Of a group's settings, what may choose between rules: a word, or whether a number is 0."""
    settings = {name: value for name, value in group.items() if name not in ("params", "name", "lr", "initial_lr")}
    return {
        name: value == 0 if isinstance(value, int | float) else value if isinstance(value, str) else type(value)
        for name, value in settings.items()
    }


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.allclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)


def _whole(matrix: Tensor) -> list[Tensor]:
    return [matrix]


def _quarters(matrix: Tensor) -> list[Tensor]:
    return [each.contiguous() for half in matrix.chunk(2) for each in half.chunk(2, 1)]
