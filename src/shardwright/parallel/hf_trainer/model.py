"""A sharded model as a trainer sees it: one that it calls, and whose loss it differentiates.

With the trainer's own `compute_loss`, a training call is a whole `forward_backward`, with its pipeline schedule and its
sliced loss. The gradients then wait until `backward` shows what the trainer has multiplied the loss by. Any other
`compute_loss` runs in an `OpenStep`.

Trainers give data-parallel ranks' losses one of two meanings. With `num_items_in_batch`, each is a term of the whole,
times the number of ranks. Without it, each is a mean over that rank's examples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.common.cuda import advise_on_precision
from shardwright.errors import ModelError
from shardwright.parallel.api.functions import parallelize
from shardwright.parallel.derive.losses import takes_a_count
from shardwright.parallel.hf_trainer.loader import SHARE, Share, without_fillers_labels
from shardwright.parallel.hf_trainer.trl_head import FLAG, TrlHead
from shardwright.parallel.layers.calls import Forward, argument_names, no_cache
from shardwright.parallel.layers.criterion import has_own_loss
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.miniature.dummy_inputs import with_labels
from shardwright.parallel.miniature.miniature import make_miniature, needs_of, undisturbed
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.parallel.step import batches
from shardwright.parallel.step.microbatches import ITEMS
from shardwright.parallel.step.open_step import OpenStep
from shardwright.parallel.trees import map_tensors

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
        self, module: PreTrainedModel | PeftModel, layout: Layout, options: Options, policy: Policy | None, trains: bool
    ) -> None:
        core = core_of(module)
        self._head = TrlHead.take_from(core)
        self._divides_by_items = _divides_by_items(core, layout) if trains else None
        self.parallel = parallelize(module, layout, options, policy=policy)
        self._executor = self.parallel._executor
        self._rewritten = self._executor.rewritten
        self.mesh = self._executor.mesh
        if trains and self.mesh.rank == 0:
            advise_on_precision(self.mesh.device, options.precision)
        self._share: Share | None = None
        self._open: OpenStep | None = None
        self._finish: Any = None
        self._stack: contextlib.ExitStack | None = None
        self._inside = False
        self._balanced = False
        self.counted = False
        self._training = False
        self._plain = False
        self._spoiled = False
        self.overflowed = False
        self._rewritten.editor.wrap(core, self._forward, argument_names(core))
        if core.can_generate():
            self._rewritten.editor.set(core, "generate", partial(self._generate, core.generate))

    @property
    def is_filler(self) -> bool:
        """Whether this rank's batch only keeps it in step with the others."""
        return self._share is not None and self._share.own == 0

    @contextlib.contextmanager
    def batch(self, share: Share | None, training: bool = False, plain: bool = False) -> Iterator[None]:
        """Enclose a trainer's step. It is `plain` if the loss is the model's own, and nothing else is read."""
        self._share = share
        self._training = training
        self._plain = plain
        self._balanced = False
        try:
            with contextlib.ExitStack() as self._stack:
                yield
        finally:
            self._stack = None
            self._open = None
            self._finish = None
            self._training = False
            self._plain = False

    @contextlib.contextmanager
    def outside_batch(self) -> Iterator[None]:
        """A batch's share holds until this ends, as a trainer gathers its predictions after the step."""
        share = self._share
        self._share = None
        try:
            yield
        finally:
            self._share = share

    def term(self, loss: Tensor) -> Tensor:
        """This rank's term of the global batch's loss."""
        if self.is_filler and not (self.counted and self._balanced):  # Then it has its share of the routers' loss.
            return loss.nan_to_num() * 0
        return loss * (1 / self.mesh.dp.size if self.counted else self.fraction)

    @property
    def fraction(self) -> float:
        """This rank's share of the global batch's rows."""
        return self._share.own / self._share.total if self._share else 1 / self.mesh.dp.size

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of what the trainer has made of this batch's calls."""
        if self._finish is not None:
            self.loss = loss.detach()
            kept = self._finish(loss)
        elif self._open is not None:
            self.loss, kept = self._open.backward(self.term(loss))
        else:
            raise ModelError("The loss was computed without a call of the trainer's model.")
        self._spoiled |= not kept
        if self._spoiled:
            self._executor.gradients.clear()

    def end_accumulation(self) -> None:
        """The optimiser steps next."""
        self.overflowed = self._spoiled and self._executor.scale is not None
        self._spoiled = False

    def _generate(self, generate: Forward, /, *args: object, **inputs: object) -> object:
        if self._inside:
            return generate(*args, **inputs)
        if self._open is not None:
            raise ModelError("A sharded model cannot generate between a step's calls. Generate first.")
        with self._entered():
            return self.parallel.generate(*args, **{k: v for k, v in inputs.items() if k not in (SHARE, "synced_gpus")})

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
        with self._entered():
            if self._plain and self._rewritten.criterion and not has_own_loss(self._rewritten.model):
                return self._forward_backward(inputs)
            if self._stack is None:
                with OpenStep(self._executor, training=False, filler=False).running() as step:
                    return self._call(step, forward, inputs, in_batch=False)
            if self._open is None:
                step = OpenStep(self._executor, self._training, self.is_filler)
                self._open = self._stack.enter_context(step.running())
            return self._call(self._open, forward, inputs, in_batch=True)

    def _honours(self, inputs: Batch) -> bool:
        criterion = self._rewritten.criterion
        known = self._divides_by_items
        return ITEMS in inputs and (bool(criterion and criterion.loss.loss_kwargs) if known is None else known)

    def _forward_backward(self, inputs: Batch) -> dict[str, Tensor]:
        ranks = self.mesh.dp.size if ITEMS in inputs else 1
        if not self._honours(inputs):
            inputs.pop(ITEMS, None)
        if self.is_filler:
            inputs = batches.take_rows(inputs, batches.count_rows(inputs), range(0))
        objective, backward = self._executor.differentiate(inputs, None)
        loss, factor = objective.finish()
        leaf = loss.clone().requires_grad_()
        self._finish = lambda final: backward.finish(loss, factor * float(torch.autograd.grad(final, leaf)[0]), False)
        return {"loss": leaf / ranks}

    def _call(self, step: OpenStep, forward: Forward, inputs: Batch, in_batch: bool) -> object:
        balance = self._rewritten.balance
        fused = inputs.pop(FLAG, False)
        weight = inputs.pop("router_aux_loss_coef", None) if fused else None
        function = partial(self._head.forward, self._rewritten) if fused and self._head else forward
        inputs = (no_cache(self._rewritten.model) if in_batch or batches.is_packed(inputs) else {}) | inputs
        if fused and self.counted and balance and balance.is_on(inputs):
            inputs = without_fillers_labels(inputs, self._share)
            self._balanced = True
        outputs, router_loss = step.call(function, inputs)
        if self._rewritten.design.options.precision != "fp32":  # As accelerate does.
            outputs = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, outputs)
        if not isinstance(outputs, dict):
            return outputs
        changes: dict[str, Any] = {}
        if outputs.get("loss") is not None and in_batch and not fused:
            changes["loss"] = self._over_global_batch(outputs["loss"], inputs)
        if router_loss is not None and balance is not None:
            changes["aux_loss"] = router_loss
            if outputs.get("loss") is not None:
                share = (balance.weight if weight is None else weight) / (self.mesh.dp.size if ITEMS in inputs else 1)
                changes["loss"] = {**outputs, **changes}["loss"] + share * router_loss
        return type(outputs)(**{**outputs, **changes}) if changes else outputs

    def _over_global_batch(self, loss: Tensor, inputs: Batch) -> Tensor:
        """The model's mean over this rank's labels, weighted so that the ranks' add up to the mean over all."""
        criterion = self._rewritten.criterion
        group = self.mesh.dp
        if group.size == 1 or criterion is None or self._honours(inputs):
            return loss
        (term, target), *others = criterion.targets(inputs).items()
        own = 0 if self.is_filler else criterion.count(term, target)
        total = sum(group.all_gather_object(own))
        share = self.fraction if others else own / total if total else 1.0
        if total and not own:
            loss = loss.nan_to_num()
        return loss * share / (1 if ITEMS in inputs else self.fraction or 1)


def _divides_by_items(model: PreTrainedModel, layout: Layout) -> bool | None:
    """Whether the stock model heeds `num_items_in_batch`, which differs between classes and releases."""
    try:
        miniature = make_miniature(model, needs_of(layout))
    except ModelError:
        return None
    with undisturbed(), torch.no_grad():
        batch = with_labels(miniature.model, miniature.inputs[0])
        return None if batch is None else takes_a_count(miniature.model, batch)
