"""Norms, sums and extremes of a whole tensor, from those of the parts that ranks hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.rewrite.placement import Placement

# torch's functions by name: what each finds, and its arguments after the tensor.
REDUCTIONS = {
    "norm": ("norm", ("p", "dim", "keepdim")),
    "linalg_norm": ("norm", ("ord", "dim", "keepdim")),
    "linalg_vector_norm": ("norm", ("ord", "dim", "keepdim")),
    "sum": ("sum", ("dim", "keepdim")),
    "mean": ("mean", ("dim", "keepdim")),
    "max": ("max", ("dim", "keepdim")),
    "amax": ("max", ("dim", "keepdim")),
    "min": ("min", ("dim", "keepdim")),
    "amin": ("min", ("dim", "keepdim")),
}


class Reduction(NamedTuple):
    """A reduction of all of a tensor's numbers to one. Only a norm has an `order`."""

    kind: str
    order: float = 2.0

    def of_part(self, part: Tensor) -> float:
        if self.kind == "norm":
            return float(torch.linalg.vector_norm(part, self.order, dtype=torch.float64))
        if self.kind in ("sum", "mean"):
            return float(part.sum(dtype=torch.float64))
        return float(part.max() if self.kind == "max" else part.min())

    def of_whole(self, of_parts: Sequence[float], size: int) -> float:
        values = torch.tensor(of_parts, dtype=torch.float64, device="cpu")
        if self == Reduction("norm", 0.0):  # It counts the numbers that are not zero.
            return sum(of_parts)
        return self.of_part(values) / (size if self.kind == "mean" else 1)


def reduction_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Reduction | None:
    """What a call of one of `REDUCTIONS` asks for. It is None for some dimensions alone, or a norm of matrices."""
    kind, names = REDUCTIONS[name]
    given = dict(zip(names, args[1:], strict=False)) | kwargs
    order = given.get("p", given.get("ord"))
    dims = given.get("dim", given.get("axis"))
    if given.get("keepdim") or not (dims is None or args[0].ndim == 1):
        return None
    if order in (None, "fro"):
        return Reduction(kind)
    of_matrix = order == "nuc" or (name == "linalg_norm" and args[0].ndim > 1)
    return None if of_matrix else Reduction(kind, float(order))


def counted_parts(shards: Shards, placement: Placement, tensor: Tensor) -> list[Tensor]:
    """The parts of a tensor that is cut like a parameter which this rank counts. Over all ranks, each counts once."""
    if not shards.is_owner(placement):
        return []
    parts = [local(tensor)]
    if placement.split is not None and placement.split.overlaps:
        own = parts[0].reshape(placement.local_shape(*placement.at(shards.mesh.axes, shards.mesh.rank)))
        parts = [own[box.local] for box in shards.owned_boxes(placement)]
    return [part for part in parts if part.numel()]
