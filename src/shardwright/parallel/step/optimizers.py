"""Seeing what optimisers do, and handing the steps of those that need whole matrices to `whole_steps`."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from shardwright.errors import OptionError
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.optim import twins
from shardwright.parallel.optim.stewards import stewards_of
from shardwright.parallel.step import whole_steps

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # Those of a step. The first is the optimiser.
_whole_groups = weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], list[Tensor]]]]()
_last_hooks = weakref.WeakKeyDictionary[Optimizer, RemovableHandle]()


class StepListener(Protocol):
    """What is told of the steps of optimisers that hold any of its parameters."""

    shards: Shards

    def parameters(self) -> Iterable[Tensor]: ...

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...


_listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()


def listen(listener: StepListener) -> None:
    """Tell `listener` of optimisers' steps for as long as it lives."""
    _install_hooks()
    _listeners.add(listener)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _listeners_of(optimizer: Optimizer) -> list[StepListener]:
    """They are in the same order on every rank."""
    held = set() if twins.is_twin(optimizer) else set(map(id, twins.parameters_of(optimizer)))
    found = [listener for listener in _listeners if not held.isdisjoint(map(id, listener.parameters()))]
    return sorted(found, key=lambda listener: listener.shards.mesh.name)


def require_supported(optimizer: Optimizer) -> None:
    """Refuse an optimiser whose steps would be wrong under the layout."""
    for each in {optimizer, *twins.inner_optimizers(optimizer)}:
        for listener in _listeners_of(each):
            stewards_of(each, listener.shards)


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
    if not (listeners := _listeners_of(optimizer)):
        return None
    in_turns = any([stewards_of(optimizer, listener.shards).in_turns for listener in listeners])
    if optimizer in _last_hooks:
        _last_hooks.pop(optimizer).remove()
    if in_turns:  # A user's own hooks come first.
        _last_hooks[optimizer] = optimizer.register_step_pre_hook(_step_whole)

    def tell(loss: object = None) -> object:
        for listener in listeners:
            listener.before_step()
            if not in_turns:
                _leave_out_other_stages(optimizer, listener.shards)
        return loss

    if closure := _closure_in(args, kwargs):  # It computes the gradients inside the step.
        return _with_closure(args, kwargs, lambda: tell(closure()))
    tell()
    return None


def _step_whole(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Arguments:
    """Take the step, and leave the call that was made to a twin with no parameters."""
    if closure := _closure_in(args, kwargs):
        with torch.enable_grad():
            loss = closure()
        args, kwargs = _with_closure(args, kwargs, lambda: loss)
    if listeners := _listeners_of(optimizer):
        whole_steps.step(optimizer, [listener.shards for listener in listeners])
        args = (twins.twin_of(optimizer, {}), *args[1:])
    return args, kwargs


def _closure_in(args: Any, kwargs: dict[str, Any]) -> Callable[[], object] | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def _with_closure(args: Any, kwargs: dict[str, Any], closure: Callable[[], object]) -> Arguments:
    return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": closure})


def _leave_out_other_stages(optimizer: Optimizer, shards: Shards) -> None:
    """Their empty parameters are in the groups for clipping, and not every optimiser could step one."""
    absent = {shards.model.get_parameter(p.name) for p in shards.placements if shards.mesh.pp.rank not in p.pp_ranks}
    for group in optimizer.param_groups:
        held = [parameter for parameter in group["params"] if parameter not in absent]
        if len(held) < len(group["params"]):
            _whole_groups.setdefault(optimizer, []).append((group, group["params"]))
            group["params"] = held


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for group, parameters in reversed(_whole_groups.pop(optimizer, [])):
        group["params"] = parameters
    for listener in _listeners_of(optimizer):
        listener.after_step()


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
