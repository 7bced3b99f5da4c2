"""The tensors in safetensors files or in torch's own, each read only when it is asked for."""

from __future__ import annotations

import contextlib
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardwright.errors import ModelError

INDEX_SUFFIX = ".index.json"
STORED_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def shard_names(index: str | os.PathLike[str]) -> list[str]:
    """The files that a model's index lists."""
    try:
        return sorted(set(map(os.fspath, json.loads(Path(index).read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} does not list a model's weights: {error}. Copy or download it again.") from error


class StoredTensors(Mapping[str, Tensor]):
    """Tensors whose names and shapes are known before any is read."""

    shapes: dict[str, tuple[int, ...]]

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes


class WeightFiles(StoredTensors):
    """The tensors of several files, by name. From a `.bin`, as older models have, nothing but tensors is unpickled."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.shapes = {}
        self._places: dict[str, TensorPlace] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in map(Path, paths):
            if path.suffix == ".bin":
                found = _unpickled(path)
                self._pickled |= found
                self.shapes |= {name: tuple(tensor.shape) for name, tensor in found.items()}
                continue
            for name, place in _places(path).items():
                self.shapes[name] = place.shape
                self._places[name] = place

    def __getitem__(self, name: str) -> Tensor:
        if name in self._pickled:
            return self._pickled[name]
        return self._places[name].read()

    def part(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """A block of a tensor, without reading the rest."""
        if name in self._pickled:
            return self._pickled[name][index]
        rows = range(self.shapes[name][0])[index[0]] if index else None
        if rows is None or rows.step != 1:
            return self[name][index]
        return self._places[name].read(rows)[(slice(None), *index[1:])]


class TensorPlace(NamedTuple):
    """Where a tensor lies in a file. `dtype` is named as in safetensors.

    The safetensors library maps the whole file for each tensor, and each map counts in full against a limit on
    memory. One map for all would keep every page that was read. So a tensor is read into memory of its own.
    """

    path: Path
    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: range | None = None) -> Tensor:
        if self.dtype not in STORED_DTYPES:
            raise ModelError(f"{self.path} has weights of the type {self.dtype}, which cannot be read.")
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        dtype = STORED_DTYPES[self.dtype]
        content = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        if not content.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with reading_weights(self.path), self.path.open("rb") as file:
            file.seek(self.start + (rows.start * self.size // self.shape[0] if rows else 0))
            if file.readinto(content.data) != content.size:
                raise OSError("it is cut short")
        return torch.from_numpy(content).view(dtype).view(shape)


def _places(path: Path) -> dict[str, TensorPlace]:
    with reading_weights(path), safe_open(path, "np"), path.open("rb") as file:  # The library checks the header.
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    places = {}
    for name, entry in sorted(header.items()):
        start, end = entry["data_offsets"]
        places[name] = TensorPlace(path, 8 + size + start, end - start, entry["dtype"], tuple(entry["shape"]))
    return places


@contextlib.contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into the error that users see."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the weights in {path}: {error}. Copy or download it again.") from error


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # The unpickler's errors share no base.
        raise ModelError(f"{path} is damaged, or holds more than tensors. Download it again.") from error
    entries = found if isinstance(found, dict) else {}
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    # Notes may stand beside the weights. A dict that outnumbers them is the model, within a training loop's checkpoint.
    if not tensors or any(isinstance(value, dict) and len(value) > len(tensors) for value in entries.values()):
        raise ModelError(f"{path} is not a dict of tensors. Save the model's state_dict() alone.")
    return tensors
