"""The tensors in a saved model's files, read a block at a time."""

from __future__ import annotations

import contextlib
import json
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from shardwright.comm.axes import even_ranges
from shardwright.errors import ModelError
from shardwright.rewrite.placement import Box

_PIECE = 2**22  # Elements read at once. The file is mapped anew for each, so its pages do not add up in memory.


class Files:
    """A model's safetensors files, or else its `pytorch_model.bin`, from which nothing but tensors is unpickled."""

    def __init__(self, name: str, file_name: str = "model.safetensors") -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, str] = {}
        self._pickled: dict[str, Tensor] = {}
        with self._errors():
            if paths := self._find(file_name):
                for path in paths:
                    with safe_open(path, "pt") as file:
                        for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                            self.shapes[key] = tuple(file.get_slice(key).get_shape())
                            self._paths[key] = path
            elif paths := self._find("pytorch_model.bin"):
                for path in paths:
                    self._pickled |= _unpickled(path)
                self.shapes = {key: tuple(tensor.shape) for key, tensor in self._pickled.items()}
            else:
                raise OSError(f"it has neither {file_name} nor pytorch_model.bin")

    def _find(self, file: str) -> list[str]:
        if whole := cached_file(self.name, file, _raise_exceptions_for_missing_entries=False):
            return [whole]
        index = cached_file(self.name, f"{file}.index.json", _raise_exceptions_for_missing_entries=False)
        parts = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ()
        return [cached_file(self.name, part) for part in sorted(parts)]

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise ModelError(f"Cannot read safetensors or pickled weights from {self.name!r}: {error}") from error

    def get(self, key: str, index: Any = None) -> Tensor:
        """A tensor, or a slice of it, in the type that it was saved in."""
        if key in self._pickled:
            return self._pickled[key][... if index is None else index]
        with self._errors(), safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key) if index is None else file.get_slice(key)[index]

    def read(self, key: str, box: Box, into: Tensor) -> None:
        """Copy a block of a tensor to its place in `into`."""
        if not box.size:
            into.copy_(self.get(key))
            return
        for rows in even_ranges(box.size[0], min(box.size[0], into[box.local].numel() // _PIECE + 1)):
            index = (slice(box.start[0] + rows.start, box.start[0] + rows.stop), *box.whole[1:])
            into[box.local][rows.start : rows.stop] = self.get(key, index)


def _unpickled(path: str) -> dict[str, Tensor]:
    try:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{Path(path).name} is damaged, or holds more than tensors, and is not run.") from error
    if not isinstance(found, dict) or not all(isinstance(value, Tensor) for value in found.values()):
        raise ValueError(f"{Path(path).name} is not a dict of tensors.")
    return found
