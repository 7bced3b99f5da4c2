"""Turning the terms that ranks hold after the backward pass into the whole model's gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwright.checkpoint.shards import Shards, local
from shardwright.comm.mesh import Group

BUCKET = 2**24  # Elements summed in one collective.


class Gradients:
    """This rank's gradients. Making one is collective."""

    def __init__(self, shards: Shards) -> None:
        self._shards, mesh = shards, shards.mesh
        # Each sum has a group, a slot for each distinct part in it, this rank's slot, and the parameters' names.
        self._sums: list[tuple[Group, int, int, list[str]]] = []
        by_axis, by_stages = defaultdict(list), defaultdict(list)
        for placement in shards.placements:
            for axis in placement.summed if mesh.pp.rank in placement.pp_ranks else ():
                along = range(mesh[axis].size)
                holders = map(placement.first_holder, along) if axis == placement.split_axis else (0 for _ in along)
                by_axis[axis, tuple(holders)].append(placement.name)
            if len(placement.pp_ranks) > 1:
                by_stages[placement.pp_ranks].append(placement.name)
        for (axis, firsts), names in by_axis.items():
            parts = sorted(set(firsts))
            self._sums.append((mesh[axis], len(parts), parts.index(firsts[mesh[axis].rank]), names))
        for pp_ranks, names in by_stages.items():
            if (group := mesh.pipeline_subgroup(pp_ranks)) is not None:
                self._sums.append((group, 1, 0, names))

    def set_aside(self) -> list[Tensor | None]:
        """Remove and return the gradients that are there."""
        earlier = [parameter.grad for parameter in self._shards.parameters()]
        self.clear()
        return earlier

    def add(self, earlier: Sequence[Tensor | None]) -> None:
        """Add what was set aside."""
        for parameter, gradient in zip(self._shards.parameters(), earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def clear(self) -> None:
        """Remove the gradients."""
        for parameter in self._shards.parameters():
            parameter.grad = None

    @torch.no_grad()
    def _sum_terms(self) -> None:
        """Sum over all the ranks that hold a term. A parameter that none of them used keeps no gradient."""
        for group, slots, slot, names in self._sums:
            parameters = [self._shards.model.get_parameter(name) for name in names]
            flags = torch.tensor([p.grad is not None for p in parameters], device=self._shards.mesh.device)
            used = [p for p, count in zip(parameters, group.all_reduce(flags.int()).tolist(), strict=True) if count]
            for bucket in _buckets(used):
                if len(bucket) == slots == 1 and bucket[0].is_contiguous():
                    group.all_reduce(bucket[0])
                    continue
                flat = bucket[0].new_zeros(slots, sum(gradient.numel() for gradient in bucket))
                torch.cat([gradient.flatten() for gradient in bucket], out=flat[slot])
                totals = group.all_reduce(flat)[slot].split([gradient.numel() for gradient in bucket])
                for gradient, total in zip(bucket, totals, strict=True):
                    gradient.copy_(total.view(gradient.shape))

    def on_any_rank(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """Whether any rank has one of `gradients`. Collective."""
        mesh = self._shards.mesh
        return mesh.world.all_reduce(torch.tensor(int(any(g is not None for g in gradients)), device=mesh.device)) > 0

    def are_all_missing(self) -> bool:
        """Whether the model has parameters that train, and none has a gradient. Collective."""
        trains = any(parameter.requires_grad for parameter in self._shards.model.parameters())
        return trains and not self.on_any_rank([parameter.grad for parameter in self._shards.parameters()])

    @property
    def mean_over(self) -> int:
        """What FSDP divides most gradients by. The backward pass makes up for it, as each rank has a term of a sum."""
        return self._shards.mesh["loss"].size if self._shards.mesh["shard"].size > 1 else 1

    def finish(self, factor: float) -> None:
        """Make whole gradients, times `factor`, of what the backward pass has left. Collective."""
        self._sum_terms()
        shards, by_factor = self._shards, defaultdict(list)
        for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
            divided = placement.shard.count * shards.mesh[placement.replicas].size if placement.shard else 1
            by_factor[factor * divided / self.mean_over].append(parameter)
        for each, parameters in by_factor.items():
            _scale(parameters, each)

    def scale(self, factor: float) -> None:
        """Multiply the gradients."""
        _scale(self._shards.parameters(), factor)

    @torch.no_grad()
    def norm(self) -> Tensor:
        """The L2 norm of the whole model's gradient, which counts each shard, replica and tied weight once."""
        shards, counted = self._shards, []
        for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
            if parameter.grad is not None and shards.is_owner(placement):
                own = local(parameter.grad)
                overlaps = placement.split is not None and placement.split.overlaps
                counted += [own[box.local] for box in shards.owned_boxes(placement)] if overlaps else [own]
        # Row by row: one fp32 sum over millions of squares is off in the fourth digit.
        rows = [torch.linalg.vector_norm(each, dim=-1).flatten() for each in counted if each.numel()]
        squares = torch.cat([*rows, torch.zeros(1, device=shards.mesh.device)]).double().square().sum()
        return shards.mesh.world.all_reduce(squares).sqrt().float()


def _scale(parameters: Sequence[nn.Parameter], factor: float) -> None:
    if factor != 1 and (gradients := [local(p.grad) for p in parameters if p.grad is not None]):
        torch._foreach_mul_(gradients, factor)


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = local(parameter.grad)
        if bucket and size + gradient.numel() > BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.numel()
    if bucket:
        yield bucket
