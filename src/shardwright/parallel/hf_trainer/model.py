"""A sharded model as a trainer sees it: one that it calls, and whose loss it differentiates.

With the trainer's own `compute_loss`, a training call is a whole `forward_backward`, with its pipeline schedule and its
sliced loss. The gradients then wait until `backward` shows what the trainer has multiplied the loss by. Any other
`compute_loss` runs in an `OpenStep`.

Where ranks have their own examples, trainers give their losses one of two meanings. With `num_items_in_batch`, each is
a term of the whole, times the number of processes. Without it, each is a mean over that rank's examples.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.common.cuda import advise_on_precision
from shardwright.errors import ModelError, PolicyError
from shardwright.parallel.api.functions import parallelize
from shardwright.parallel.comm import random
from shardwright.parallel.derive.losses import takes_a_count
from shardwright.parallel.hf_trainer.sharing import SHARE, Sharing
from shardwright.parallel.hf_trainer.split_call import Cut, Splitter
from shardwright.parallel.hf_trainer.trl_head import FLAG, TrlHead
from shardwright.parallel.layers.calls import Forward, argument_names, no_cache
from shardwright.parallel.layers.criterion import IGNORED, has_own_loss
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.miniature.dummy_inputs import with_labels
from shardwright.parallel.miniature.miniature import make_miniature, needs_of, undisturbed
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.skeleton import body_of, core_of
from shardwright.parallel.step import batches
from shardwright.parallel.step.microbatches import ITEMS
from shardwright.parallel.step.open_step import OpenStep
from shardwright.parallel.trees import map_tensors, tensors_in

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

    from shardwright.parallel.trees import Batch


class TrainerModel:
    """This wrapper shards `module`, which stays the object that the trainer holds.

    Attributes:
        counted: Whether this batch's losses have the first of the two meanings.
        loss: The global batch's, after `backward`.
        overflowed: Whether fp16's loss scale has made the last step skip.
    """

    def __init__(
        self,
        module: PreTrainedModel | PeftModel,
        layout: Layout,
        options: Options,
        policy: Policy | None,
        sharing: Sharing,
        trains: bool,
    ) -> None:
        core = core_of(module)
        self._head = TrlHead.take_from(core)
        self._divides_by_items = _divides_by_items(core, layout) if trains and not is_any_module(core) else None
        self.parallel = parallelize(module, layout, options, policy=policy)
        self._executor = self.parallel._executor
        self._rewritten = self._executor.rewritten
        self.mesh = self._executor.mesh
        if trains and self.mesh.rank == 0:
            advise_on_precision(self.mesh.device, options.precision)
        self._sharing = sharing
        self._trains = trains
        self._splitter = Splitter(core, self.mesh, sharing)
        self._open: OpenStep | None = None
        self._finish: Any = None
        self._stack: contextlib.ExitStack | None = None
        self._inside = False
        self._has_gradients = False
        self._searches = 0
        self.counted = False
        self._training = False
        self._plain = False
        self._spoiled = False
        self.overflowed = False
        for each in {core, body_of(core)}:  # A loss on the hidden states may leave out the head.
            self._rewritten.editor.wrap(each, self._forward, argument_names(each))
        if not is_any_module(core) and core.can_generate():
            self._rewritten.editor.set(core, "generate", partial(self._generate, core.generate))

    @property
    def has_known_loss(self) -> bool:
        """Whether the policy describes the loss that the model computes."""
        return self._rewritten.criterion is not None and not has_own_loss(self._rewritten.model)

    @property
    def has_one_mean(self) -> bool:
        """Whether that loss has one term."""
        criterion = self._rewritten.criterion
        return self.has_known_loss and criterion is not None and len(criterion.loss.terms) == 1

    @contextlib.contextmanager
    def batch(self, training: bool = False, plain: bool = False) -> Iterator[None]:
        """Enclose a trainer's step. It is `plain` if the loss is the model's own, and nothing else is read."""
        self._training = training
        self._plain = plain
        self._has_gradients = False
        self._rewritten.hooks.loss_may_read = self._sharing.users_loss
        try:
            with contextlib.ExitStack() as self._stack, self._sharing.changed(in_step=True):
                yield
                if training and self._open is not None:
                    raise ModelError(
                        "training_step called the model, and no self.accelerator.backward(loss) followed. Use that in "
                        "place of loss.backward(), and make any later calls under torch.no_grad()."
                    )
        finally:
            self._stack = None
            self._open = None
            self._finish = None
            self._training = False
            self._plain = False

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Enclose calls within a step that its loss does not differentiate."""
        stack = self._stack
        self._stack = None
        try:
            yield
        finally:
            self._stack = stack

    def term(self, loss: Tensor) -> Tensor:
        """This rank's term of the global batch's loss."""
        sharing = self._sharing
        if not sharing.by_rank:
            return loss / sharing.ranks
        if sharing.is_filler:
            return loss.nan_to_num() * 0
        return loss * (1 / sharing.processes if self.counted else sharing.fraction)

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of what the trainer has made of the model's calls since the last `backward`."""
        if self._finish is not None:
            self.loss = loss.detach()
            kept = self._finish(loss)
        elif self._open is not None and self._stack is not None:
            if self._sharing.users_loss and self._open.reads_inside_of_a_part(loss):
                raise ModelError(
                    "The loss uses a tensor that a module has kept, which has only this dp rank's rows. Return it "
                    "among the model's outputs, with a value for each row, or take it with a forward hook. With "
                    "average_over_ranks=True, each rank computes the loss on its own examples, as under DDP."
                )
            self.loss, kept = self._open.backward(self.term(loss))
            self._stack.close()
            self._open = None
        else:
            raise ModelError(
                "The loss was computed without a call of the trainer's model. Call the model or its base_model, not a "
                "part of them, and add up all that is computed from one call before the backward pass."
            )
        self._has_gradients = True
        self._spoiled |= not kept
        if self._spoiled:
            self._executor.gradients.clear()

    def end_accumulation(self) -> None:
        """The optimiser steps next."""
        self.overflowed = self._spoiled and self._executor.scale is not None
        self._spoiled = False

    def _generate(self, generate: Forward, /, *args: object, **kwargs: object) -> object:
        if self._inside:
            return generate(*args, **kwargs)
        if self._open is not None:
            raise ModelError("A sharded model cannot generate between a step's calls. Generate first.")
        self._sharing.begin_call()
        given = dict(zip(inspect.signature(generate).parameters, args, strict=False)) | kwargs
        inputs = {name: value for name, value in given.items() if name not in (SHARE, "synced_gpus")}
        with self._entered():
            if not self._sharing.splits_calls:
                return self.parallel.generate(**inputs)
            self._searches += 1  # Each rank samples for its rows, and the streams that all share must stay alike.
            seed = random.mix(self._executor.seed, self._executor.draws, self._searches, self.mesh.dp.rank)
            with random.seeded(seed, self.mesh.device):
                return self._splitter.generate(lambda part: self.parallel.generate(**part), inputs)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False

    def _forward(self, names: list[str], forward: Forward, /, *args: object, **kwargs: object) -> object:
        if self._inside or (self._rewritten.state.running and self._open is None):
            return forward(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = {name: value for name, value in given.items() if name != SHARE and value is not None}
        if not self._trains and torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs)):
            raise ModelError("A sharded reference, teacher or reward model passes no gradient back to its inputs.")
        self._sharing.begin_call()
        with self._entered():
            if self._plain and self.has_known_loss:
                return self._forward_backward(inputs)
            only_looks = self._has_gradients and self._open is None and not torch.is_grad_enabled()
            if self._stack is None or only_looks:
                step = OpenStep(self._executor, training=False, filler=False)
                with torch.inference_mode(False), torch.no_grad(), step.running():  # FSDP reuses what it makes here.
                    return self._call(step, forward, inputs)
            if self._open is None:
                step = OpenStep(self._executor, self._training, self._sharing.is_filler)
                self._open = self._stack.enter_context(step.running())
            return self._call(self._open, forward, inputs)

    def _honours(self, inputs: Batch) -> bool:
        criterion = self._rewritten.criterion
        known = self._divides_by_items
        return ITEMS in inputs and (bool(criterion and criterion.loss.loss_kwargs) if known is None else known)

    def _forward_backward(self, inputs: Batch) -> dict[str, Tensor]:
        processes = self._sharing.processes if ITEMS in inputs else 1
        if not self._honours(inputs):
            inputs.pop(ITEMS, None)
        is_filler = self._sharing.is_filler
        if self._sharing.splits_calls:
            cut = self._splitter.cut(inputs)
            inputs = cut.take(inputs)
            is_filler = cut.is_filler
        if is_filler:
            inputs = batches.take_rows(inputs, batches.count_rows(inputs), range(0))
        objective, backward = self._executor.differentiate(inputs, None)
        loss, factor = objective.finish()
        leaf = loss.clone().requires_grad_()
        self._finish = lambda final: backward.finish(loss, factor * float(torch.autograd.grad(final, leaf)[0]), False)
        return {"loss": leaf / processes}

    def _call(self, step: OpenStep, forward: Forward, inputs: Batch) -> object:
        sharing = self._sharing
        fused = bool(inputs.pop(FLAG, False))
        weight = inputs.pop("router_aux_loss_coef", None) if fused else None
        function = partial(self._head.forward, self._rewritten) if fused and self._head else forward
        inputs = (no_cache(self._rewritten.model) if sharing.in_step or batches.is_packed(inputs) else {}) | inputs
        router_loss = None

        def run(part: Batch, is_part: bool = False) -> Any:
            nonlocal router_loss
            outputs, router_loss = step.call(function, part, is_part)
            if self._rewritten.design.options.precision == "fp32":
                return outputs
            return map_tensors(lambda t: t.float() if t.is_floating_point() else t, outputs)  # As accelerate does.

        def run_part(part: Batch, cut: Cut) -> tuple[Any, Callable[[Tensor], Tensor] | None]:
            self._rewritten.state.filler = cut.is_filler
            if cut.dim is None:
                return run(part), None
            return run(part, is_part=True), self._term_of_loss(part, fused, cut.is_filler)

        outputs = self._splitter.call(run_part, inputs) if sharing.splits_calls else run(inputs)
        if not isinstance(outputs, dict):
            return outputs
        changes: dict[str, Any] = {}
        if outputs.get("loss") is not None and self._stack and sharing.by_rank and not fused:
            term = self._term_of_loss(inputs, fused, sharing.is_filler)
            unknown = 1 if self._honours(inputs) else sharing.fraction
            loss = term(outputs["loss"]) if term else outputs["loss"] * unknown
            changes["loss"] = loss / (1 if ITEMS in inputs else sharing.fraction or 1)
        if router_loss is not None and (balance := self._rewritten.balance) is not None:
            changes["aux_loss"] = router_loss
            if outputs.get("loss") is not None:
                share = (balance.weight if weight is None else weight) / (sharing.processes if ITEMS in inputs else 1)
                changes["loss"] = {**outputs, **changes}["loss"] + share * router_loss
        return type(outputs)(**{**outputs, **changes}) if changes else outputs

    def _term_of_loss(self, part: Batch, fused: bool, is_filler: bool) -> Callable[[Tensor], Tensor] | None:
        """What makes the model's loss on `part` a term of its loss on all ranks' parts, if that is known."""
        own = self._count_labels(part, fused)
        everyones = self.mesh.dp.all_gather_object(own and [0 if is_filler else count for count in own])
        if not all(everyones):
            return None
        totals = [sum(counts) for counts in zip(*everyones, strict=True)]
        # A loss of several means can be weighted only if the ranks have the same share of each.
        for counts in everyones:
            if [count * totals[0] for count in counts] != [counts[0] * total for total in totals]:
                return None
        count = everyones[self.mesh.dp.rank][0]
        if is_filler or (totals[0] and not count):
            return lambda loss: loss.nan_to_num() * 0
        if not totals[0] or (ITEMS in part if fused else self._honours(part)):
            return lambda loss: loss
        return lambda loss: loss * (count / totals[0])

    def _count_labels(self, inputs: Batch, fused: bool) -> list[int]:
        """What each mean in the model's loss divides by. There are none if that is not known."""
        if fused:
            labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][:, 1:]
            return [int((labels != IGNORED).sum())]
        criterion = self._rewritten.criterion
        if not (criterion and self.has_known_loss and any(term.labels in inputs for term in criterion.loss.terms)):
            return []
        try:
            return [criterion.count(term, target) for term, target in criterion.targets(inputs).items()]
        except PolicyError:
            return []


def _divides_by_items(model: PreTrainedModel, layout: Layout) -> bool | None:
    """Whether the stock model heeds `num_items_in_batch`, which differs between classes and releases."""
    try:
        miniature = make_miniature(model, needs_of(layout))
    except ModelError:
        return None
    with undisturbed(), torch.no_grad():
        batch = with_labels(miniature.model, miniature.inputs[0])
        return None if batch is None else takes_a_count(miniature.model, batch)
