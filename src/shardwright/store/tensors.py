"""The tensors in safetensors files or in torch's own, each read only when it is asked for."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardwright.errors import ModelError

INDEX_SUFFIX = ".index.json"


def shard_names(index: str | os.PathLike[str]) -> list[str]:
    """The files that a model's index lists."""
    try:
        return sorted(set(map(os.fspath, json.loads(Path(index).read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} does not list a model's weights: {error}. Copy or download it again.") from error


class WeightFiles(Mapping[str, Tensor]):
    """The tensors of several files, by name. From a `.bin`, as older models have, nothing but tensors is unpickled."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in map(Path, paths):
            if path.suffix == ".bin":
                found = _unpickled(path)
                self._pickled |= found
                self.shapes |= {name: tuple(tensor.shape) for name, tensor in found.items()}
                continue
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._paths[name] = path

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Tensor:
        if name in self._pickled:
            return self._pickled[name]
        with _opened(self._paths[name]) as file:
            return file.get_tensor(name)

    def part(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """A block of a tensor, without reading the rest."""
        if name in self._pickled:
            return self._pickled[name][index]
        with _opened(self._paths[name]) as file:
            return file.get_slice(name)[index]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    """Each read maps the file anew, so that its pages leave our memory with the tensor."""
    try:
        with safe_open(path, "pt") as file:
            yield file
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
