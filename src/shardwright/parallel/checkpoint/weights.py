"""The tensors of a saved model, found by its name and read a block at a time."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import cached_file

from shardwright.common.ranges import even_ranges
from shardwright.errors import ModelError
from shardwright.store.checkpoint_format import Box
from shardwright.store.checkpoint_tensors import CheckpointTensors
from shardwright.store.model_folder import CONFIG, PICKLED, SAFETENSORS, is_training_checkpoint
from shardwright.store.tensors import INDEX_SUFFIX, WeightFiles, shard_names

_PIECE = 2**22  # Elements read at once.


class PretrainedWeights:
    """A model's safetensors files, or else its `pytorch_model.bin`, or a checkpoint of `finetune`."""

    def __init__(self, name: str, file_name: str = SAFETENSORS) -> None:
        self.name = name
        try:
            paths = self._find(file_name) or self._find(PICKLED)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read the weights of {name!r}: {error}") from error
        is_checkpoint = is_training_checkpoint(Path(name)) and Path(name, CONFIG).exists()
        if not paths and not is_checkpoint:
            raise ModelError(f"Cannot read the weights of {name!r}: it has neither {file_name} nor {PICKLED}.")
        self._tensors = WeightFiles(paths) if paths else CheckpointTensors(Path(name))
        self.shapes = self._tensors.shapes

    def _find(self, file: str) -> list[str]:
        if whole := cached_file(self.name, file, _raise_exceptions_for_missing_entries=False):
            return [whole]
        index = cached_file(self.name, file + INDEX_SUFFIX, _raise_exceptions_for_missing_entries=False)
        return [cached_file(self.name, part) for part in shard_names(index)] if index else []

    def dtype(self, key: str) -> torch.dtype:
        """The type that a tensor was saved in. None of its rows is read."""
        return (self._tensors.part(key, (slice(0, 0),)) if self.shapes[key] else self._tensors[key]).dtype

    def get(self, key: str, index: tuple[slice, ...] | None = None) -> Tensor:
        """A tensor, or a block of it, in the type that it was saved in."""
        return self._tensors[key] if index is None else self._tensors.part(key, index)

    def read(self, key: str, box: Box, into: Tensor) -> None:
        """Copy a block of a tensor to its place in `into`."""
        if not box.size:
            into.copy_(self.get(key))
            return
        for rows in even_ranges(box.size[0], min(box.size[0], into[box.local].numel() // _PIECE + 1)):
            index = (slice(box.start[0] + rows.start, box.start[0] + rows.stop), *box.whole[1:])
            into[box.local][rows.start : rows.stop] = self.get(key, index)
