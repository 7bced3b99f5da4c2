"""Summing replicated gradients over the data-parallel ranks while the backward pass is still running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from shardwright.common.processes import Group

BUCKET = 2**23  # Elements summed in one collective.


def in_buckets(sizes: Sequence[int]) -> list[range]:
    """Runs of neighbours that have at most `BUCKET` elements, or else are alone."""
    starts: list[int] = []
    total = 0
    for index, size in enumerate(sizes):
        if not starts or total + size > BUCKET:
            starts.append(index)
            total = 0
        total += size
    return list(map(range, starts, [*starts[1:], len(sizes)]))


@contextlib.contextmanager
def summing(group: Group, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Enclose a step's last backward pass. Afterwards the gradients of `parameters` are whole. Collective."""
    buckets = _Buckets(group, parameters[::-1])
    with contextlib.ExitStack() as hooks:
        for bucket in buckets.waiting:
            for parameter in bucket.parameters:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(buckets.arrived, bucket)))
        yield
    buckets.finish()


class _Bucket:
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        self.missing = set(parameters)

    @torch.no_grad()
    def start(self, group: Group) -> None:
        """Take the gradients out of the parameters, so that a term that comes later can be told apart."""
        self.had = [parameter.grad is not None for parameter in self.parameters]
        terms = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        self.flat = torch.cat([term.flatten() for term in terms]) if len(terms) > 1 else terms[0].flatten()
        for parameter in self.parameters:
            parameter.grad = None
        self.wait: Callable[[], object] = group.start_all_reduce(self.flat)

    def totals(self) -> list[Tensor]:
        self.wait()
        parts = self.flat.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(parameter) for part, parameter in zip(parts, self.parameters, strict=True)]


class _Buckets:
    """Every rank sends every bucket, and in one order, whichever gradients it has."""

    def __init__(self, group: Group, parameters: Sequence[nn.Parameter]) -> None:
        self._group = group
        self._parameters = parameters
        runs = in_buckets([parameter.numel() for parameter in parameters])
        self.waiting = [_Bucket(parameters[run.start : run.stop]) for run in runs]
        self._sent: list[_Bucket] = []

    def arrived(self, bucket: _Bucket, parameter: nn.Parameter) -> None:
        bucket.missing.discard(parameter)
        while self.waiting and not self.waiting[0].missing:
            self._send_next()

    def _send_next(self) -> None:
        self._sent.append(self.waiting.pop(0))
        self._sent[-1].start(self._group)

    @torch.no_grad()
    def finish(self) -> None:
        while self.waiting:
            self._send_next()
        parameters = self._parameters
        count = len(self._parameters)
        # Under reentrant checkpointing, a weight that layers share gets its gradient in several terms.
        flags = [*(had for bucket in self._sent for had in bucket.had), *(p.grad is not None for p in parameters)]
        counts = self._group.sum_counts(flags, parameters[0].device)
        totals = [total for bucket in self._sent for total in bucket.totals()]
        for parameter, total, early, late in zip(parameters, totals, counts[:count], counts[count:], strict=True):
            if late:
                rest = torch.zeros_like(total) if parameter.grad is None else parameter.grad.contiguous()
                total += self._group.all_reduce(rest)
            parameter.grad = total if early or late else None
