"""Seeing what optimisers do, and refusing those whose steps would be wrong in silence."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwright.errors import OptionError
from shardwright.parallel.checkpoint.trial import trial_step
from shardwright.parallel.comm import random

_MARK = "shardwright_part"  # On a parameter: "rows" if it is part of a matrix, and "model" if others are elsewhere.
# These behave otherwise on a small matrix, or cannot be tried on one.
_BY_MATRIX = re.compile("Muon|Adafactor|Shampoo|SOAP|Galore|Apollo|Lamb|Lars|StableAdam", re.IGNORECASE)
_BY_MODEL = re.compile("LBFGS|Prodigy|DAdapt", re.IGNORECASE)
_passed: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_whole_groups = weakref.WeakKeyDictionary[torch.optim.Optimizer, list[tuple[dict[str, Any], list[Tensor]]]]()


class StepListener(Protocol):
    """What is told of the steps of optimisers that hold any of its parameters."""

    def parameters(self) -> Iterable[Tensor]: ...

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...


_listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()


def listen(listener: StepListener) -> None:
    """Tell `listener` of optimisers' steps for as long as it lives."""
    _install_hooks()
    _listeners.add(listener)


def guard(parameter: nn.Parameter, is_cut: bool) -> None:
    """Make the step of an optimiser fail if it needs more than this rank has of `parameter`, or of the model."""
    _install_hooks()
    setattr(parameter, _MARK, "rows" if is_cut else "model")


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _listeners_of(optimizer: torch.optim.Optimizer) -> list[StepListener]:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [listener for listener in _listeners if not held.isdisjoint(map(id, listener.parameters()))]


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    require_elementwise(optimizer)
    listeners = _listeners_of(optimizer)

    def tell(loss: object = None) -> object:
        for listener in listeners:
            listener.before_step()
        _leave_out_other_stages(optimizer)
        return loss

    # A closure computes the gradients inside the step. The first argument is the optimiser.
    if listeners and callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": lambda: tell(closure())}
    if listeners and len(args) > 1 and callable(args[1]):
        return (args[0], lambda: tell(args[1]()), *args[2:]), kwargs
    tell()
    return args, kwargs


def _leave_out_other_stages(optimizer: torch.optim.Optimizer) -> None:
    """Their empty parameters are in the groups for clipping, and not every optimiser could step one."""
    for group in optimizer.param_groups:
        held = [parameter for parameter in group["params"] if parameter.numel() or not hasattr(parameter, _MARK)]
        if len(held) < len(group["params"]):
            _whole_groups.setdefault(optimizer, []).append((group, group["params"]))
            group["params"] = held


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group, parameters in _whole_groups.pop(optimizer, []):
        group["params"] = parameters
    for listener in _listeners_of(optimizer):
        listener.after_step()


