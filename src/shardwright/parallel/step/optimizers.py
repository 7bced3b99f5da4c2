"""Guards against optimisers whose steps would be wrong in silence."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.errors import OptionError

_MARK = "shardwright_part"  # On a parameter: "rows" if it is part of a matrix, and "model" if others are elsewhere.
# These behave otherwise on a small matrix, or cannot be tried on one.
_BY_MATRIX = re.compile("Muon|Adafactor|Shampoo|SOAP|Galore|Apollo|Lamb|Lars|StableAdam", re.IGNORECASE)
_BY_MODEL = re.compile("LBFGS|Prodigy|DAdapt", re.IGNORECASE)
_passed: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def guard(parameter: nn.Parameter, is_cut: bool) -> None:
    """Make the step of an optimiser fail if it needs more than this rank has of `parameter`, or of the model."""
    _install_hook()
    setattr(parameter, _MARK, "rows" if is_cut else "model")


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: require_elementwise(optimizer))


def require_elementwise(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimiser that does not treat each number alone, if it holds parts."""
    if optimizer in _passed:
        return
    marks = {getattr(p, _MARK, None) for group in optimizer.param_groups for p in group["params"]} - {None}
    name = type(optimizer).__name__
    if (marks and _BY_MODEL.search(name)) or ("rows" in marks and (_BY_MATRIX.search(name) or _mixes(optimizer))):
        raise OptionError(
            f"{name} needs whole matrices, or the whole model, and this rank holds only parts, so its steps would be "
            "wrong. Use one that treats each number alone, such as AdamW or SGD, or a layout that cuts no matrix."
        )
    _passed.add(optimizer)


def _mixes(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a new one of its class steps a small matrix otherwise than its four quarters."""
    accepted = inspect.signature(type(optimizer)).parameters.keys() - {"fused", "foreach", "capturable"}
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    start, *gradients = torch.linspace(1, 900, 3 * 64, device="cpu").sin().view(3, 8, 8)

    def moved(cut: Callable[[Tensor], list[Tensor]]) -> Tensor:
        parts = [nn.Parameter(part.clone()) for part in cut(start)]
        trial = type(optimizer)(parts, **settings)
        for gradient in gradients:
            for part, own in zip(parts, cut(gradient * torch.arange(1, 9)), strict=True):
                part.grad = own.clone()
            trial.step()
        return torch.cat([(part.detach() - was).flatten() for part, was in zip(parts, cut(start), strict=True)])

    try:
        with torch.random.fork_rng(devices=[]):
            whole = moved(lambda matrix: [matrix])
            quarters = moved(lambda matrix: [each for half in matrix.chunk(2) for each in half.chunk(2, 1)])
    except Exception:  # It is not made as torch's are, so nothing can be said of it.
        return False
    return not torch.allclose(whole.sort().values, quarters.sort().values, rtol=1e-3, atol=1e-6)


def _with_grad_hook(parameter: Tensor, on_read: Callable[[], None]) -> None:
    """Give this one tensor a class whose `grad` calls `on_read` first. Autograd itself never reads it from Python."""

    def read(tensor: Tensor) -> Tensor:
        on_read()
        return stock.__get__(tensor)

    kind: Any = type(parameter)
    stock = inspect.getattr_static(kind, "grad")
    parameter.__class__ = type(kind)(kind.__name__, (kind,), {"grad": property(read, stock.__set__), "__slots__": ()})


def retire(parameter: nn.Parameter, name: str) -> None:
    """Make a replaced parameter refuse any optimiser, which would train nothing with it."""

    def refuse() -> None:
        raise OptionError(
            f"This is the {name} of before parallelize, which has replaced it. Make the optimiser afterwards, from "
            "the ParallelModel's parameter_groups()."
        )

    _with_grad_hook(parameter, refuse)


class GradientWatch:
    """A watch notes whether anything has read the gradient of some parameters."""

    def __init__(self) -> None:
        self._classes: list[tuple[Tensor, type]] = []
        self._seen = False

    def start(self, parameters: Iterable[Tensor]) -> None:
        self._classes = [(parameter, type(parameter)) for parameter in parameters]
        self._seen = False
        for parameter, _ in self._classes:
            _with_grad_hook(parameter, self._see)

    def stop(self) -> bool:
        """Stop watching, and return whether anything has read a gradient."""
        while self._classes:
            parameter, kind = self._classes.pop()
            parameter.__class__ = kind
        seen = self._seen
        self._seen = False
        return seen

    def _see(self) -> None:
        self.stop()
        self._seen = True
