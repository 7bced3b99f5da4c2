"""Running a rewritten model: training steps, losses without gradients, and plain calls."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwright.errors import DataError, ModelError, OptionError
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.comm import failures, random
from shardwright.parallel.families.registry import is_shipped
from shardwright.parallel.layers.batch_norm import share_statistics
from shardwright.parallel.layers.calls import Forward, argument_names, cache_in, no_cache
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.pipeline.relay import has_plain_cache
from shardwright.parallel.pipeline.runner import Work
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.design import stage_norms
from shardwright.parallel.step import batches, global_batch, optimizers
from shardwright.parallel.step.accumulation import Accumulation
from shardwright.parallel.step.backward import Backward
from shardwright.parallel.step.caller import reads_parameters
from shardwright.parallel.step.gradients import Gradients
from shardwright.parallel.step.microbatches import ITEMS, own_digest, require_one_batch
from shardwright.parallel.step.objective import LossFunction, Objective
from shardwright.parallel.step.passes import Rewritten
from shardwright.parallel.step.scaling import LossScale
from shardwright.parallel.step.sharding import Sharding, always_used

T = TypeVar("T")
_DRY_PASS = -1  # As a microbatch: a pipeline's pass on shapes, which must not use up the caller's random numbers.
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Executor:
    """An executor shards a rewritten model's parameters, and runs it. All methods are collective."""

    def __init__(self, rewritten: Rewritten, allocate: bool) -> None:
        self.rewritten = rewritten
        self.mesh = rewritten.state.mesh
        design = rewritten.design
        self.sharding = Sharding(rewritten, allocate)
        self.shards = Shards(rewritten.model, design.placements, design.layout, self.mesh)
        self.gradients = Gradients(self.shards, always_used(rewritten))
        self._empty = next((name for name, p in rewritten.model.named_parameters() if p.is_meta), None)
        self.accumulation = Accumulation(self.mesh.world)
        self.scale = LossScale() if design.options.precision == "fp16" else None
        self.seed: int = self.mesh.world.broadcast_object(torch.initial_seed())
        self.draws = 0  # Passes so far in training mode, which number the random streams.
        self._streams = random.Streams(self.mesh.device)
        self._seed_modules()
        optimizers.listen(self)

    def _seed_modules(self) -> None:
        """Under pp and cp, ranks run the model's own code alike, around modules in which they draw differently."""
        model = self.rewritten.model
        design = self.rewritten.design
        if design.layout.pp * design.layout.cp == 1:
            return
        layers = {model.get_submodule(path) for path in design.structure.layers}
        paths = [*design.stages.units, *design.structure.layers, *(stack.home for stack in design.structure.stacks)]
        for module, path in {model.get_submodule(path): path for path in paths}.items():
            self.rewritten.editor.wrap(
                module, _in_own_stream, self._streams, self.rewritten.state, path, module in layers
            )

    def parameters(self) -> list[nn.Parameter]:
        return list(self.rewritten.model.parameters())

    def before_step(self) -> None:
        """An optimiser is to step, and must see plain tensors."""
        self.accumulation.end_step()
        self.gradients.whole.hide()
        self.gradients.whole.require_changed_alike()

    def after_step(self) -> None:
        self.gradients.whole.show_again()

    def train(self, batch: object, loss_fn: LossFunction | None) -> tuple[Tensor, bool]:
        """Add the batch's gradients. Returns its loss, and whether they were kept; if not, no gradient is left."""
        if self.rewritten.state.running:
            raise OptionError("A loss_fn cannot call forward_backward. Return the whole loss from it.")
        with failures.shared(self.mesh):
            self.accumulation.begin_call()
            with self._as_one_process(batch, loss_fn) as (batch, loss_fn):
                objective, backward = self.differentiate(batch, loss_fn)
            loss, factor = objective.finish()
            admits = partial(self.accumulation.admits, items=objective.items, counts=objective.counts)
            kept = backward.finish(loss, factor, loss_fn is not None, admits)
        self.accumulation.end_call(self.shards.parameters())
        return loss, kept

    @contextlib.contextmanager
    def _as_one_process(self, batch: Any, loss_fn: LossFunction | None) -> Iterator[tuple[object, LossFunction | None]]:
        """Any module, and its loss, get the global batch, unless the caller has microbatches. Yields both anew."""
        state = self.rewritten.state
        has_parts = isinstance(batch, list | tuple) or self.rewritten.design.layout.microbatches is not None
        if has_parts or state.global_batch or not is_any_module(self.rewritten.model):
            yield batch, loss_fn
            return
        batch = global_batch.joined(batch, self.mesh)
        if loss_fn is None and ITEMS in batch:
            raise DataError(f"{ITEMS} divides a sum, but it is not known what the module's loss is. Pass a loss_fn.")
        state.global_batch = True
        try:
            with random.seeded(random.mix(self.seed, self.draws), self.mesh.device):
                yield batch, partial(global_batch.as_term, loss_fn or global_batch.own_loss, self.mesh.dp.size)
        finally:
            state.global_batch = False

    def differentiate(self, batch: object, loss_fn: LossFunction | None) -> tuple[Objective, Backward]:
        """Run the forward and backward passes. Both results have still to be finished."""
        self.refuse_stock_checkpointing()
        objective = Objective(self.rewritten, batch, loss_fn, lossy=True)
        backward = Backward(self.gradients, objective.caller, self.scale)
        weight = backward.weight
        work = Work(objective.shapes, lambda i: objective.loss(i) * weight, self.around, objective.caller.in_inputs)
        with backward.undone_on_error(), torch.enable_grad(), self.running(objective.batch, True), objective.running():
            self._backward(objective, work, weight)
            objective.caller.backward_through_inputs()
            if loss_fn and self.rewritten.pipeline:
                with self._autocast():
                    objective.caller.find_on_earlier_stages(loss_fn)
        return objective, backward

    def _backward(self, objective: Objective, work: Work, weight: float) -> None:
        pipeline = self.rewritten.pipeline
        # The routers' gradient depends on all the batch's choices, so no backward pass may start before they are known.
        if objective.balances and (pipeline or len(work.shapes) > 1):
            self._forward(work)
            objective.settle(weight)
            objective.start_again()
        with self.sharding.step(backward=True):
            if pipeline:
                with self._seeded(_DRY_PASS):
                    pipeline.train(work)
                return
            for index in range(len(work.shapes)):
                loss = self.around(index, 0, partial(_differentiable, work.loss, index))
                objective.settle(weight)
                last = index == len(work.shapes) - 1
                if len(work.shapes) > 1:
                    self.sharding.before_backward(last)
                with self.gradients.overlapping() if last else contextlib.nullcontext():
                    loss.backward()

    @torch.no_grad()
    def _forward(self, work: Work) -> None:
        with self.sharding.step(backward=False):
            if self.rewritten.pipeline:
                with self._seeded(_DRY_PASS):
                    self.rewritten.pipeline.evaluate(work)
            else:
                for index in range(len(work.shapes)):
                    self.around(index, 0, partial(work.loss, index))

    @torch.no_grad()
    def evaluate(self, batch: object, loss_fn: LossFunction | None) -> Tensor:
        self._refuse_within_pipelined_step()
        with failures.shared(self.mesh), self._as_one_process(batch, loss_fn) as (batch, loss_fn):
            objective = Objective(self.rewritten, batch, loss_fn, lossy=self.rewritten.model.training)
            with self.running(objective.batch, step=True), objective.running():
                self._forward(Work(objective.shapes, objective.loss, self.around))
                objective.settle(0.0)
            return objective.finish()[0]

    @torch.no_grad()
    def call(self, function: Forward, args: tuple[object, ...], kwargs: dict[str, object], search: bool) -> Any:
        """`function(*args, **kwargs)`, whole and exact. A `search` may call the model any number of times."""
        self._refuse_within_pipelined_step()
        # Data-parallel ranks that each have all their parameters do not wait for one another.
        with failures.shared(self.mesh, by_dp_rank=self.mesh["shard"].size * self.mesh.ep.size == 1):
            return self._call(function, args, kwargs, search)

    def _refuse_within_pipelined_step(self) -> None:
        if self.rewritten.state.running and (self.rewritten.pipeline or self.rewritten.merger):
            raise OptionError(
                "Under pp, or with merge_padding, a loss_fn cannot run the model again. Compute what it needs, such as "
                "a reference's outputs, before the step."
            )

    def _call(self, function: Forward, args: tuple[object, ...], kwargs: dict[str, object], search: bool) -> Any:
        model = self.rewritten.model
        named = dict(zip(["inputs"] if search else argument_names(model), args, strict=False)) | kwargs
        if self.mesh.world.size > self.mesh.dp.size:
            require_one_batch(self.mesh, self.mesh.world.all_gather_object(own_digest(self.mesh, [named])))
        batches.require_tensors(named)
        if self.rewritten.pipeline and not self._keeps_cache:
            if cache_in(args, kwargs) is not None:
                raise OptionError(f"Under pp, {type(model).__name__} cannot keep its cache. Call it without one.")
            kwargs = kwargs | no_cache(model)
        # With a cache, transformers lets packed documents attend to each other.
        if not search and batches.is_packed(placed := batches.with_document_positions(named)):
            kwargs = (no_cache(model) if cache_in(args, kwargs) is None else {}) | kwargs
            kwargs |= {name: placed[name] for name in placed.keys() - named.keys()}
        moved = batches.fresh(batches.on_device({"args": args, "kwargs": kwargs}, self.mesh.device))
        if not search and (balance := self.rewritten.balance) and self.rewritten.pipeline and balance.is_on(kwargs):
            function = partial(balance.call_across_stages, function)
        run = self.sharding.run_gathered if search else self.sharding.run
        with self.running(kwargs, step=False), self.sharding.step(backward=False), self._seeded(0), self._autocast():
            return run(partial(function, *moved["args"], **moved["kwargs"]))

    @cached_property
    def _keeps_cache(self) -> bool:
        return is_shipped(self.rewritten.policy) or has_plain_cache(self.rewritten.model.config, self.rewritten.design)

    def refuse_stock_checkpointing(self) -> None:
        """transformers would run a layer again with another layer's dropout seed, or by another route."""
        layout = self.rewritten.design.layout
        is_on = any(vars(module).get("gradient_checkpointing") for module in self.rewritten.model.modules())
        if is_on and layout.tp * layout.pp * layout.cp > 1:
            raise OptionError(
                "transformers' gradient checkpointing does not work under tp, pp or cp. Leave it off, and use "
                "Options(recompute=1.0)."
            )

    def around(self, microbatch: int, stage: int, function: Callable[[], T]) -> T:
        """Call `function`, which runs the model, with its parameters, precision and seeds set."""
        with self._seeded(microbatch), self._autocast():
            return self.sharding.run(function)

    def _seeded(self, microbatch: int) -> contextlib.AbstractContextManager[None]:
        if self.rewritten.state.global_batch:  # All ranks draw alike, but within the calls that they share out.
            return contextlib.nullcontext()
        seed = random.mix(self.seed, self.draws, self.mesh.dp.rank, microbatch)
        self.rewritten.state.replica_seeds = seed, Counter()
        return self._streams.from_seed(seed) if self.rewritten.model.training else contextlib.nullcontext()

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = HALF_TYPES.get(self.rewritten.design.options.precision)
        return torch.autocast(self.mesh.device.type, dtype) if dtype else contextlib.nullcontext()

    def note_inputs(self, inputs: Mapping[str, object]) -> None:
        """See whether a call with `inputs` reads every layer's output."""
        model = self.rewritten.model
        stacks = self.rewritten.design.structure.stacks
        if is_any_module(model):
            return
        settings = [model.config, getattr(model, "generation_config", None), inputs.get("generation_config")]
        self.rewritten.state.every_layer = (
            inputs.get("output_hidden_states") not in (None, False)
            or any(getattr(each, "output_hidden_states", False) for each in settings)
            or any(getattr(model.config, stack.role.every_layer or "", False) for stack in stacks)
        )

    @contextlib.contextmanager
    def running(self, inputs: Mapping[str, object], step: bool) -> Iterator[None]:
        """Set how the layers run. Splitting by position and fp8 are for the `step`s of training only."""
        state = self.rewritten.state
        design = self.rewritten.design
        model = self.rewritten.model
        if self._empty:
            raise ModelError(f"{self._empty} is on the meta device. Load the model with ParallelModel.from_pretrained.")
        if not state.running:
            self.shards.require_unchanged()
        norms = stage_norms(model, design.structure, design.stages)
        before = vars(state) | {"lengths": dict(state.lengths)}  # A loss_fn may run the model in the midst of a step.
        state.filler = False
        state.deferred = None
        state.dropped = frozenset()
        self.note_inputs(inputs)
        state.running = True
        state.by_position = step and design.layout.sequence_parallel
        state.by_context = step and design.layout.cp > 1
        state.lossy = step and design.layout.fp8_communication
        if model.training or (step and state.global_batch):
            self.draws += 1
            # As in the stock model, one draw decides for the whole batch.
            chances = [(i, p) for i, p in self.rewritten.layerdrop.items() if self.rewritten.layer(i).training]
            state.dropped = frozenset(i for i, p in chances if random.mix(self.seed, self.draws, "drop", i) < p * 2**63)
        else:
            random.share_streams(self.mesh)
        try:
            with self.rewritten.hooks.guarding(self.shards, self.rewritten.owner):
                yield
            share_statistics(norms, self.mesh.pp)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" in str(error):
                raise reads_parameters("a parameter", model) from error
            raise
        finally:
            vars(state).update(before)


def _in_own_stream(
    streams: random.Streams,
    state: RunState,
    path: str,
    is_layer: bool,
    forward: Forward,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    with streams.branch(path, state.mesh.cp.rank if is_layer and state.by_context else 0):
        return forward(*args, **kwargs)


def _differentiable(loss: Callable[[int], Tensor], index: int) -> Tensor:
    """A rank whose rows use nothing that trains must still take part in the backward pass's collectives."""
    found = loss(index)
    return found if found.requires_grad else found + found.new_zeros((), requires_grad=True)
