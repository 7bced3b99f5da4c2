"""Running a rewritten model: training steps, losses without gradients, and plain calls."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.checkpoint.shards import Shards
from shardwright.comm import random
from shardwright.errors import ModelError, OptionError
from shardwright.pipeline.runner import Work
from shardwright.rewrite.design import refuse_coupled_rows
from shardwright.training import batches
from shardwright.training.gradients import Gradients
from shardwright.training.objective import LossFunction, Objective
from shardwright.training.scaling import LossScale
from shardwright.training.sharding import Sharding
from shardwright.training.transforms import Rewritten

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Executor:
    """Shards a rewritten model's parameters, and runs it. All methods are collective."""

    def __init__(self, rewritten: Rewritten, allocate: bool) -> None:
        self.rewritten, self.mesh, design = rewritten, rewritten.state.mesh, rewritten.design
        self._sharding = Sharding(rewritten, allocate)
        self.shards = Shards(rewritten.model, design.placements, design.layout, self.mesh)
        self.gradients = Gradients(self.shards)
        self._empty = next((name for name, p in rewritten.model.named_parameters() if p.is_meta), None)
        self.scale = LossScale() if design.options.precision == "fp16" else None
        self.seed: int = self.mesh.world.broadcast_object(torch.initial_seed())
        self.draws = 0  # Passes so far in training mode, which number the random streams.

    def train(self, batch: Any, loss_fn: LossFunction | None) -> tuple[Tensor, bool]:
        """Add the batch's gradients. Returns its loss, and whether all was finite; if not, no gradient is left."""
        self._refuse_stock_checkpointing()
        objective = Objective(self.rewritten, batch, loss_fn, lossy=True)
        scale = self.scale.value if self.scale else 1.0
        weight = scale * self.gradients.mean_over
        work = Work(objective.shapes, lambda index: objective.loss(index) * weight, self._around)
        earlier = self.gradients.set_aside()
        try:
            with torch.enable_grad(), self._pass(objective.batch, step=True), objective.running():
                self._backward(objective, work, weight)
        except BaseException:
            self.gradients.clear()
            self.gradients.add(earlier)
            raise
        loss, factor = objective.finish()
        self.gradients.finish(factor / scale)
        finite = bool((self.gradients.norm() + loss).isfinite())
        if finite:
            self.gradients.add(earlier)
        else:
            self.gradients.clear()
        if self.scale:
            self.scale.update(finite)
        return loss, finite

    def _backward(self, objective: Objective, work: Work, weight: float) -> None:
        pipeline = self.rewritten.pipeline
        # The routers' gradient depends on all the batch's choices, so no backward pass may start before they are known.
        if objective.balances and (pipeline or len(work.shapes) > 1):
            self._forward(work)
            objective.settle(weight)
            objective.start_again()
        with self._sharding.step(backward=True):
            if pipeline:
                pipeline.train(work)
                return
            for index in range(len(work.shapes)):
                loss = self._around(index, 0, partial(_differentiable, work.loss, index))
                objective.settle(weight)
                loss.backward()

    @torch.no_grad()
    def _forward(self, work: Work) -> None:
        with self._sharding.step(backward=False):
            if self.rewritten.pipeline:
                self.rewritten.pipeline.evaluate(work)
            else:
                for index in range(len(work.shapes)):
                    self._around(index, 0, partial(work.loss, index))

    @torch.no_grad()
    def evaluate(self, batch: Any, loss_fn: LossFunction | None) -> Tensor:
        """The batch's loss."""
        objective = Objective(self.rewritten, batch, loss_fn, lossy=self.rewritten.model.training)
        with self._pass(objective.batch, step=True), objective.running():
            self._forward(Work(objective.shapes, objective.loss, self._around))
            objective.settle(0.0)
        return objective.finish()[0]

    @torch.no_grad()
    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], search: bool) -> Any:
        """`function(*args, **kwargs)`, whole and exact. A `search` may call the model any number of times."""
        moved = batches.fresh(batches.on_device({"args": args, "kwargs": kwargs}, self.mesh.device))
        refuse_coupled_rows(self.rewritten.model, self.rewritten.design.layout, 1)
        if search:
            random.share_streams(self.mesh)
        elif (balance := self.rewritten.balance) and self.rewritten.pipeline and balance.is_on(kwargs):
            function = partial(balance.call_across_stages, function)
        run = self._sharding.run_gathered if search else self._sharding.run
        with self._pass(kwargs, step=False), self._sharding.step(backward=False), self._seeded(0, 0), self._autocast():
            return run(partial(function, *moved["args"], **moved["kwargs"]))

    def _refuse_stock_checkpointing(self) -> None:
        """Its second run of a layer would have another layer's dropout seed, or take another route."""
        layout, modules = self.rewritten.design.layout, self.rewritten.model.modules()
        if layout.tp * layout.pp > 1 and any(vars(module).get("gradient_checkpointing") for module in modules):
            raise OptionError(
                "transformers' gradient checkpointing does not work under tp or pp. Leave it off, and use "
                "Options(recompute=1.0)."
            )

    def _around(self, microbatch: int, stage: int, function: Callable[[], Tensor]) -> Tensor:
        with self._seeded(microbatch, stage), self._autocast():
            return self._sharding.run(function)

    def _seeded(self, microbatch: int, stage: int) -> contextlib.AbstractContextManager[None]:
        place = (self.seed, self.draws, self.mesh.dp.rank, microbatch)
        self.rewritten.state.replica_seeds = random.mix(*place), Counter()
        if not self.rewritten.model.training:
            return contextlib.nullcontext()
        return random.seeded(random.mix(*place, stage), self.mesh.device)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = _DTYPES.get(self.rewritten.design.options.precision)
        return torch.autocast(self.mesh.device.type, dtype) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def _pass(self, inputs: Mapping[str, Any], step: bool) -> Iterator[None]:
        """Set how the layers run. Splitting by position and fp8 are for the `step`s of training only."""
        state, design, model = self.rewritten.state, self.rewritten.design, self.rewritten.model
        if self._empty:
            raise ModelError(f"{self._empty} is on the meta device. Load the model with ParallelModel.from_pretrained.")
        settings = [model.config, getattr(model, "generation_config", None), inputs.get("generation_config")]
        state.every_layer = (
            inputs.get("output_hidden_states") not in (None, False)
            or any(getattr(each, "output_hidden_states", False) for each in settings)
            or any(getattr(model.config, stack.role.every_layer or "", False) for stack in design.anatomy.stacks)
        )
        state.running = True
        state.by_position = step and design.layout.sequence_parallel
        state.lossy = step and design.layout.fp8_communication
        if model.training:
            self.draws += 1
            # As in the stock model, one draw decides for the whole batch.
            chances = [(i, p) for i, p in self.rewritten.layerdrop.items() if self.rewritten.layer(i).training]
            state.dropped = frozenset(i for i, p in chances if random.mix(self.seed, self.draws, "drop", i) < p * 2**63)
        try:
            yield
        finally:
            state.running = state.by_position = state.lossy = state.every_layer = state.filler = False
            state.dropped, state.deferred = frozenset(), None


def _differentiable(loss: Callable[[int], Tensor], index: int) -> Tensor:
    """A rank whose rows use nothing that trains must still take part in the backward pass's collectives."""
    found = loss(index)
    return found if found.requires_grad else found + found.new_zeros((), requires_grad=True)
