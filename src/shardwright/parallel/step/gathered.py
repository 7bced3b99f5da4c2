"""A tensor of which each data-parallel rank has a part, as the loss sees it: whole, with its gradient.

A small one is gathered at once. A large one, such as a language model's logits, stays where it is behind a
`ShardedTensor`. What works on each row alone is then done on the parts, until a result is small enough to gather.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwright.common.processes import local_process_count
from shardwright.errors import DataError
from shardwright.parallel.comm import collectives
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.rewrite.memory import device_memory
from shardwright.parallel.trees import map_tensors, tensors_in

AT_ONCE = 2**27  # Bytes up to which a tensor is gathered before anything asks for it.
ROOM = 1 / 8  # The share of a device's memory that one gathered tensor may take: a loss makes several of its size.
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|set|i(add|sub|mul|div|truediv|floordiv|pow|mod|and|or|xor))__")


@dataclass(frozen=True)
class Parts:
    """This rank's `own` part of a tensor, of which the ranks have `counts` along `dim`."""

    mesh: Mesh
    own: Tensor
    dim: int
    counts: list[int]

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole tensor's shape."""
        return (*self.own.shape[: self.dim], sum(self.counts), *self.own.shape[self.dim + 1 :])

    @property
    def bytes(self) -> int:
        """The whole tensor's size."""
        return math.prod(self.shape) * self.own.element_size()

    def gather(self) -> Tensor:
        """The whole tensor. In the backward pass, each part gets the sum of all ranks' gradients. Collective."""
        group = self.mesh.dp
        rows = self.own.movedim(self.dim, 0)
        rows = rows.to(torch.uint8) if rows.dtype == torch.bool else rows
        found = collectives.all_to_all_rows(
            torch.cat([rows] * group.size), group, [len(rows)] * group.size, self.counts
        )
        return found.to(self.own.dtype).movedim(0, self.dim).contiguous()

    def as_tensor(self) -> Tensor:
        """The whole tensor if it is small, and else a stand-in for it. Collective."""
        if self.bytes <= AT_ONCE:
            return self.gather()
        tensor = _StandIn.apply(self.own, self.shape).as_subclass(ShardedTensor)
        tensor.parts = self
        return tensor

    def own_of(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's part of a tensor that all have whole."""
        rank = self.mesh.dp.rank
        return tensor.narrow(dim, sum(self.counts[:rank]), self.counts[rank])


class _StandIn(torch.autograd.Function):
    """A tensor with the whole's shape, and no memory. Only a custom autograd function would compute with it."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, shape: tuple[int, ...]) -> Tensor:
        return own.new_full((), math.nan if own.is_floating_point() else 0).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise _too_large("A custom autograd function", gradient.shape)


class ShardedTensor(Tensor):
    """A tensor that is too large to gather unless it must be. Any use of its values is collective."""

    parts: Parts

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _PROPERTIES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = next(each for each in tensors_in((args, kwargs)) if isinstance(each, ShardedTensor))
        if name == "__repr__":
            return f"ShardedTensor(shape={list(first.parts.shape)})"
        call = _Call(func, name.strip("_"), args, kwargs, first.parts)
        rule = _RULES.get(call.name)
        if _IN_PLACE.fullmatch(name):
            if args[0] is first:  # A change to a gathered copy would be lost.
                if rule is not _elementwise or call.on_own_rows() is None:
                    raise _too_large(name, first.parts.shape)
                return first
            rule = None
        found = rule(call) if rule else None
        if found is not None:
            return found
        args, kwargs = map_tensors(lambda tensor: whole(tensor, name), (args, kwargs))
        return func(*args, **kwargs)


def whole(tensor: Tensor, purpose: str = "The model") -> Tensor:
    """`tensor` as an ordinary one, if there is room for it. Collective for a `ShardedTensor`."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    parts = tensor.parts
    memory = min(parts.mesh.dp.all_gather_object(device_memory(parts.mesh.device, local_process_count())))
    if parts.bytes > ROOM * memory:
        raise _too_large(purpose, parts.shape)
    return parts.gather()


def _too_large(purpose: str, shape: Sequence[int]) -> DataError:
    return DataError(
        f"{purpose} needs an output of shape {list(shape)} for the whole global batch, which is too large to gather on "
        "each dp rank. First make one number of each token or row, with slices, arithmetic, log_softmax, gather, sum, "
        "argmax or cross_entropy: those run on each rank's own rows, and any loss of their results is exact. Or give a "
        "compute_loss_func that divides a sum by num_items_in_batch, and pass average_over_ranks=True."
    )


@dataclass(frozen=True)
class _Call:
    """A call of one of torch's functions. `parts` are those of its first `ShardedTensor`."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parts: Parts

    def argument(self, place: int, name: str, default: object = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def on_own_rows(self, from_left: bool = False) -> Any:
        """The function's result for this rank's part of every argument. None if those are not cut alike."""
        parts = self.parts
        ndim = parts.own.ndim
        for each in tensors_in((self.args, self.kwargs)):
            if isinstance(each, ShardedTensor):
                if (each.parts.dim, each.parts.counts, each.ndim) != (parts.dim, parts.counts, ndim):
                    return None
            elif each.ndim > ndim or sum(parts.counts) == 1:  # One row may be broadcast.
                return None

        def own(tensor: Tensor) -> Tensor:
            if isinstance(tensor, ShardedTensor):
                return tensor.parts.own
            dim = parts.dim if from_left else parts.dim - (ndim - tensor.ndim)
            is_by_row = 0 <= dim < tensor.ndim and tensor.shape[dim] == sum(parts.counts)
            return parts.own_of(tensor, dim) if is_by_row else tensor

        args, kwargs = map_tensors(own, (self.args, self.kwargs))
        return self.function(*args, **kwargs)

    def result(self, found: object, dim: int, counts: list[int] | None = None) -> Any:
        """The whole result, of which `found` is this rank's part along `dim`."""
        return map_tensors(lambda own: Parts(self.parts.mesh, own, dim, counts or self.parts.counts).as_tensor(), found)


def _elementwise(call: _Call) -> Any:
    if call.name == "where" and len(call.args) + len(call.kwargs) == 1:
        return None
    found = call.on_own_rows()
    is_here = found is not None and found.device == call.parts.own.device
    return call.result(found, call.parts.dim) if is_here else None


def _along_dims(call: _Call) -> Any:
    """A function that works along other dimensions than the one that is cut, and may remove them."""
    parts = call.parts
    given = call.argument(2, "dim", -1) if call.name in ("topk", "take_along_dim") else call.argument(1, "dim")
    if given is None and call.name in ("sum", "mean") and not call.kwargs:
        total = replace(parts, own=parts.own.sum()[None], dim=0, counts=[1] * len(parts.counts)).gather().sum()
        return total / math.prod(parts.shape) if call.name == "mean" else total
    given = [given] if isinstance(given, int) else given
    if not isinstance(given, list | tuple) or not given:
        return None
    dims = [dim % parts.own.ndim for dim in given]
    if parts.dim in dims:
        return None
    if call.name in ("gather", "take_along_dim"):
        index = tensors_in((call.args, call.kwargs))[-1]
        if not isinstance(call.argument(0, "input"), ShardedTensor) or index.shape[parts.dim] != sum(parts.counts):
            return None
    if (found := call.on_own_rows()) is None:
        return None
    removed = parts.own.ndim - tensors_in(found)[0].ndim
    if removed not in (0, len(dims)):
        return None
    return call.result(found, parts.dim - (sum(dim < parts.dim for dim in dims) if removed else 0))


def _new_dim(call: _Call) -> Any:
    found = call.on_own_rows()
    if found is None:
        return None
    return call.result(found, call.parts.dim + (call.argument(1, "dim", 0) % found.ndim <= call.parts.dim))


def _reordered(call: _Call) -> Any:
    """A tensor with a different size in each dimension shows where the one that is cut goes."""
    parts = call.parts
    probe = torch.empty([2 + dim for dim in range(parts.own.ndim)], device="meta")
    args, kwargs = map_tensors(lambda _: probe, (call.args, call.kwargs))
    return call.result(call.on_own_rows(), call.function(*args, **kwargs).shape.index(2 + parts.dim))


def _reshaped(call: _Call) -> Any:
    """The parts follow each other in memory, so a new shape keeps them apart if each is whole rows of it."""
    parts = call.parts
    args, kwargs = map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (call.args, call.kwargs))
    wanted = call.function(*args, **kwargs)
    dim = next((dim for dim, size in enumerate(wanted.shape) if size > 1), 0)
    old_row = math.prod(parts.shape[parts.dim + 1 :])
    new_row = math.prod(wanted.shape[dim + 1 :])
    is_plain = math.prod(parts.shape[: parts.dim]) == 1 and wanted.dtype == parts.own.dtype
    if not is_plain or any(count * old_row % new_row for count in parts.counts):
        return None
    counts = [count * old_row // new_row for count in parts.counts]
    shape = (*wanted.shape[:dim], counts[parts.mesh.dp.rank], *wanted.shape[dim + 1 :])
    return call.result(parts.own.reshape(shape), dim, counts)


def _indexed(call: _Call) -> Any:
    parts = call.parts
    tensor, index = call.args
    entries = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(tensor, ShardedTensor):
        return None
    if isinstance(mask := entries[0], Tensor) and mask.dtype == torch.bool:
        if len(entries) > 1 or mask.ndim <= parts.dim or math.prod(parts.shape[: parts.dim]) > 1:
            return None
        mask = whole(mask, "A mask")
        counts = [int(each.sum()) for each in mask.split(parts.counts, parts.dim)]
        return call.result(parts.own[parts.own_of(mask, parts.dim)], 0, counts)
    if not all(entry is Ellipsis or type(entry) in (slice, int) for entry in entries):
        return None
    place = entries.index(Ellipsis) if Ellipsis in entries else len(entries)
    before, after = entries[:place], entries[place + 1 :]
    entries = [*before, *[slice(None)] * (parts.own.ndim - len(before) - len(after)), *after]
    kept = range(sum(parts.counts))[entries[parts.dim]]
    if isinstance(kept, int):
        entries[parts.dim] = slice(kept, kept + 1)
        return tensor[tuple(entries)].reshape(torch.empty(parts.shape, device="meta")[index].shape)
    if kept.step != 1:
        return None
    starts = [0, *accumulate(parts.counts[:-1])]
    runs = [
        range(count)[max(kept.start - start, 0) : max(kept.stop - start, 0)]
        for count, start in zip(parts.counts, starts, strict=True)
    ]
    own = runs[parts.mesh.dp.rank]
    entries[parts.dim] = slice(own.start, own.stop)
    dim = sum(isinstance(entry, slice) for entry in entries[: parts.dim])
    return call.result(parts.own[tuple(entries)], dim, list(map(len, runs)))


def _rows(call: _Call) -> Any:
    if call.argument(1, "dim", 0) != 0:
        return None
    return tuple(call.args[0][row] for row in range(call.parts.shape[0]))


def _chunks(call: _Call) -> Any:
    """`chunk` and `split` give slices, whose lengths a tensor on the meta device tells."""
    tensor, *rest = call.args
    dim = call.argument(2, "dim", 0) % tensor.ndim
    pieces = call.function(torch.empty(tensor.shape, device="meta"), *rest, **call.kwargs)
    ends = [0, *accumulate(piece.shape[dim] for piece in pieces)]
    return tuple(tensor[(*[slice(None)] * dim, slice(start, stop))] for start, stop in pairwise(ends))


def _loss(call: _Call) -> Any:
    """One of `torch.nn.functional`'s losses: each rank finds its rows' terms, and they are then reduced."""
    kwargs = call.kwargs
    has_classes = call.name in ("cross_entropy", "nll_loss")
    if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None or "reduction" not in kwargs:
        return None
    if has_classes and (call.parts.dim != 0 or call.parts.own.ndim == 1):
        return None
    if not has_classes and kwargs.get("weight") is not None:
        return None
    by_row = replace(call, kwargs={}, function=lambda *args: call.function(*args, **kwargs | {"reduction": "none"}))
    if (found := by_row.on_own_rows(from_left=has_classes)) is None:
        return None
    terms = call.result(found, call.parts.dim)
    target = call.args[1]
    if kwargs["reduction"] in ("none", "sum"):
        return terms if kwargs["reduction"] == "none" else terms.sum()
    if kwargs["reduction"] == "batchmean":
        return terms.sum() / len(terms)
    if not has_classes or target.is_floating_point():
        return terms.mean()
    labels = whole(target, call.name)
    labels = labels[labels != kwargs["ignore_index"]]
    return terms.sum() / (len(labels) if kwargs.get("weight") is None else kwargs["weight"][labels].sum())


_PROPERTIES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "layout", "element_size"),
    *("is_floating_point", "is_cuda", "is_cpu", "is_meta", "requires_grad", "grad_fn", "is_leaf"),
}
_RULES: dict[str, Callable[[_Call], Any]] = {
    name: rule
    for rule, names in {
        _elementwise: "float double half bfloat16 to type_as contiguous detach clone neg exp log log1p abs square sqrt "
        "pow tanh sigmoid log_sigmoid clamp clamp_min add sub rsub mul div rdiv logaddexp masked_fill where nan_to_num",
        _along_dims: "softmax log_softmax logsumexp sum mean max min amax argmax topk gather take_along_dim squeeze",
        _new_dim: "unsqueeze stack",
        _reordered: "transpose permute movedim",
        _reshaped: "view reshape flatten",
        _indexed: "getitem",
        _rows: "unbind",
        _chunks: "chunk split",
        _loss: "cross_entropy nll_loss kl_div mse_loss",
    }.items()
    for name in names.split()
}
