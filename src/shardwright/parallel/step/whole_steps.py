"""The step of an optimiser that needs whole matrices, such as Muon, Adafactor or 8-bit Adam.

Each parameter and its gradient are sent to its steward, which runs the optimiser's own `step` on them and sends the
new values back. The stewards work side by side, in turns, so that only a few matrices are whole on a rank at once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwright.errors import OptionError
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.comm import failures
from shardwright.parallel.optim import twins
from shardwright.parallel.optim.stewards import stage_ranks, stewards_of
from shardwright.parallel.rewrite.placement import Placement
from shardwright.parallel.step.overlap import in_buckets
from shardwright.store.checkpoint_format import Box


@torch.no_grad()
def step(optimizer: Optimizer, models: Sequence[Shards]) -> None:
    """Take the optimiser's whole step. It holds parameters of the `models`, and perhaps others. Collective."""

    def turns() -> Iterator[Mapping[Tensor, Tensor]]:
        others = dict.fromkeys(twins.parameters_of(optimizer))
        for shards in models:
            ranks = stewards_of(optimizer, shards).ranks
            yield from _turns(optimizer, shards, ranks)
            for placement in shards.placements:
                if placement.name in ranks or shards.mesh.pp.rank not in placement.pp_ranks:
                    others.pop(shards.model.get_parameter(placement.name), None)
        yield {parameter: parameter for parameter in others}

    with failures.shared(models[0].mesh):
        twins.step_in_turns(optimizer, turns())
        for shards in models:
            _share_numbers(optimizer, shards)


def _turns(optimizer: Optimizer, shards: Shards, ranks: Mapping[str, int]) -> Iterator[dict[Tensor, Tensor]]:
    """Yield this rank's whole stand-ins for each turn, and send out what has become of them."""
    queues = defaultdict(list)
    for placement in sorted(_with_gradients(optimizer, shards, ranks), key=lambda each: -math.prod(each.shape)):
        queues[ranks[placement.name]].append(placement)
    buckets = [
        [queue[run.start : run.stop] for run in in_buckets([math.prod(each.shape) for each in queue])]
        for queue in queues.values()
    ]
    for side_by_side in zip_longest(*buckets, fillvalue=()):
        turn = [(placement, ranks[placement.name]) for bucket in side_by_side for placement in bucket]
        stand_ins = _gather(shards, turn)
        if stand_ins:
            yield stand_ins
        _scatter(shards, turn, stand_ins)


def _with_gradients(optimizer: Optimizer, shards: Shards, ranks: Mapping[str, int]) -> list[Placement]:
    """The parameters to step, on which the stage's ranks must agree."""
    mesh = shards.mesh
    parameters = dict(zip(shards.held, shards.parameters(), strict=True))
    states = ((ranks.get(p.name, mesh.rank), optimizer.state.get(each, {})) for p, each in parameters.items())
    counts = [
        any(rank != mesh.rank and any(getattr(v, "ndim", 0) for v in state.values()) for rank, state in states),
        *(placement.name in ranks for placement in parameters),
        *(placement.name in ranks and each.grad is not None for placement, each in parameters.items()),
    ]
    strays, *totals = mesh.tp.sum_counts(mesh["loss"].sum_counts(counts, mesh.device), mesh.device)
    name = type(optimizer).__name__
    if strays:
        raise OptionError(
            f"One rank keeps {name}'s state for each matrix, but another has been given some. Its state_dict is only "
            "that rank's share. Use the ParallelModel's save_checkpoint and load_checkpoint."
        )
    for placement, holders in zip(parameters, totals, strict=False):
        if holders not in (0, len(stage_ranks(shards))):
            raise OptionError(
                f"Only some ranks have given {placement.name} to {name}. Choose its parameters by name or by ndim: "
                "their sizes differ between ranks."
            )
    return [placement for placement, graded in zip(parameters, totals[len(parameters) :], strict=True) if graded]


def _boxes_by_rank(shards: Shards, placement: Placement, steward: int) -> dict[int, list[Box]]:
    """The blocks that each rank of the stage holds, from the steward on."""
    ranks = sorted(stage_ranks(shards), key=lambda rank: rank < steward)
    return {rank: placement.boxes(*placement.at(shards.mesh.axes, rank)) for rank in ranks}


