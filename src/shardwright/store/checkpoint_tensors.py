"""The weights in a checkpoint of `finetune`, as those of a saved model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from shardwright.errors import StorageError
from shardwright.store.checkpoint_format import (
    Box,
    LocalShard,
    PartLoader,
    SafeReader,
    check_files,
    plain_errors,
    read_manifest,
)
from shardwright.store.model_folder import LORA_SCALE
from shardwright.store.tensors import StoredTensors

_PREFIX = "model/"
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
_NOT_STOCK = re.compile(r"\.(lora_|original_module)")


class CheckpointTensors(StoredTensors):
    """A checkpoint's parameters and buffers under their stock names, each read only when it is asked for.

    Up to 0.2.0, the checkpoint of a run with LoRA held no adapter's files. Its factors are merged into the weights.
    """

    def __init__(self, folder: Path) -> None:
        check_files(folder, sorted(read_manifest(folder)["files"].items()))
        self._folder = folder
        self._reader = _Reader(folder)
        try:
            saved: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        except Exception as error:  # A pickle can fail in any way.
            raise StorageError(f"Cannot read the checkpoint {folder}: {error}.") from error
        self._saved = {key.removeprefix(_PREFIX): each for key, each in saved.items() if key.startswith(_PREFIX)}
        self._keys = {_WRAPPED.sub("", key): key for key in self._saved if not _NOT_STOCK.search(key)}
        self.shapes = {name: tuple(self._saved[key].size) for name, key in self._keys.items()}
        downs = (found for key in self._saved if (found := re.fullmatch(r"(.+)\.lora_A\.(.+)", key)))
        self._factors = {f"{down[1]}.weight": (f"{down[1]}.lora_B.{down[2]}", down[0]) for down in downs}
        # A model such as GPT-2 holds all its matrices transposed, which shows in those that are not square.
        self._transposed = any(
            self.shapes[name][0] != self._saved[up].size[0] for name, (up, _) in self._factors.items()
        )

    def __getitem__(self, name: str) -> Tensor:
        return self.part(name, ())

    def part(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """A block of a tensor."""
        block = self._read(self._keys[name], index)
        if name not in self._factors or not block.numel():
            return block
        up, down = (self._read(key, ()) for key in self._factors[name])
        change = up @ down * LORA_SCALE
        return block.float() + (change.T if self._transposed else change)[index]

    def _read(self, key: str, index: tuple[slice, ...]) -> Tensor:
        saved = self._saved[key]
        spans = [
            range(length)[index[dim] if dim < len(index) else slice(None)] for dim, length in enumerate(saved.size)
        ]
        box = Box(tuple(span.start for span in spans), (0,) * len(spans), tuple(map(len, spans)))
        block = torch.empty(box.size, dtype=saved.properties.dtype, device="cpu")
        if block.numel():
            self._load({_PREFIX + key: LocalShard(block, saved.size, [box])})
        return block

    def _load(self, parts: Mapping[str, LocalShard]) -> None:
        with plain_errors(f"read the checkpoint {self._folder}", self._folder):
            dcp.load({}, storage_reader=self._reader, planner=PartLoader(parts), no_dist=True)


class _Reader(SafeReader):
    """A reader that unpickles the metadata once for all tensors."""

    _known: dcp.Metadata | None = None

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        self._known = self._known or super().read_metadata()
        return self._known
