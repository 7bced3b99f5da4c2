"""Between a backward pass and the optimiser's step, each `.grad` answers for the whole model's gradient.

A gradient gets a class of its own, through which its norm, sum or maximum is that of the whole tensor. Another stage's
parameter gets an empty gradient that answers likewise. So torch's clipping, or a user's own, finds one process's norm.
L2 norms are known from the step, and any rank may ask for them alone. The ranks find other values together.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import OptionError
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.comm import failures
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.step.reductions import REDUCTIONS, Reduction, counted_parts, reduction_of
from shardwright.parallel.trees import tensors_in

_MARK = "shardwright_mark"
_KEEP_NORM = {"detach", "clone", "contiguous", "cpu", "to", "float", "double", "flatten", "view", "reshape", "abs"}
_SCALE = {"mul_": 1, "__imul__": 1, "div_": -1, "__idiv__": -1, "__itruediv__": -1}  # The power of their operand.
# Their results are this rank's own numbers: the caller has picked among them, or compares them.
_LOCAL = {"__getitem__", "sub", "__sub__", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_ADVICE = "Clip with the ParallelModel's clip_grad_norm_(max_norm), which also returns the whole norm."


@dataclass
class _Mark:
    """What is known of a gradient, or of a tensor that was computed from one number by number.

    Attributes:
        owner: It is weak, as Python's collector cannot follow a circle that goes through `.grad`.
        placement: How the tensor is cut. It is None for one that was joined from several.
        norm: The whole tensor's L2 norm, which holds while the tensor has these `versions`.
        factor: What the caller has multiplied it by in place, if anything.
    """

    owner: weakref.ref[WholeGradients]
    placement: Placement | None
    norm: Tensor | None = None
    versions: tuple[int, int] = (0, 0)
    factor: Tensor | float | None = None

    def known_norm(self, tensor: Tensor) -> Tensor | None:
        return self.norm if self.versions == _versions(tensor) else None


class WholeGradients:
    """This class marks one model's gradients, and answers for them."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._mesh = shards.mesh
        self._shown: list[tuple[Placement, nn.Parameter]] = []
        self._hidden: list[tuple[Placement, nn.Parameter, _Mark | None]] = []
        self._measured: set[str] = set()
        self._checked = False

    def show(self, norms: Tensor) -> None:
        """Mark the gradients, whose whole L2 `norms` are in the order of the placements. Collective."""
        if self._mesh.world.size == 1:
            return
        placements = self._shards.placements
        parameters = [self._shards.model.get_parameter(placement.name) for placement in placements]
        counts = self._mesh.pp.sum_counts([each.grad is not None for each in parameters], self._mesh.device)
        self._hidden = [
            (placement, parameter, _Mark(weakref.ref(self), placement, norm))
            for placement, parameter, norm, count in zip(placements, parameters, norms.unbind(), counts, strict=True)
            if count
        ]
        self._measured = set()
        self._checked = False
        self.show_again()

    def hide(self) -> None:
        """Make the gradients plain tensors again, and remove those of other stages."""
        for placement, parameter in self._shown:
            if (gradient := parameter.grad) is None:
                continue
            mark = _take_mark(gradient)
            self._hidden.append((placement, parameter, mark and replace(mark, norm=mark.known_norm(gradient))))
            if not self._holds(placement):
                parameter.grad = None
        self._shown = []

    def forget(self) -> None:
        """Hide the gradients for good."""
        self.hide()
        self._hidden = []

    def show_again(self) -> None:
        """Undo `hide`."""
        for placement, parameter, mark in self._hidden:
            if not self._holds(placement):
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                self._shown.append((placement, parameter))
                if mark:
                    _put_mark(parameter.grad, replace(mark, versions=_versions(parameter.grad)))
        self._hidden = []

    def _holds(self, placement: Placement) -> bool:
        return self._mesh.pp.rank in placement.pp_ranks

    @torch.no_grad()
    def require_changed_alike(self) -> None:
        """Refuse hidden gradients that ranks have changed differently. They talk only if one is changed."""
        if self._checked:
            return
        self._checked = True
        changes: dict[tuple[str, object], Tensor | float] = {}
        for placement, parameter, mark in self._hidden:
            if parameter.grad is None:
                continue
            if mark and mark.factor is not None:
                changes[placement.name, None] = mark.factor
            if mark is None or mark.norm is None:
                part, shard = placement.at(self._mesh.axes, self._mesh.rank)
                place = (placement.first_replica(part), shard)
                changes[placement.name, place] = torch.linalg.vector_norm(local(parameter.grad))
        if changes:
            self._require_all_stages_measured()
            self._require_equal({key: float(value) for key, value in changes.items()})

    def _require_all_stages_measured(self) -> None:
        held = {placement.name for placement, _, _ in self._hidden if self._holds(placement)}
        absent = {placement.name for placement, _, _ in self._hidden} - held
        if absent and held <= self._measured and not absent & self._measured:
            raise OptionError(
                "The gradients were changed by a norm over this pipeline stage alone. Keep the other stages' empty "
                f"parameters in the list, as parameter_groups() and module.parameters() do. {_ADVICE}"
            )

    def _require_equal(self, changes: dict[tuple[str, object], float]) -> None:
        mesh = self._mesh
        if not failures.all_arrive(mesh, f"changed {mesh.pp.rank}", mesh.world.size // mesh.pp.size):
            raise OptionError(f"Only some ranks have changed their gradients, so they would drift apart. {_ADVICE}")
        first: dict[tuple[str, object], float] = {}
        for lane in mesh["loss"].all_gather_object(mesh.tp.all_gather_object(changes)):
            for key, value in (item for theirs in lane for item in theirs.items()):
                if not math.isclose(first.setdefault(key, value), value, rel_tol=1e-4, abs_tol=1e-8):
                    raise OptionError(
                        f"The ranks have changed the gradient of {key[0]} in different ways, so they would drift "
                        f"apart. A factor, or noise, must be the same on all of them. {_ADVICE}"
                    )

    def answer(self, function: Any, args: Any, kwargs: dict[str, Any], tensor: Tensor, marks: dict[int, _Mark]) -> Any:
        """Call one of torch's functions, whose first marked argument is `tensor`. The `marks` are off meanwhile."""
        name = function.__name__
        mark = marks[id(tensor)]
        is_first = bool(args) and args[0] is tensor
        if name in REDUCTIONS and is_first and len(tensors_in((args, kwargs))) == 1:
            return self._reduce(function, args, kwargs, mark)
        if name in _SCALE and is_first and len(args) == 2 and not kwargs and getattr(args[1], "ndim", 0) == 0:
            return self._scale(function, tensor, args[1], mark)
        if name == "__setitem__" and is_first and _is_cut(mark) and _picks_by_place(args[1]):
            raise _only_part(mark, "an index into it would pick other numbers than in the whole")
        if name in ("__get__", "__set__") and getattr(function.__self__, "__name__", "") == "data":
            if name == "__get__":  # Unlike `data`, a detached tensor counts its changes with the gradient's.
                function = Tensor.detach
                name = "detach"
            else:
                mark.norm = None
        result = function(*args, **kwargs)
        given = tensors_in((args, kwargs))
        is_new = isinstance(result, Tensor) and not any(result is each for each in given)
        if name in _LOCAL or not (is_new and result.is_floating_point()):
            return result
        if name in ("cat", "concat", "concatenate", "stack", "hstack"):
            if not all(map(self._is_whole, marks.values())):
                _put_mark(result, _Mark(mark.owner, None))
        elif result.numel() == tensor.numel() and (result.ndim or not tensor.ndim):
            norm = mark.known_norm(tensor) if name in _KEEP_NORM else None
            _put_mark(result, _Mark(mark.owner, mark.placement, norm, _versions(result)))
        elif result.ndim == 0 and not self._is_whole(mark):
            raise _only_part(mark, f"its {name} would not be the whole's")
        return result

    def _is_whole(self, mark: _Mark) -> bool:
        """Whether every rank has all of the tensor."""
        return not _is_cut(mark) and self._mesh.pp.size == 1

    def _reduce(self, function: Any, args: Any, kwargs: dict[str, Any], mark: _Mark) -> Any:
        tensor = args[0]
        reduction = reduction_of(function.__name__, args, kwargs)
        if self._is_whole(mark) or (reduction is None and not _is_cut(mark)):
            return function(*args, **kwargs)
        if reduction is None or mark.placement is None:
            raise _only_part(mark, f"this {function.__name__} would not be the whole's")
        self._measured.add(mark.placement.name)
        if reduction == Reduction("norm", 2.0) and (norm := mark.known_norm(tensor)) is not None:
            return norm.to(tensor.device, tensor.dtype, copy=True)
        return local(tensor).new_tensor(self._reduce_together(tensor, mark.placement, reduction))

    def _reduce_together(self, tensor: Tensor, placement: Placement, reduction: Reduction) -> float:
        mesh = self._mesh
        alone = OptionError(
            f"The ranks share out the gradient of {placement.name}, so all of them must ask for this "
            f"{reduction.kind}, in the same order. One alone may ask only for the norm() of an unchanged gradient. "
            f"{_ADVICE}"
        )
        if not failures.all_arrive(mesh, "measured", mesh.world.size):
            raise alone
        own = [reduction.of_part(part) for part in counted_parts(self._shards, placement, tensor)]
        gathered = mesh.world.all_gather_object(((placement.name, reduction), own))
        if len({asked for asked, _ in gathered}) > 1:
            raise alone
        return reduction.of_whole([value for _, values in gathered for value in values], math.prod(placement.shape))

    def _scale(self, function: Any, tensor: Tensor, operand: Any, mark: _Mark) -> Any:
        """Scale in place, and keep the norm known: also the gradient's own, if `tensor` is a view of that."""
        gradient = self._shards.model.get_parameter(mark.placement.name).grad if mark.placement else None
        with _unmarked([] if gradient is None else [gradient]) as others:
            watched = [(tensor, mark), *((gradient, other) for other in others.values() if gradient is not None)]
            before = [(_versions(each), own.known_norm(each)) for each, own in watched]
            result = function(tensor, operand)
            factor = torch.as_tensor(operand if not torch.is_tensor(operand) else local(operand))
            factor = factor.clone() if _SCALE[function.__name__] == 1 else 1 / factor
            for (each, own), (versions, norm) in zip(watched, before, strict=True):
                if _versions(each) != versions:
                    own.norm = None if norm is None else norm * factor.abs()
                    own.versions = _versions(each)
                    own.factor = factor if own.factor is None else own.factor * factor
        return result


def _is_cut(mark: _Mark) -> bool:
    return mark.placement is None or bool(mark.placement.split or mark.placement.shard)


def _picks_by_place(index: object) -> bool:
    def picks(each: object) -> bool:
        return each.dtype != torch.bool if isinstance(each, Tensor) else each not in (Ellipsis, slice(None))

    return any(map(picks, index if isinstance(index, tuple) else (index,)))


def _only_part(mark: _Mark, consequence: str) -> OptionError:
    what = f"the gradient of {mark.placement.name}" if mark.placement else "these joined gradients"
    return OptionError(
        f"This rank has only a part of {what}, so {consequence}. A gradient's norm, sum, mean, max and min over all "
        f"its dimensions are the whole's. {_ADVICE}"
    )


def _versions(tensor: Tensor) -> tuple[int, int]:
    return tensor._version, local(tensor)._version


def _handle(kind: type, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if function.__name__.startswith("_foreach_") and (single := _for_one_tensor(function.__name__)):
        rows = zip(*(each if isinstance(each, list | tuple) else [each] * len(args[0]) for each in args), strict=True)
        return [single(*row, **kwargs) for row in rows]
    given = tensors_in((args, kwargs))
    with _unmarked(given) as marks:
        tensor = next((each for each in given if id(each) in marks), None)
        if tensor is not None and (owner := marks[id(tensor)].owner()):
            return owner.answer(function, args, kwargs, tensor, marks)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _for_one_tensor(name: str) -> Callable[..., Tensor] | None:
    name = name.removeprefix("_foreach_")
    return torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name, None)


@functools.cache
def _marked_class(kind: Any) -> type:
    return type(kind)(kind.__name__, (kind,), {"__torch_function__": classmethod(_handle), "__slots__": ()})


def _put_mark(tensor: Tensor, mark: _Mark) -> None:
    vars(tensor)[_MARK] = mark
    tensor.__class__ = _marked_class(type(tensor))


def _take_mark(tensor: Tensor) -> _Mark | None:
    mark: _Mark | None = vars(tensor).pop(_MARK, None)
    if mark:
        tensor.__class__ = type(tensor).__bases__[0]
    return mark


@contextlib.contextmanager
def _unmarked(tensors: Iterable[Tensor]) -> Iterator[dict[int, _Mark]]:
    taken: Sequence[tuple[Tensor, _Mark]] = [(tensor, mark) for tensor in tensors if (mark := _take_mark(tensor))]
    try:
        yield {id(tensor): mark for tensor, mark in taken}
    finally:
        for tensor, mark in taken:
            _put_mark(tensor, mark)