def _gather(shards: Shards, turn: Sequence[tuple[Placement, int]]) -> dict[Tensor, Tensor]:
    post = _Post(shards.mesh.rank)
    stand_ins: dict[Tensor, Tensor] = {}
    for placement, steward in turn:
        parameter = shards.model.get_parameter(placement.name)
        parts = (local(parameter), local(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad))
        wholes = parts
        is_cut = bool(placement.split or placement.shard)
        if steward == post.rank:
            if is_cut:
                wholes = (parts[0].new_empty(placement.shape), parts[1].new_empty(placement.shape))
            stand_ins[parameter] = twins.stand_in_for(parameter, wholes[0])
            stand_ins[parameter].grad = wholes[1]
        if not is_cut:
            continue
        sent: set[tuple[object, ...]] = set()
        for rank, boxes in _boxes_by_rank(shards, placement, steward).items():
            for box in (box for box in boxes if (box.start, box.size) not in sent):
                sent.add((box.start, box.size))
                for part, whole in zip(parts, wholes, strict=True):
                    post.add(rank, part, box.local, steward, whole, box.whole)
    post.deliver()
    return stand_ins


def _scatter(shards: Shards, turn: Sequence[tuple[Placement, int]], stand_ins: Mapping[Tensor, Tensor]) -> None:
    post = _Post(shards.mesh.rank)
    for placement, steward in turn:
        parameter = shards.model.get_parameter(placement.name)
        whole = stand_ins.get(parameter, parameter)
        for rank, boxes in _boxes_by_rank(shards, placement, steward).items():
            for box in boxes:
                post.add(steward, whole, box.whole, rank, local(parameter), box.local)
    for stand_in in stand_ins.values():
        stand_in.grad = None
    post.deliver()
    for stand_in in stand_ins.values():
        stand_in.data = stand_in.new_empty(0)  # Its twin may outlive the turn.


class _Post:
    """Blocks of tensors to copy between ranks. All of them list the same copies, and a pair exchanges one message."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._outgoing: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        self._incoming: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def add(
        self, sender: int, source: Tensor, at: tuple[slice, ...], receiver: int, target: Tensor, to: tuple[slice, ...]
    ) -> None:
        """Only the sender reads `source[at]`, and only the receiver writes `target[to]`."""
        if sender == receiver == self.rank:
            target[to].copy_(source[at])
        elif sender == self.rank:
            self._outgoing[receiver, source.dtype].append(source[at])
        elif receiver == self.rank:
            self._incoming[sender, target.dtype].append(target[to])

    def deliver(self) -> None:
        sends = [
            dist.P2POp(dist.isend, torch.cat([block.reshape(-1) for block in blocks]), peer)
            for (peer, _), blocks in self._outgoing.items()
        ]
        receives = [
            dist.P2POp(dist.irecv, blocks[0].new_empty(sum(block.numel() for block in blocks)), peer)
            for (peer, _), blocks in self._incoming.items()
        ]
        for work in dist.batch_isend_irecv(sends + receives) if sends or receives else []:
            work.wait()
        for message, blocks in zip(receives, self._incoming.values(), strict=True):
            for block, values in zip(blocks, message.tensor.split([block.numel() for block in blocks]), strict=True):
                block.copy_(values.view(block.shape))


def _share_numbers(optimizer: Optimizer, shards: Shards) -> None:
    """Give all ranks the numbers in the state of each group's first parameter, where Adafactor's schedule looks."""
    mesh = shards.mesh
    ranks = stewards_of(optimizer, shards).ranks
    placements = {shards.model.get_parameter(placement.name): placement for placement in shards.placements}
    firsts = [each for group in optimizer.param_groups for each in group["params"][:1] if each in placements]
    own = {}
    for first in (each for each in firsts if ranks.get(placements[each].name) == mesh.rank):
        numbers = {key: value for key, value in optimizer.state.get(first, {}).items() if twins.is_number(value)}
        own[placements[first].name] = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in numbers.items()}
    stages = {placements[each].pp_ranks for each in twins.parameters_of(optimizer) if each in placements}
    if mesh.pp.size > 1 and all((stage,) in stages for stage in range(mesh.pp.size)):
        reports = mesh.world.all_gather_object(own)
    else:  # Another stage may have no part in this optimiser.
        reports = [each for lane in mesh["loss"].all_gather_object(mesh.tp.all_gather_object(own)) for each in lane]
    for name, numbers in (item for report in reports for item in report.items()):
        if numbers and name not in own:
            optimizer.state[shards.model.get_parameter(name)] |= numbers
