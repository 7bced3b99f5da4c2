"""Running a step's microbatches through this rank's stages, on torch's schedules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from shardwright.errors import PolicyError, ShardwrightError
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.pipeline.carrier import P2PBuffer, Pack, Unpack, part_lengths
from shardwright.parallel.pipeline.router import Router
from shardwright.parallel.pipeline.stage import Activations, Key, ShapeRoute, StageRoute, crossing
from shardwright.parallel.pipeline.stubs import MetaStubs
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.structure import ancestors
from shardwright.parallel.trees import tensors_in, with_tensors


@dataclass(frozen=True)
class Work:
    """What a pipeline runs in one step.

    Attributes:
        shapes: For each microbatch, something that is equal for those whose tensors have the same shapes.
        loss: Runs the whole model on a microbatch, and returns what to differentiate.
        around: Calls `function` as `around(microbatch, stage, function)`, with parameters, precision and seeds set.
        inputs_train: Whether the model's inputs need a gradient.
    """

    shapes: Sequence[Hashable]
    loss: Callable[[int], Tensor]
    around: Callable[[int, int, Callable[[], Tensor]], Tensor]
    inputs_train: bool = False


@dataclass(frozen=True)
class _Cut:
    keys: list[Key]
    shapes: list[list[Any]]  # For each microbatch, blanks laid out like the value of each key.
    trained: list[bool]  # For each key.
    length: int


class _Stage(nn.Module):
    """What torch's stage calls. It has no parameters, so torch leaves them, and FSDP, to us."""

    def __init__(self, function: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, carrier: Tensor, microbatch: Tensor) -> Tensor:
        return self.function(int(microbatch), carrier)


class _PipelineStage(pipelining.PipelineStage):
    """A stage that greets no neighbour on its own rank, as at the tip of a V: torch 2.11's gloo fails on that.

    Newer releases have the stages vote on whether their shapes are known, and wait for the device to read the
    result. Ours always are, so after one vote, which also connects the ranks, they take that `verdict` on the host.
    """

    verdict: Tensor | None = None

    def _warmup_forward_vote(self, *args: Any, **kwargs: Any) -> Tensor:
        return super()._warmup_forward_vote(*args, **kwargs) if self.verdict is None else self.verdict

    def _warmup_backward_result(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.verdict is None:
            self.verdict = super()._warmup_backward_result(*args, **kwargs).cpu()
        return self.verdict

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]


