"""How all ranks agree on a step's microbatches, and that those who share a model were given the same batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.errors import DataError, PolicyError, ShardwrightError
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.layers.batch_norm import keeping_rows_together
from shardwright.parallel.layers.criterion import IGNORED, has_own_loss
from shardwright.parallel.layout import microbatch_count
from shardwright.parallel.policy import Term
from shardwright.parallel.rewrite.design import refuse_coupled_rows, usable_microbatches
from shardwright.parallel.step import batches
from shardwright.parallel.step.passes import Rewritten
from shardwright.parallel.trees import Batch

ITEMS = "num_items_in_batch"


@dataclass(frozen=True)
class _BatchSummary:
    """What a rank tells the others of its batch."""

    rows: list[int]  # Of each microbatch that it was given, or of its one batch.
    may_cut: bool
    counts: Counter[Term]
    labels: int
    items: set[float | None]
    digest: int


@dataclass(frozen=True)
class Microbatches:
    """This rank's microbatches, and what is known of the global batch.

    Attributes:
        parts: As many on every rank, and not yet on its device. Those after the first `real` repeat a row, to keep
            the ranks in step.
        rows: The global batch's rows, `counts` what each term of its loss divides by, and `labels` its labels.
        items: What the caller wants the loss divided by in place of that, if anything.
    """

    parts: list[Batch]
    real: int
    rows: int
    counts: Counter[Term]
    labels: int
    items: float | None


def agree(rewritten: Rewritten, batch: object, own_loss: bool) -> Microbatches:
    """This is collective, so a bad share fails on every rank. `own_loss` is false if there is a `loss_fn`."""
    mesh = rewritten.state.mesh
    layout = keeping_rows_together(rewritten.model, rewritten.design.layout)
    config = getattr(rewritten.model, "config", None)
    given: list[Batch] = []
    report: _BatchSummary | ShardwrightError
    try:
        given, report = _inspect(rewritten, batch, own_loss)
    except ShardwrightError as error:
        report = error
    gathered = mesh.world.all_gather_object(report)
    if errors := [report for report in gathered if isinstance(report, ShardwrightError)]:
        raise errors[0]
    reports = [report for report in gathered if isinstance(report, _BatchSummary)]
    require_one_batch(mesh, [report.digest for report in reports])
    shares = [reports[mesh.axes["dp"].moved(0, place)] for place in range(mesh.dp.size)]
    rows = [sum(share.rows) for share in shares]
    if not any(rows):
        raise DataError("The batch has no rows.")
    if len(items := set().union(*(share.items for share in shares))) > 1:
        raise DataError(
            f"{ITEMS} must be one number: the count over all ranks and all calls of the step. Here it is "
            f"{' and '.join(sorted(map(str, items)))}."
        )
    if all(share.may_cut for share in shares):
        count = usable_microbatches(layout, min(microbatch_count(layout), max(rows)))
        own = rows[mesh.dp.rank]
        given = batches.split(given[0], own, min(count, own)) if own else []
    else:
        count = max(len(share.rows) for share in shares)
        count = next(more for more in range(count, 2 * count + 1) if usable_microbatches(layout, more) == more)
    refuse_coupled_rows(rewritten.model, layout, count)
    filler = batches.first_row(given[0], config) if given else {}
    if 0 in rows:  # A rank with no rows still has to take part in the collectives, so it borrows one.
        lent = mesh.dp.broadcast_object(
            batches.fresh(batches.on_device(filler, torch.device("cpu"))), rows.index(max(rows))
        )
        filler = filler or lent
    counts = Counter[Term]()
    for share in shares:
        counts.update(share.counts)
    parts = [*given, *[filler] * (count - len(given))]
    return Microbatches(parts, len(given), sum(rows), counts, sum(share.labels for share in shares), items.pop())


def own_digest(mesh: Mesh, given: Sequence[Batch]) -> int:
    """What `require_one_batch` compares."""
    return batches.digest(given) if mesh.world.size > mesh.dp.size else 0


def require_one_batch(mesh: Mesh, digests: Sequence[int]) -> None:
    """Refuse batches that differ between ranks that run parts of one copy of the model."""
    along = mesh.axes["dp"]
    for rank, found in enumerate(digests):
        if found != digests[first := along.moved(0, along.coordinate(rank))]:
            raise DataError(
                f"Ranks {first} and {rank} have the same dp_rank, so they run one model together, but they were given "
                "different batches. Share out the data by dp_rank and dp_size, and seed its shuffling alike."
            )


def _inspect(rewritten: Rewritten, batch: Any, own_loss: bool) -> tuple[list[Batch], _BatchSummary]:
    mesh = rewritten.state.mesh
    layout = rewritten.design.layout
    model = rewritten.model
    listed = isinstance(batch, list | tuple)
    given = [_with_labels_on_host(batches.in_fp32(each), rewritten) for each in (batch if listed else [batch])]
    digest = own_digest(mesh, batch if listed else [batch])
    items = set(map(_pop_items, given))
    for each in given:
        batches.require_tensors(each)
        if (
            rewritten.pipeline
            and len(rewritten.design.structure.stacks) > 1
            and each.get("encoder_outputs") is not None
        ):
            raise DataError("A pipeline runs the encoder itself: pass its inputs, not encoder_outputs.")
    given = [batches.with_document_positions(each) for each in given if batches.count_rows(each)]
    rows = list(map(batches.count_rows, given))
    # A loss_fn may compare the rows, so it sees them all unless the layout says otherwise.
    may_cut = not listed and (own_loss or layout.microbatches is not None)
    if may_cut and given and not batches.can_cut(given[0], getattr(model, "config", None)):
        if min(layout.microbatches or 1, rows[0]) > 1:
            raise DataError(
                "A batch that is cut into microbatches needs tensors that all have the same number of rows, but has "
                f"{batches.row_counts(given[0])}. Pass a list of microbatches."
            )
        may_cut = False
    counts = Counter[Term]()
    if own_loss:
        for each in given:
            counts.update(_count(rewritten, each, may_cut and microbatch_count(layout) > 1))
    labels = [each["labels"] for each in given if items != {None} and torch.is_tensor(each.get("labels"))]
    return given, _BatchSummary(
        rows, may_cut, counts, sum(int((each != IGNORED).sum()) for each in labels), items, digest
    )


def _with_labels_on_host(batch: Batch, rewritten: Rewritten) -> Batch:
    """Labels are checked, counted and picked on the host, so that no microbatch waits for a GPU."""
    terms = rewritten.criterion.loss.terms if rewritten.criterion else ()
    names = {"shift_labels", *(term.labels for term in terms)}
    if rewritten.skips_padding and getattr(batch.get("attention_mask"), "ndim", 0) == 2:
        names.add("attention_mask")
    return batch | {name: batch[name].cpu() for name in names if torch.is_tensor(batch.get(name))}


def _pop_items(batch: Batch) -> float | None:
    if (given := batch.pop(ITEMS, None)) is None:
        return None
    try:
        if (items := float(given)) >= 0:
            return items
    except (TypeError, ValueError, RuntimeError):
        pass
    raise DataError(f"{ITEMS} must be a count, not {given!r}.")


def _count(rewritten: Rewritten, batch: Batch, will_be_cut: bool) -> dict[Term, int]:
    criterion = rewritten.criterion
    rows = batches.count_rows(batch)
    if criterion is None or has_own_loss(rewritten.model):
        raise PolicyError(
            f"{type(rewritten.model).__name__} has no loss that its policy describes. Pass loss_fn(outputs, "
            "microbatch), which returns a sum and a count."
        )
    targets = criterion.targets(batch)
    if will_be_cut and rows > 1:
        for term, target in targets.items():
            if target.shape[:1] != (rows,):  # Each microbatch would get, and count, all of them.
                raise DataError(
                    f"The batch has a tensor with {rows} rows, but its {term.labels!r} have shape "
                    f"{list(target.shape)}, so it cannot be cut into microbatches. Give each row its labels."
                )
    return {term: criterion.count(term, target) for term, target in targets.items()}
