"""The loss of one global batch, as parts that each microbatch on each rank adds to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.common.cuda import upload
from shardwright.errors import DataError, OptionError
from shardwright.parallel.layers.balance import RouterBalance
from shardwright.parallel.layers.calls import no_cache
from shardwright.parallel.layers.context import own_labels
from shardwright.parallel.layers.unpadding import unpadded_positions
from shardwright.parallel.policy import Term
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.step import batches
from shardwright.parallel.step.caller import CallerParameters
from shardwright.parallel.step.global_batch import arguments_of
from shardwright.parallel.step.microbatches import ITEMS, agree
from shardwright.parallel.step.passes import Rewritten
from shardwright.parallel.trees import tensors_in

LossFunction = Callable[[Any, dict[str, Any]], tuple[Tensor, Any]]


class Objective:
    """One step's microbatches and their losses. Making one is collective.

    Attributes:
        counts: Once finished, the global batch's size in the two ways that a caller may have counted it.
    """

    def __init__(self, rewritten: Rewritten, batch: object, loss_fn: LossFunction | None, lossy: bool) -> None:
        self._model = rewritten.model
        self._criterion = rewritten.criterion
        self._loss_fn = loss_fn
        self._state = rewritten.state
        self._mesh = rewritten.state.mesh
        self._skips_padding = rewritten.skips_padding
        self.caller = CallerParameters(rewritten)
        self._step = step = agree(rewritten, self.caller.detached(batch), own_loss=loss_fn is None)
        self.batch = step.parts[0]
        self.items = step.items
        self.shapes = list(map(batches.shapes_of, step.parts))
        if step.items is not None and len(step.counts) > 1:
            raise DataError(
                f"{ITEMS} is one count, but this loss is several means. Pass the step's batches as one list instead."
            )
        self.counts = (float(max(step.counts.values(), default=0)), float(step.labels))
        self.caller.note_detached()
        self._merger = rewritten.merger if lossy else None
        self._merges = self._merger.plan(step.parts) if self._merger else []
        self._settings = no_cache(self._model)
        self._balance = self._router_balance(rewritten)
        self._router_loss: Tensor | None = None
        if self._balance:
            self._settings[self._balance.role.switch] = False
        self._totals = torch.zeros(2, dtype=torch.float64, device=self._mesh.device)

    def _router_balance(self, rewritten: Rewritten) -> RouterBalance | None:
        """What computes the routers' loss, if this step has one."""
        balance = rewritten.balance
        layout = rewritten.design.layout
        if balance is None or not balance.is_on(self.batch):
            return None
        if self._loss_fn is not None and (layout.pp * layout.cp > 1 or layout.sequence_parallel):
            raise OptionError(
                f"With {balance.role.switch}, loss_fn would see only some routers, or some positions, under this "
                "layout. Turn it off, or use the model's own loss."
            )
        return balance if self._loss_fn is None else None

    @property
    def balances(self) -> bool:
        """Whether the loss has the routers' term, which `settle` finds once all forward passes have run."""
        return self._balance is not None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enclose all the step's passes."""
        with self._balance.step() if self._balance else contextlib.nullcontext():
            yield

    def settle(self, weight: float) -> None:
        """Find the routers' term, if that is still to do. `weight` is what the backward pass multiplies the loss by."""
        if self._balance and self._router_loss is None:
            self._router_loss = self._balance.weight * self._balance.settle()
            self._balance.differentiate(self._balance.weight * weight)

    def start_again(self) -> None:
        """Forget the microbatches that have run."""
        self._totals.zero_()

    def loss(self, index: int) -> Tensor:
        """Run the model on a microbatch. Returns its part of the loss, which `finish` may have to rescale."""
        given = self._step.parts[index]
        microbatch = batches.on_device(given, self._mesh.device)
        self._state.filler = index >= self._step.real
        with (
            self._merger.merging(self._merges[index]) if self._merger else contextlib.nullcontext(),
            self._balance.microbatch(microbatch) if self._balance else contextlib.nullcontext(),
        ):
            inputs = batches.fresh(microbatch) | self._settings
            count = None
            if self._loss_fn:
                loss, count = self._callers_loss(inputs, microbatch)
            else:
                loss = self._models_loss(inputs, given)
        if self._state.filler:
            return loss * 0
        if self._mesh.tp.rank == 0:
            self._totals[0] += loss.detach()
            if count is not None:
                self._totals[1] += count
        return loss

    def _models_loss(self, inputs: batches.Batch, given: batches.Batch) -> Tensor:
        assert self._criterion is not None
        # All cp ranks have every position's final state. They share out the labels of tokens, and split any other term.
        cp = self._mesh.cp
        targets = self._criterion.targets(given)
        copies = {term: 1 if term.kind == "tokens" else cp.size for term in targets}
        targets = {term: own_labels(each, cp) if term.kind == "tokens" else each for term, each in targets.items()}
        if self._skips_padding and all(term.kind == "tokens" for term in targets):
            mask = given.get("attention_mask")
            self._state.unpadded = unpadded_positions(mask, [*targets.values()], self._mesh.device)
        _, sums = self._criterion.run(self._model, inputs, targets)
        return torch.stack([term.weight * sums[term] / (self._divisor(term) * copies[term]) for term in sums]).sum()

    def _divisor(self, term: Term) -> float:
        assert self._criterion is not None
        if self.items is None:
            return max(self._step.counts[term], 1)
        if not self._criterion.is_mean_over_labels(term):
            raise DataError(
                f"{ITEMS} counts labels, but this loss is no mean over them. Pass the step's batches as one list."
            )
        return self.items or 1

    def _callers_loss(self, inputs: batches.Batch, microbatch: batches.Batch) -> tuple[Tensor, Tensor]:
        assert self._loss_fn is not None
        outputs = self._model(**arguments_of(self._model, inputs) if is_any_module(self._model) else inputs)
        result = self.caller.call(self._loss_fn, outputs, microbatch)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and torch.is_tensor(result[0]) and result[0].numel() == 1):
            raise DataError("loss_fn must return a pair: the summed loss as a tensor of one number, and its count.")
        # The count is not known before the last microbatch, so the rows stand in for it until then.
        count = upload(torch.as_tensor(result[1], dtype=torch.float64).detach().reshape(()), self._mesh.device)
        total = torch.where(count > 0, result[0].reshape(()), 0)
        copies = self._mesh.cp.size
        if torch.is_grad_enabled() and not total.requires_grad and not count:
            total = total + _nothing_of(outputs)
        return total / (self._step.rows * copies), count / copies

    def finish(self) -> tuple[Tensor, float]:
        """The whole batch's loss, and the factor that makes the gradients its own. Collective."""
        total, count = self._mesh.world.all_reduce(self._totals)
        factor = 1.0
        if self._loss_fn is not None:
            counted = float(count)
            self.counts = (counted, counted)
            factor = self._step.rows / (self.items or counted or self._step.rows)
        return (total * factor + (0 if self._router_loss is None else self._router_loss)).float(), factor


def _nothing_of(outputs: object) -> Tensor | int:
    """A zero whose backward pass goes through the model, for a rank that has nothing to count: the others need it."""
    first = next((tensor for tensor in tensors_in(outputs) if tensor.requires_grad and tensor.ndim), None)
    return 0 if first is None else first[:0].sum()
