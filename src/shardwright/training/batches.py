"""Cutting a batch into microbatches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from shardwright.errors import DataError
from shardwright.rewrite.placement import even_ranges
from shardwright.trees import map_tensors, tensors_in

Batch = dict[str, Any]


def on_device(batch: Mapping[str, Any], device: torch.device) -> Batch:
    """The batch on `device`, with its floats in fp32."""
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch must be a dict of the model's keyword arguments, not a {type(batch).__name__}.")
    return map_tensors(lambda t: t.to(device, torch.float32 if t.is_floating_point() else t.dtype), dict(batch))


def count_rows(batch: Batch) -> int:
    """The rows of `batch`. A tensor with a single row, such as shared position ids, goes to every microbatch."""
    rows = {name: len(tensor) for name, value in batch.items() for tensor in tensors_in(value) if tensor.ndim}
    counts = set(rows.values()) - {1} or set(rows.values())
    if len(counts) != 1:
        raise DataError(f"A batch needs tensors that all have the same number of rows, but has {rows or 'none'}.")
    return counts.pop()


def take_rows(batch: Batch, rows: int, run: range) -> Batch:
    """Some of the batch's `rows`."""

    def take(value: Any) -> Any:
        if isinstance(value, list) and len(value) == rows and not tensors_in(value):
            return value[run.start : run.stop]
        return map_tensors(lambda t: t[run.start : run.stop] if t.ndim and len(t) == rows else t, value)

    return {name: take(value) for name, value in batch.items()}


def split(batch: Batch, rows: int, parts: int) -> list[Batch]:
    """`batch` in `parts` microbatches. Those that there is no row for repeat the first row, and must not count."""
    return [take_rows(batch, rows, run or range(1)) for run in even_ranges(rows, parts)]


def fresh(batch: Batch) -> Batch:
    """A copy that the model may edit, as SpecAugment does."""
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_floating_point() else tensor, batch)