class Pipeline:
    """The pipeline stages that this rank runs."""

    def __init__(self, model: nn.Module, design: Design, state: RunState, router: Router, stubs: MetaStubs) -> None:
        self._model = model
        self._design = design
        self._state = state
        self._router = router
        self._stubs = stubs
        self._own = [stage for stage, rank in enumerate(design.stages.ranks) if rank == state.mesh.pp.rank]
        self._last = len(design.stages.layers) - 1
        self._schedules: dict[tuple[int, ...], tuple[Any, list[_PipelineStage]]] = {}
        self._verdict: Tensor | None = None
        # The layer by which each parameter has come into play, or None for one that only the task head uses.
        starts = {path: index for index, path in enumerate(design.structure.layers)}
        for stack in design.structure.stacks:
            starts |= dict.fromkeys(stack.stem, stack.indices[0]) | dict.fromkeys(stack.tail, stack.indices[-1])
        # What has no stage may run before any layer.
        starts |= dict.fromkeys(design.stages.replicated, 0)
        above = {path for stack in design.structure.stacks for path in ancestors(stack.path)}
        starts |= {path: 0 for p in design.placements for path in p.paths if ancestors(path)[0] in above}
        self._first_use = {
            p.name: min(
                (starts[at] for path in p.paths for at in (path, *ancestors(path)) if at in starts),
                default=None,
            )
            for p in design.placements
        }

    def train(self, work: Work) -> None:
        """Run forward and backward. The last step's schedule serves again if as much crosses each cut."""
        cuts = self._cuts(work)
        count = len(work.shapes)
        self._state.deferred = [] if self._design.layout.schedule == "zbv" else None
        sizes = (count, *(cut.length for cut in cuts.values()))
        kept = self._schedules.pop(sizes, None)  # One that fails is left in the midst of a step.
        self._schedules.clear()
        runner, stages = kept or self._schedule(count, cuts)
        indices = torch.arange(count)
        first = [torch.zeros(count, device=self._state.mesh.device)] if 0 in self._own else []
        self._step = work, cuts
        try:
            with _own_errors():
                runner.step(*first, microbatch=indices, target=indices, return_outputs=False)
        finally:
            del self._step
        for stage in stages:
            stage.clear_runtime_states()
        self._verdict = stages[0].verdict
        self._schedules[sizes] = runner, stages

    def _schedule(self, count: int, cuts: dict[int, _Cut]) -> tuple[Any, list[_PipelineStage]]:
        mesh = self._state.mesh
        schedule = self._design.layout.schedule

        def like(stage: int, loss: bool = False) -> Tensor:
            shape = () if loss else (cuts[stage].length if stage else 1,)
            return torch.empty(shape, device="meta", requires_grad=True)

        stages = [
            _PipelineStage(
                _Stage(partial(self._run_in_step, stage)),
                stage,
                self._last + 1,
                mesh.device,
                input_args=(like(stage),),
                output_args=(like(stage + 1, loss=stage == self._last),),
                group=mesh.pp.process_group,
                dw_builder=self._take_deferred if schedule == "zbv" else None,
            )
            for stage in self._own
        ]
        for each in stages:
            each.verdict = self._verdict
        kind: Any = {
            # With fewer microbatches than stages there is no steady state, and torch's 1F1B refuses to run.
            "1f1b": pipelining.Schedule1F1B if count > self._last else pipelining.ScheduleGPipe,
            "gpipe": pipelining.ScheduleGPipe,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zbv": pipelining.ScheduleZBVZeroBubble,
        }[schedule]
        runner = kind(stages if len(stages) > 1 else stages[0], count, loss_fn=lambda loss, _: loss, scale_grads=False)
        return runner, stages

    def _run_in_step(self, stage: int, microbatch: int, carrier: Tensor) -> Tensor:
        return self._run_stage(*self._step, stage, microbatch, carrier)

    def evaluate(self, work: Work) -> None:
        """Run forward only. torch's zero-bubble schedule cannot, so each microbatch is handed along in turn."""
        cuts = self._cuts(work)
        mesh = self._state.mesh
        ranks = self._design.stages.ranks
        carrier = torch.zeros(1, device=mesh.device)
        for microbatch in range(len(work.shapes)):
            for stage in self._own:
                if stage > 0 and stage - 1 not in self._own:
                    carrier = torch.empty(cuts[stage].length, device=mesh.device)
                    dist.recv(carrier, group=mesh.pp.process_group, group_src=ranks[stage - 1])
                carrier = self._run_stage(work, cuts, stage, microbatch, carrier)
                if stage < self._last and stage + 1 not in self._own:
                    dist.send(carrier, group=mesh.pp.process_group, group_dst=ranks[stage + 1])

    def rehearse(self, work: Work) -> Tensor:
        """The first microbatch's loss, with every stage run here in turn."""
        cuts = self._cuts(work)
        carrier = torch.zeros(1, device=self._state.mesh.device)
        for stage in range(self._last + 1):
            carrier = self._run_stage(work, cuts, stage, 0, carrier)
        return carrier

    def _cuts(self, work: Work) -> dict[int, _Cut]:
        """What enters each stage but the first."""
        blanks: dict[Hashable, Activations] = {}
        for shape in dict.fromkeys(work.shapes):
            route = ShapeRoute(self._design, self._state, self._stubs)
            with torch.no_grad(), self._router.along(route):
                blanks[shape] = route.run(partial(work.loss, work.shapes.index(shape)))
        uses = self._first_use.items()
        first_trained = min(
            (layer for name, layer in uses if layer is not None and self._model.get_parameter(name).requires_grad),
            default=len(self._design.structure.layers),
        )
        cuts = {}
        for stage, layers in list(enumerate(self._design.stages.layers))[1:]:
            keys = crossing(self._design, layers.start, self._state.every_layer)
            shapes = [[blanks[shape][key] for key in keys] for shape in work.shapes]
            ends = [self._design.structure.stack_of(at).indices[-1] if kind == "result" else at for kind, at in keys]
            length = max(sum(part_lengths(tensors_in(each), self._state.lossy)) for each in shapes)
            cuts[stage] = _Cut(keys, shapes, [work.inputs_train or end >= first_trained for end in ends], length)
        return cuts

    def _run_stage(self, work: Work, cuts: dict[int, _Cut], stage: int, microbatch: int, carrier: Tensor) -> Tensor:
        def buffer(cut: _Cut) -> P2PBuffer:
            return P2PBuffer(tensors_in(cut.shapes[microbatch]), cut.length, self._state.lossy)

        def run() -> Tensor:
            received: Activations = {}
            anchor = torch.zeros((), device=carrier.device, requires_grad=True)
            if stage > 0:
                cut = cuts[stage]
                shapes = cuts[stage].shapes[microbatch]
                trained = [wanted for wanted, value in zip(cut.trained, shapes, strict=True) for _ in tensors_in(value)]
                anchor, *tensors = Unpack.apply(buffer(cut), carrier, trained)
                received = dict(zip(cut.keys, with_tensors(shapes, tensors), strict=True))
            route = StageRoute(self._design, self._state, self._stubs, stage, received)
            with self._router.along(route):
                loss = route.run(partial(work.loss, microbatch))
            if loss is not None:
                return loss.float() + anchor
            sent = tensors_in([route.activations[key] for key in cuts[stage + 1].keys])
            expected = buffer(cuts[stage + 1])
            if _shapes(sent) != _shapes(expected.blanks):
                raise PolicyError(
                    f"Stage {stage} returns shapes {_shapes(sent)}, not {_shapes(expected.blanks)}. A pipeline needs "
                    "the layers of a stack that are built alike to return the same shapes."
                )
            return Pack.apply(expected, anchor, *sent)

        return work.around(microbatch, stage, run)

    def _take_deferred(self) -> Callable[[], None]:
        """The weight gradients that the backward pass just run has queued, as the schedule's later step."""
        queue = self._state.deferred or []
        taken = queue[::-1]
        queue[:] = []

        def run() -> None:
            while taken:
                taken.pop()()

        return run


def _shapes(tree: object) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(tree)]


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """torch wraps whatever a stage raises in a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, ShardwrightError):
            raise error.__cause__ from None
        raise
