"""A step of any module on the global batch: joining the dp ranks' rows, and the loss that each finds for them all."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import DataError, PolicyError
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.step import batches
from shardwright.parallel.step.gathered import Parts
from shardwright.parallel.trees import Batch, leaves_in, tensors_in, with_tensors

_ALONE = "If the loss treats each row alone, pass [batch] with a loss_fn, and each rank keeps its own rows."


def joined(batch: Any, mesh: Mesh) -> Batch:
    """The dp ranks' batches as one. Collective."""
    group = mesh.dp
    report: Any
    try:
        given = sorted(batches.in_fp32(batch).items())
        batch = {name: dict(value) if isinstance(value, Mapping) else value for name, value in given}
        batch = batches.on_device(batch, mesh.device)
        rows = batches.count_rows(batch)
        lists = {name: each for name, each in batch.items() if isinstance(each, list) and not tensors_in(each)}
        report = rows, {name: [each.shape for each in tensors_in(value)] for name, value in batch.items()}, lists
    except DataError as error:
        report = error
    reports = group.all_gather_object(report)
    if failure := next((each for each in reports if isinstance(each, DataError)), None):
        raise failure
    counts, shapes, all_lists = zip(*reports, strict=True)
    for name in {name: None for each in shapes for name in each}:
        found = [each.get(name) for each in shapes]
        if len({None if each is None else tuple(shape[1:] for shape in each) for each in found}) > 1:
            shown = ", ".join(
                "absent" if each is None else str([list(shape) for shape in each])[1:-1] for each in found
            )
            raise DataError(
                f"The module and its loss see the global batch, but the dp ranks' {name!r} cannot be joined: it is "
                f"{shown}. Pad all ranks' rows to one length. {_ALONE}"
            )
    if group.size == 1:
        return batch
    whole = dict(batch)
    for name, value in batch.items():
        parts = []
        for place, tensor in enumerate(tensors_in(value)):
            by_row = all(each[name][place][:1] == (count,) for each, count in zip(shapes, counts, strict=True))
            parts.append(Parts(mesh, tensor, 0, list(counts)).gather() if by_row else tensor)
        whole[name] = with_tensors(value, parts)
        if all(name in each and len(each[name]) == count for each, count in zip(all_lists, counts, strict=True)):
            whole[name] = [item for each in all_lists for item in each[name]]
    _require_alike(whole, batch, mesh)
    return whole


def _require_alike(whole: Batch, own: Batch, mesh: Mesh) -> None:
    """Refuse a value that was not joined and differs between ranks: each would apply its own to all the rows."""
    kept = {}
    for name, value in whole.items():
        leaves = leaves_in(value)
        given = set(map(id, leaves_in(own[name])))
        tensors = [leaf for leaf in tensors_in(leaves) if id(leaf) in given]
        kept[name] = (
            batches.digest([{name: tensors}]),
            repr([leaf for leaf in leaves if isinstance(leaf, int | float | str)]),
        )
    everyones = mesh.dp.all_gather_object(kept)
    if odd := next((name for name in kept if any(each[name] != everyones[0][name] for each in everyones)), None):
        raise DataError(f"The batch's {odd!r} does not go by row, so all dp ranks must have the same. {_ALONE}")


def as_term(loss_fn: Callable[..., Any], ranks: int, outputs: object, batch: Batch) -> Any:
    """Wrap a `loss_fn` that each of `ranks` computes on all the rows."""
    result = loss_fn(outputs, batch)
    return (result[0] / ranks, result[1] / ranks) if isinstance(result, tuple) and len(result) == 2 else result


def own_loss(outputs: Any, batch: Batch) -> tuple[Tensor, int]:
    """The `loss_fn` of a module that computes its loss: it returns that, under the name `loss`, or first."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not torch.is_tensor(loss) or loss.ndim:
        raise PolicyError("The module returns no loss. Pass loss_fn(outputs, batch), which returns a sum and a count.")
    return loss, 1


def arguments_of(model: nn.Module, batch: Batch) -> Batch:
    """What the module's `forward` takes of a batch. The rest is for the loss."""
    taken = inspect.signature(model.forward).parameters.values()
    if missing := [p.name for p in taken if p.default is p.empty and p.kind != p.VAR_KEYWORD and p.name not in batch]:
        raise DataError(
            f"{type(model).__name__}.forward takes {missing[0]!r}, but the batch has {', '.join(map(repr, batch))}. "
            "A batch's keys are the module's keyword arguments."
        )
    takes_all = any(each.kind == each.VAR_KEYWORD for each in taken)
    return batch if takes_all else {each.name: batch[each.name] for each in taken if each.name in batch}
