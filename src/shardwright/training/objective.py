"""The loss of one global batch, as parts that each microbatch on each rank adds to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.config import microbatch_count
from shardwright.errors import DataError, OptionError, PolicyError, ShardwrightError
from shardwright.layers.balance import RouterBalance
from shardwright.layers.calls import no_cache
from shardwright.layers.criterion import has_own_loss
from shardwright.policy import Term
from shardwright.rewrite.design import refuse_coupled_rows, usable_microbatches
from shardwright.training import batches
from shardwright.training.transforms import Rewritten

LossFunction = Callable[[Any, dict[str, Any]], tuple[Tensor, Any]]


class Objective:
    """One step's microbatches and their losses. Making one is collective, so that a bad share fails on every rank."""

    def __init__(self, rewritten: Rewritten, batch: Any, loss_fn: LossFunction | None, lossy: bool) -> None:
        self._model, self._criterion, self._loss_fn = rewritten.model, rewritten.criterion, loss_fn
        self._state, self._mesh = rewritten.state, (mesh := rewritten.state.mesh)
        report: Any
        try:
            batch = batches.on_device(batch, mesh.device)
            report = self._inspect(batch, rewritten)
        except ShardwrightError as error:
            report = error
        reports = mesh.dp.all_gather_object(report)
        if errors := [report for report in reports if isinstance(report, ShardwrightError)]:
            raise errors[0]
        shares = [rows for rows, _, _ in reports]
        if not any(shares):
            raise DataError("The batch has no rows.")
        self._rows, self._own_rows = sum(shares), shares[mesh.dp.rank]
        self._counts = {
            term: sum(counts.get(term, 0) for _, counts, _ in reports) for _, own, _ in reports for term in own
        }
        if 0 in shares:
            # A rank with no rows still has to take part in FSDP's collectives, so it borrows one.
            lender = shares.index(max(shares))
            row = batches.first_row(batch, self._model.config) if mesh.dp.rank == lender else {}
            lent = mesh.dp.broadcast_object(batches.fresh(batches.on_device(row, torch.device("cpu"))), lender)
            batch = batch if self._own_rows else batches.on_device(lent, mesh.device)
        layout = rewritten.design.layout
        parts = usable_microbatches(layout, min(microbatch_count(layout), max(shares)))
        parts = parts if all(can_cut for _, _, can_cut in reports) else 1
        refuse_coupled_rows(self._model, layout, parts)
        self.batch = batch
        self._microbatches = batches.split(batch, max(self._own_rows, 1), parts)
        self.shapes = list(map(batches.shapes_of, self._microbatches))
        self._merger = rewritten.merger if lossy else None
        self._merges = self._merger.plan(self._microbatches) if self._merger else []
        self._settings = no_cache(self._model)
        self._balance = self._router_balance(rewritten)
        self._router_loss: Tensor | None = None
        if self._balance:
            self._settings[self._balance.role.switch] = False
        self._totals = torch.zeros(2, dtype=torch.float64, device=mesh.device)

    def _inspect(self, batch: batches.Batch, rewritten: Rewritten) -> tuple[int, dict[Term, int], bool]:
        """This rank's rows, the count of each term, and whether the batch can be cut by rows."""
        rows, can_cut = batches.count_rows(batch), batches.can_cut(batch, self._model.config)
        if not can_cut and min(rewritten.design.layout.microbatches or 1, rows) > 1:
            raise DataError(
                "A batch that is cut into microbatches needs tensors that all have the same number of rows, but has "
                f"{batches.row_counts(batch)}."
            )
        if rewritten.pipeline and len(rewritten.design.anatomy.stacks) > 1 and batch.get("encoder_outputs") is not None:
            raise DataError("A pipeline runs the encoder itself: pass its inputs, not encoder_outputs.")
        if self._loss_fn is not None or not rows:
            return rows, {}, can_cut
        if self._criterion is None or has_own_loss(self._model):
            raise PolicyError(
                f"{type(self._model).__name__} has no loss that its policy describes. Pass loss_fn(outputs, "
                "microbatch), which returns a sum and a count."
            )
        targets = self._criterion.targets(batch)
        for term, target in targets.items() if can_cut and microbatch_count(rewritten.design.layout) > 1 else ():
            if rows > 1 and target.shape[:1] != (rows,):  # Each microbatch would get, and count, all of them.
                raise DataError(
                    f"The batch has a tensor with {rows} rows, but its {term.labels!r} have shape "
                    f"{list(target.shape)}, so it cannot be cut into microbatches. Give each row its labels."
                )
        return rows, {term: self._criterion.count(term, target) for term, target in targets.items()}, can_cut

    def _router_balance(self, rewritten: Rewritten) -> RouterBalance | None:
        """What computes the routers' loss, if this step has one."""
        balance, layout = rewritten.balance, rewritten.design.layout
        if balance is None or not balance.is_on(self.batch):
            return None
        if self._loss_fn is not None and (layout.pp > 1 or layout.sequence_parallel):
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
        """Around all the step's passes."""
        with self._balance.step() if self._balance else contextlib.nullcontext():
            yield

    def settle(self, weight: float) -> None:
        """Find the routers' term, if that is still to do. `weight` is what the backward pass multiplies the loss by."""
        if self._balance and self._router_loss is None:
            self._router_loss = self._balance.weight * self._balance.settle(weight)

    def start_again(self) -> None:
        """Forget the microbatches that have run."""
        self._totals.zero_()

    def loss(self, index: int) -> Tensor:
        """Run the model on a microbatch. Returns its part of the loss, which `finish` may have to rescale."""
        self._state.filler = index >= self._own_rows
        with (
            self._merger.merging(self._merges[index]) if self._merger else contextlib.nullcontext(),
            self._balance.microbatch(self._microbatches[index]) if self._balance else contextlib.nullcontext(),
        ):
            return self._loss(index)

    def _loss(self, index: int) -> Tensor:
        microbatch = self._microbatches[index]
        inputs = batches.fresh(microbatch) | self._settings
        real = index < self._own_rows
        if self._loss_fn is not None:
            result = self._loss_fn(self._model(**inputs), microbatch)
            if not (
                isinstance(result, tuple) and len(result) == 2 and torch.is_tensor(result[0]) and result[0].numel() == 1
            ):
                raise DataError("loss_fn must return a pair: the summed loss as a tensor of one number, and its count.")
            # The count is not known before the last microbatch, so the rows stand in for it until then.
            count, real = float(result[1]), real and result[1] > 0
            loss = result[0].reshape(()) / self._rows
        else:
            assert self._criterion is not None
            _, sums = self._criterion.run(self._model, inputs, self._criterion.targets(microbatch))
            count = 0.0
            loss = torch.stack([term.weight * sums[term] / max(self._counts[term], 1) for term in sums]).sum()
        if not real:
            return loss * 0
        if self._mesh.tp.rank == 0:
            self._totals[0] += loss.detach()
            self._totals[1] += count
        return loss

    def finish(self) -> tuple[Tensor, float]:
        """The whole batch's loss, and the factor that makes the gradients its own. Collective."""
        total, count = self._mesh.world.all_reduce(self._totals)
        factor = 1.0 if self._loss_fn is None or not count else self._rows / float(count)
        return (total * factor + (0 if self._router_loss is None else self._router_loss)).float(), factor
