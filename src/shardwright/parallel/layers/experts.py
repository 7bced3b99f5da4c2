"""Sending each token to the ranks that hold its experts. None is dropped."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.parallel.comm import collectives
from shardwright.parallel.layers.calls import Forward, argument
from shardwright.parallel.layers.regions import Regions
from shardwright.parallel.layers.state import RunState


class Dispatcher:
    """A dispatcher stands before a module that holds `owned[rank]` of the experts, along the axis `experts`.

    Tensor-parallel ranks have the same tokens, so each takes those for its own experts and they sum their results.
    Expert-parallel ranks have different tokens, which travel by all-to-all.
    """

    def __init__(self, state: RunState, regions: Regions | None, owned: Sequence[range], names: Sequence[str]) -> None:
        self._state = state
        self._regions = regions
        self._owned = owned
        self._names = names

    @torch.compiler.disable
    def run(self, forward: Forward, /, *args: object, **kwargs: object) -> Tensor:
        """Wrap the module."""
        hidden, chosen, weights = (argument(name, self._names, (args, kwargs)) for name in self._names[:3])
        if self._regions is None:
            return self._own_share(forward, hidden, chosen, weights)
        hidden = self._regions.copy_in(hidden, self._state.lossy)
        chosen, weights = (self._regions.copy_in(each, lossy=False) for each in (chosen, weights))
        return self._regions.reduce_out(self._own_share(forward, hidden, chosen, weights))

    def _own_share(self, forward: Forward, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        tp = self._state.mesh.tp
        ep = self._state.mesh.ep
        # Sorted by expert, the pairs of a token and an expert are also sorted by rank.
        experts, pairs = chosen.flatten().sort(stable=True)
        load = torch.bincount(experts, minlength=self._owned[-1].stop)
        ends = [0, *load.cumsum(0).tolist()]
        targets = self._owned[tp.rank :: tp.size]
        runs = [pairs[ends[own.start] : ends[own.stop]] for own in targets]
        pairs = torch.cat(runs) if tp.size > 1 else pairs
        tokens = pairs // chosen.shape[-1]
        own = targets[ep.rank]
        rows = hidden.index_select(0, tokens)
        if ep.size == 1:
            results = _run_experts(forward, rows, load[None, own.start : own.stop])
        else:
            loads = [F.pad(load[run.start : run.stop], (0, max(map(len, targets)) - len(run))) for run in targets]
            arriving = ep.all_to_all(torch.stack(loads))[:, : len(own)]
            sent = list(map(len, runs))
            received = arriving.sum(1).tolist()
            results = _run_experts(forward, collectives.all_to_all_rows(rows, ep, sent, received), arriving)
            results = collectives.all_to_all_rows(results, ep, received, sent)
        weighted = (results * weights.flatten()[pairs, None]).to(hidden.dtype)
        return torch.zeros_like(hidden).index_add_(0, tokens, weighted)


def _run_experts(forward: Forward, rows: Tensor, loads: Tensor) -> Tensor:
    """`loads` is `[senders, experts]`: how many of `rows` are for each of this rank's experts, from each sender."""
    count = len(rows)
    numbers = torch.arange(loads.shape[1], device=rows.device).repeat(len(loads))
    experts = numbers.repeat_interleave(loads.flatten(), output_size=count)
    if count == 0:  # The gradients must still be made, and the collectives that carry them must still run.
        rows = F.pad(rows, (0, 0, 0, 1))
        experts = numbers[:1]
    return forward(rows, experts[:, None], rows.new_ones(len(rows), 1))[:count]
