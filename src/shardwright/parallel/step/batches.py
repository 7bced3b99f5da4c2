"""Checking a batch, and cutting it into microbatches."""

from __future__ import annotations

import re
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from shardwright.common.cuda import upload
from shardwright.common.ranges import even_ranges
from shardwright.errors import DataError
from shardwright.parallel.trees import Batch, map_tensors, tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SEQUENCES = ("input_ids", "attention_mask", "decoder_input_ids", "input_features", "input_values", "pixel_values")
# Beside token ids, these go by item or by document and not by row.
_NOT_BY_ROW = re.compile("pixel|image|video|audio|feature|input_values|grid|aspect_ratio|^cu_seq")


def in_fp32(batch: Mapping[str, object]) -> Batch:
    """The batch with its floats in fp32."""
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch must be a dict of the model's keyword arguments, not a {type(batch).__name__}.")
    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, dict(batch))


def on_device(batch: Mapping[str, object], device: torch.device) -> Batch:
    """The batch on `device`, with its floats in fp32."""
    return map_tensors(lambda tensor: upload(tensor, device), in_fp32(batch))


def require_tensors(batch: Batch) -> None:
    """Refuse inputs that no model takes, and that would fail deep inside it."""
    for name in (name for name in _SEQUENCES if batch.get(name) is not None):
        if isinstance(value := batch[name], Mapping) and name == "attention_mask":  # One for each type of layer.
            continue
        if not isinstance(value, torch.Tensor):
            raise DataError(
                f"The batch's {name!r} must be a tensor, not a {type(value).__name__}. Pass return_tensors='pt' to the "
                "tokenizer, or use a collator."
            )
        if value.ndim < 2:
            raise DataError(f"The batch's {name!r} has shape {list(value.shape)}, and no rows. Pass {name}[None].")
        if len(value) and not value.numel():
            raise DataError(f"The batch's {name!r} has shape {list(value.shape)}: its rows are empty. Leave them out.")


def with_document_positions(batch: Batch) -> Batch:
    """transformers keeps packed documents apart by their positions. Only flash attention reads `cu_seq_lens_q`."""
    ends = batch.get("cu_seq_lens_q")
    if ends is None or batch.get("position_ids") is not None:
        return batch
    places = torch.arange(int(ends[-1]), device=ends.device)
    return {**batch, "position_ids": (places - ends[:-1].repeat_interleave(ends.diff()))[None]}


def is_packed(batch: Batch) -> bool:
    """Whether a row's positions start again, as they do for each document in it."""
    positions = batch.get("position_ids")
    return isinstance(positions, torch.Tensor) and bool((positions.diff() < 1).any())


def digest(batches: Sequence[Mapping[str, object]]) -> int:
    """A checksum of the tensors' shapes and values, whatever the order of their names."""
    checksum = 0
    for tensor in tensors_in([sorted(each.items()) for each in batches]):
        values = tensor.detach().cpu().contiguous().flatten()
        checksum = zlib.crc32(repr(tensor.shape).encode(), checksum)
        checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum) if len(values) else checksum
    return checksum


def row_counts(batch: Batch) -> dict[str, int]:
    """The first dimension of each argument that has one."""
    return {name: len(tensor) for name, value in batch.items() for tensor in tensors_in(value) if tensor.ndim}


def can_cut(batch: Batch, config: PreTrainedConfig) -> bool:
    """Whether all tensors go by rows, as the images of a chat need not. One with a single row goes to every part."""
    rows = count_rows(batch)
    ids = batch.get("input_ids")
    if ids is None or not (items := {n for name, n in row_counts(batch).items() if _NOT_BY_ROW.search(name)}):
        return True
    tokens = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return items == {rows} and all(len((ids == token).sum(1).unique()) == 1 for token in tokens if token is not None)


def count_rows(batch: Batch) -> int:
    rows = row_counts(batch)
    has_text = "input_ids" in rows or "inputs_embeds" in rows
    by_row = {count for name, count in rows.items() if not (has_text and _NOT_BY_ROW.search(name))}
    counts = by_row - {1} or by_row
    if len(counts) != 1:
        raise DataError(f"A batch needs tensors that all have the same number of rows, but has {rows or 'none'}.")
    return counts.pop()


def shapes_of(batch: Batch) -> Hashable:
    """A key that is equal for batches whose tensors have the same shapes."""
    return tuple(tensor.shape for tensor in tensors_in(batch))


def first_row(batch: Batch, config: PreTrainedConfig) -> Batch:
    """The smallest part of `batch` that the model can run."""
    return take_rows(batch, count_rows(batch), range(1)) if can_cut(batch, config) else batch


def take_rows(batch: Batch, rows: int, run: range) -> Batch:

    def take(value: object) -> object:
        if isinstance(value, list) and len(value) == rows and not tensors_in(value):
            return value[run.start : run.stop]
        return map_tensors(lambda t: t[run.start : run.stop] if t.ndim and len(t) == rows else t, value)

    return {name: take(value) for name, value in batch.items()}


def split(batch: Batch, rows: int, parts: int) -> list[Batch]:
    """`batch` in `parts` microbatches."""
    return [take_rows(batch, rows, run) for run in even_ranges(rows, parts)] if parts > 1 else [batch]


def fresh(batch: Batch) -> Batch:
    """A copy that the model may edit, as SpecAugment does."""
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_floating_point() else tensor, batch)
