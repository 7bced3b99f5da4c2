"""Turning the terms that ranks hold after the backward pass into the whole model's gradients."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwright.common.processes import Group
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.step import overlap
from shardwright.parallel.step.reductions import counted_parts
from shardwright.parallel.step.whole_gradients import WholeGradients


class _Sum(NamedTuple):
    """Some parameters whose terms a group sums. It has a slot for each distinct part of them, one for this rank's."""

    axis: str
    group: Group
    names: list[str]
    slots: int = 1
    slot: int = 0


class Gradients:
    """This rank's gradients. Making one is collective. Ranks all have, or all lack, those that are `always_used`."""

    def __init__(self, shards: Shards, always_used: Callable[[Placement], bool]) -> None:
        self._shards = shards
        self.whole = WholeGradients(shards)
        self._versions: list[int | None] = []  # Those of the gradients that the last call left.
        mesh = shards.mesh
        replicated = shards.held if mesh["shard"].size == 1 else ()
        self._overlapped = [p.name for p in replicated if "loss" in p.summed and always_used(p)]
        self._summed: set[str] = set()  # Over the replicas, in this step's backward pass.
        self._sums: list[_Sum] = []
        by_axis = defaultdict(list)
        by_stages = defaultdict(list)
        for placement in shards.placements:
            if mesh.pp.rank in placement.pp_ranks:
                for axis in placement.summed:
                    along = range(mesh[axis].size)
                    firsts = map(placement.first_replica, along) if axis == placement.split_axis else (0 for _ in along)
                    by_axis[axis, tuple(firsts)].append(placement.name)
            if len(placement.pp_ranks) > 1:
                by_stages[placement.pp_ranks].append(placement.name)
        for (axis, replicas), names in by_axis.items():
            parts = sorted(set(replicas))
            self._sums.append(_Sum(axis, mesh[axis], names, len(parts), parts.index(replicas[mesh[axis].rank])))
        for pp_ranks, names in by_stages.items():
            if (group := mesh.pipeline_subgroup(pp_ranks)) is not None:
                self._sums.append(_Sum("pp", group, names))

    def set_aside(self) -> list[Tensor | None]:
        """Remove and return the gradients that are there."""
        self.whole.hide()
        earlier = [parameter.grad for parameter in self._shards.parameters()]
        self.drop()
        return earlier

    def add(self, earlier: Sequence[Tensor | None]) -> None:
        """Add the gradients that were set aside."""
        sums = []
        terms = []
        for parameter, gradient in zip(self._shards.parameters(), earlier, strict=True):
            if gradient is not None:
                if parameter.grad is not None:
                    sums.append(local(gradient))
                    terms.append(local(parameter.grad))
                parameter.grad = gradient
        if sums:
            torch._foreach_add_(sums, terms)

    def show(self, norms: Tensor) -> None:
        """Hand the gradients, which have these `norms`, to the caller. Collective."""
        self._versions = [None if each.grad is None else each.grad._version for each in self._shards.parameters()]
        self.whole.show(norms)

    def clear(self) -> None:
        """Remove the gradients that the caller has been shown."""
        self.whole.forget()
        self.drop()

    def drop(self) -> None:
        """Remove the gradients of a call that is not over."""
        self._summed = set()
        for parameter in self._shards.parameters():
            parameter.grad = None

    @contextlib.contextmanager
    def overlapping(self) -> Iterator[None]:
        """Enclose a step's last backward pass, if it is one call of `backward`: replicas sum while it runs."""
        named = {name: self._shards.model.get_parameter(name) for name in self._overlapped}
        named = {name: each for name, each in named.items() if each.requires_grad and each.is_contiguous()}
        with overlap.summing(self._shards.mesh["loss"], [*named.values()]) if named else contextlib.nullcontext():
            yield
        self._summed = set(named)

    @torch.no_grad()
    def _sum_terms(self) -> None:
        """Sum over all the ranks that hold a term. A parameter that none of them used keeps no gradient."""
        for axis, group, names, slots, slot in self._sums:
            left = [name for name in names if axis != "loss" or name not in self._summed]
            if not (parameters := [self._shards.model.get_parameter(name) for name in left]):
                continue
            counts = group.sum_counts([p.grad is not None for p in parameters], self._shards.mesh.device)
            for bucket in _buckets([p for p, count in zip(parameters, counts, strict=True) if count]):
                if len(bucket) == slots == 1 and bucket[0].is_contiguous():
                    group.all_reduce(bucket[0])
                    continue
                flat = bucket[0].new_zeros(slots, sum(gradient.numel() for gradient in bucket))
                torch.cat([gradient.flatten() for gradient in bucket], out=flat[slot])
                totals = group.all_reduce(flat)[slot].split([gradient.numel() for gradient in bucket])
                torch._foreach_copy_(bucket, [total.view_as(each) for each, total in zip(bucket, totals, strict=True)])

    def are_as_left(self, earlier: Sequence[Tensor | None]) -> bool:
        """Whether any rank has a gradient that nothing has zeroed or changed since the last call. Collective."""
        pairs = zip(earlier, self._versions, strict=False)
        return self._on_any_rank(any(each is not None and each._version == version for each, version in pairs))

    def _on_any_rank(self, holds: bool) -> bool:
        mesh = self._shards.mesh
        return mesh.world.sum_counts([holds], mesh.device) != [0]

    def are_all_missing(self) -> bool:
        """Whether the model has parameters that train, and none has a gradient. Collective."""
        trains = any(parameter.requires_grad for parameter in self._shards.model.parameters())
        return trains and not self._on_any_rank(any(each.grad is not None for each in self._shards.parameters()))

    @property
    def mean_over(self) -> int:
        """What FSDP divides most gradients by. The backward pass makes up for it, as each rank has a term of a sum."""
        return self._shards.mesh["loss"].size if self._shards.mesh["shard"].size > 1 else 1

    def finish(self, factor: float) -> None:
        """Make whole gradients, times `factor`, of what the backward pass has left. Collective."""
        self._sum_terms()
        shards = self._shards
        by_factor = defaultdict(list)
        for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
            divided = placement.shard.count * shards.mesh[placement.replicas].size if placement.shard else 1
            by_factor[factor * divided / self.mean_over].append(parameter)
        for each, parameters in by_factor.items():
            _scale(parameters, each)

    def clip(self, max_norm: float) -> Tensor:
        """Scale the gradients down to a norm of `max_norm`. Returns their norm before. Collective."""
        self.whole.hide()
        self.whole.require_changed_alike()
        norms = self.norms()
        norm = torch.linalg.vector_norm(norms)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        _scale(self._shards.parameters(), float(factor) if factor.is_cpu else factor.float())
        self.whole.show(norms * factor)
        return norm.float()

    @torch.no_grad()
    def norms(self) -> Tensor:
        """The L2 norm of each parameter's whole gradient, in fp64. Each shard, replica and tied weight counts once."""
        shards = self._shards
        nothing = torch.zeros(1, device=shards.mesh.device)
        counted = []
        for placement in shards.placements:
            gradient = shards.model.get_parameter(placement.name).grad
            parts = [] if gradient is None else counted_parts(shards, placement, gradient)
            if len(parts) > 1:
                parts = [torch.cat([torch.linalg.vector_norm(part, dim=-1).flatten() for part in parts])]
            counted.append(parts[0] if parts else nothing)
        if shards.mesh.device.type == "cuda":
            norms = torch._foreach_norm(counted)
        else:  # Row by row: on a CPU, one fp32 sum over millions of squares is off in the fourth digit.
            rows = [torch.linalg.vector_norm(each, dim=-1) for each in counted]
            norms = tuple(torch.linalg.vector_norm(each, dtype=torch.float64) for each in rows)
        return shards.mesh.world.all_reduce(torch.stack(norms).double().square()).sqrt()


def _scale(parameters: Sequence[nn.Parameter], factor: float | Tensor) -> None:
    gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if gradients and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(gradients, factor)


def _buckets(parameters: Sequence[nn.Parameter]) -> list[list[Tensor]]:
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(local(parameter.grad))
    return [gradients[run.start : run.stop] for run in overlap.in_buckets([each.numel() for each in gradients])]
