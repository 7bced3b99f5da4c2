"""Turning the terms that ranks hold after the backward pass into the whole model's gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwright.checkpoint.shards import Shards, local
from shardwright.comm.mesh import Group

_BUCKET = 2**24  # Elements summed in one collective.


class Gradients:
    """This rank's gradients. Making one is collective."""

    def __init__(self, shards: Shards) -> None:
        self._shards, mesh, layout = shards, shards.mesh, shards.layout
        # Each sum has a group, a slot for each distinct part in it, this rank's slot, and the parameters' names.
        self._sums: list[tuple[Group, int, int, list[str]]] = []
        by_holders, by_stages = defaultdict(list), defaultdict(list)
        for placement in shards.placements:
            if placement.partial and mesh.pp.rank in placement.pp_ranks:
                by_holders[tuple(map(placement.first_holder, range(layout.tp)))].append(placement.name)
            if len(placement.pp_ranks) > 1:
                by_stages[placement.pp_ranks].append(placement.name)
        for holders, names in by_holders.items():
            parts = sorted(set(holders))
            self._sums.append((mesh.tp, len(parts), parts.index(holders[mesh.tp.rank]), names))
        for pp_ranks, names in by_stages.items():
            if (group := mesh.pipeline_subgroup(pp_ranks)) is not None:
                self._sums.append((group, 1, 0, names))
        if layout.zero == 0 and layout.dp > 1:
            self._sums.append((mesh.dp, 1, 0, [placement.name for placement in shards.held]))

    def set_aside(self) -> list[Tensor | None]:
        """Remove and return the gradients that are there, which are whole and must not be summed again."""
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
    def sum_terms(self) -> None:
        """Sum over all the ranks that hold a term. A parameter that none of them used keeps no gradient."""
        for group, slots, slot, names in self._sums:
            parameters = [self._shards.model.get_parameter(name) for name in names]
            flags = torch.tensor([p.grad is not None for p in parameters], device=self._shards.mesh.device)
            used = [p for p, count in zip(parameters, group.sum(flags.int()).tolist(), strict=True) if count]
            for bucket in _buckets(used):
                if len(bucket) == slots == 1 and bucket[0].is_contiguous():
                    group.sum(bucket[0])
                    continue
                flat = bucket[0].new_zeros(slots, sum(gradient.numel() for gradient in bucket))
                torch.cat([gradient.flatten() for gradient in bucket], out=flat[slot])
                totals = group.sum(flat)[slot].split([gradient.numel() for gradient in bucket])
                for gradient, total in zip(bucket, totals, strict=True):
                    gradient.copy_(total.view(gradient.shape))

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        """Multiply the gradients."""
        for parameter in self._shards.parameters() if factor != 1 else ():
            if parameter.grad is not None:
                local(parameter.grad).mul_(factor)

    @torch.no_grad()
    def norm(self) -> Tensor:
        """The L2 norm of the whole model's gradient, which counts each shard, replica and tied weight once."""
        shards = self._shards
        counted = (shards.model.get_parameter(p.name).grad for p in shards.held if shards.is_first_holder(p))
        # Row by row: one fp32 sum over millions of squares is off in the fourth digit.
        rows = [
            torch.linalg.vector_norm(local(g), dim=-1).flatten() for g in counted if g is not None and local(g).numel()
        ]
        squares = torch.cat([*rows, torch.zeros(1, device=shards.mesh.device)]).double().square().sum()
        return shards.mesh.world.sum(squares).sqrt().float()


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = local(parameter.grad)
        if bucket and size + gradient.numel() > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.numel()
    if bucket:
        yield bucket