def require_elementwise(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimiser that does not treat each number alone, if it holds parts, or cannot step FSDP's."""
    if optimizer in _passed:
        return
    marks = {getattr(p, _MARK, None) for group in optimizer.param_groups for p in group["params"]} - {None}
    name = type(optimizer).__name__
    needs_model = marks and (_BY_MODEL.search(name) or _couples(optimizer))
    if needs_model or ("rows" in marks and (_BY_MATRIX.search(name) or _mixes(optimizer))):
        raise OptionError(
            f"{name} needs whole matrices, or the whole model, and this rank holds only parts, so its steps would be "
            "wrong. Use one that treats each number alone, such as AdamW or SGD, and clip outside it. "
            "Or use dp with zero=0, which cuts nothing."
        )
    if marks and any(isinstance(p, DTensor) for group in optimizer.param_groups for p in group["params"]):
        trial_step(optimizer)
    _passed.add(optimizer)


def _mixes(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a new one of its class steps a small matrix otherwise than its four quarters."""
    whole = _trial(optimizer, lambda matrix: [matrix])
    quarters = _trial(optimizer, _quarters)
    if whole is None or quarters is None:
        return False
    return not torch.allclose(whole.sort().values, quarters.sort().values, rtol=1e-3, atol=1e-6)


def _couples(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a parameter's step depends on another's gradient, as it does if the optimiser clips by their norm."""
    calm = _trial(optimizer, _quarters)
    spiked = _trial(optimizer, _quarters, spike=1000.0)
    if calm is None or spiked is None:
        return False
    return not torch.allclose(calm[16:], spiked[16:], rtol=1e-3, atol=1e-7, equal_nan=True)


def _quarters(matrix: Tensor) -> list[Tensor]:
    return [each for half in matrix.chunk(2) for each in half.chunk(2, 1)]


def _trial(
    optimizer: torch.optim.Optimizer, cut: Callable[[Tensor], list[Tensor]], spike: float = 1.0
) -> Tensor | None:
    """How a new one of its class moves the parts of a matrix. The first quarter's last gradient is times `spike`."""
    accepted = inspect.signature(type(optimizer)).parameters.keys() - {"fused", "foreach", "capturable"}
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    start, *gradients = torch.linspace(1, 900, 3 * 64, device="cpu").sin().view(3, 8, 8)
    gradients[-1][:4, :4] *= spike
    parts = [nn.Parameter(part.clone()) for part in cut(start)]
    try:
        with random.seeded(0, torch.device("cpu")):
            trial = type(optimizer)(parts, **settings)
            for gradient in gradients:
                for part, own in zip(parts, cut(gradient * torch.arange(1, 9)), strict=True):
                    part.grad = own.clone()
                trial.step()
    except Exception:  # It is not made as torch's are, so nothing can be said of it.
        return None
    return torch.cat([(part.detach() - was).flatten() for part, was in zip(parts, cut(start), strict=True)])


def _with_grad_hook(parameter: Tensor, on_read: Callable[[], None], on_write: Callable[[], None] | None = None) -> None:
    """Give this one tensor a class whose `grad` calls `on_read` first. Autograd itself never reads it from Python."""

    def read(tensor: Tensor) -> Tensor:
        on_read()
        return stock.__get__(tensor)

    def write(tensor: Tensor, gradient: Tensor | None) -> None:
        if on_write:
            on_write()
        stock.__set__(tensor, gradient)

    kind: Any = type(parameter)
    stock = inspect.getattr_static(kind, "grad")
    parameter.__class__ = type(kind)(kind.__name__, (kind,), {"grad": property(read, write), "__slots__": ()})


def retire(parameter: nn.Parameter, name: str) -> None:
    """Make a replaced parameter refuse any optimiser, which would train nothing with it."""

    def refuse() -> None:
        raise OptionError(
            f"This is the {name} of before parallelize, which has replaced it. Make the optimiser afterwards, from "
            "the ParallelModel's parameter_groups()."
        )

    _with_grad_hook(parameter, refuse)


class GradientWatch:
    """A watch notes whether anything has read, or has cleared, the gradients of some parameters that have none."""

    def __init__(self) -> None:
        self._classes: list[tuple[Tensor, type]] = []
        self.was_read = False
        self.was_cleared = False

    def start(self, parameters: Iterable[Tensor]) -> None:
        self._classes = [(parameter, type(parameter)) for parameter in parameters]
        self.was_read = False
        self.was_cleared = False
        for parameter, _ in self._classes:
            _with_grad_hook(parameter, self._read, self._cleared)

    def stop(self) -> None:
        while self._classes:
            parameter, kind = self._classes.pop()
            parameter.__class__ = kind

    def _read(self) -> None:
        """Where there is no gradient, `zero_grad` only looks, as a logger does. Its name alone tells them apart."""
        self.was_read = True
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "zero_grad":
            frame = frame.f_back
        if frame:
            self._cleared()

    def _cleared(self) -> None:
        self.stop()
        self.was_cleared = True
