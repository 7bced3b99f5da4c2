"""A checkpoint's files: its manifest, and the blocks of whole tensors that `torch.distributed.checkpoint` stores."""

from __future__ import annotations

import contextlib
import json
import pickle
import shutil
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwright.common.files import file_checksum
from shardwright.errors import StorageError

# Version 2 is the same, but has no 4-bit weights and no pickled state. Version 1 also has no state kept by block.
FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"

_PICKLED = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "TensorProperties ChunkStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
}


@dataclass(frozen=True)
class Box:
    """A block of a parameter: where it starts in the whole, where in the rank's tensor, and its size."""

    start: tuple[int, ...]
    local_start: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def whole(self) -> tuple[slice, ...]:
        """The block's index in the whole parameter."""
        return tuple(slice(at, at + length) for at, length in zip(self.start, self.size, strict=True))

    @property
    def local(self) -> tuple[slice, ...]:
        """The block's index in the rank's tensor."""
        return tuple(slice(at, at + length) for at, length in zip(self.local_start, self.size, strict=True))


@dataclass(frozen=True)
class LocalShard:
    """This rank's `tensor`, made of `boxes` of one that has `shape`."""

    tensor: Tensor
    shape: Sequence[int]
    boxes: Sequence[Box]

    @classmethod
    def whole(cls, tensor: Tensor) -> LocalShard:
        """A tensor that is not cut."""
        origin = (0,) * tensor.ndim
        return cls(tensor, tensor.shape, [Box(origin, origin, tuple(tensor.shape))])

    def chunks(self) -> list[ChunkStorageMetadata]:
        """The boxes in torch's terms."""
        return [ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.size)) for box in self.boxes]

    def block(self, index: MetadataIndex) -> Tensor:
        """The values of the box that `index` names."""
        return next(self.tensor[box.local] for box in self.boxes if box.start == tuple(index.offset or ()))


class PartSaver(dcp.DefaultSavePlanner):
    """Writes `parts`. No two ranks may be given the same block."""

    def __init__(self, parts: Mapping[str, LocalShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                index=MetadataIndex(key, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(dtype=part.tensor.dtype), torch.Size(part.shape)),
            )
            for key, part in self._parts.items()
            for chunk in part.chunks()
        ]
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> object:
        return self._parts[index.fqn].block(index).contiguous()


class PartLoader(dcp.DefaultLoadPlanner):
    """Fills `parts`, however the ranks that wrote them were cut."""

    def __init__(self, parts: Mapping[str, LocalShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        saved: Any = self.metadata.state_dict_metadata
        items = []
        for key, part in self._parts.items():
            items += create_read_items_for_chunk_list(key, saved[key], part.chunks())
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._parts[index.fqn].block(index)


class SafeReader(dcp.FileSystemReader):
    """torch's reader unpickles anything in `.metadata`, so naming a stranger's folder as a model could run code."""

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePath  # It says where the checkpoint was written, perhaps on another system.
        if name not in _PICKLED.get(module, "").split():
            raise pickle.UnpicklingError(f".metadata names {module}.{name}, which no checkpoint holds")
        return super().find_class(module, name)


def check_files(folder: Path, checksums: list[tuple[str, int]]) -> None:
    for name, checksum in checksums:
        if not (folder / name).is_file() or file_checksum(folder / name) != checksum:
            raise StorageError(f"The checkpoint {folder} is damaged: {name} is missing or has changed.")


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise StorageError(f"{folder} is not a checkpoint: it has no {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise StorageError(
                f"The checkpoint {folder} has format version {manifest['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade Shardwright."
            )
        if manifest.pop("checksum") != manifest_checksum(manifest):
            raise ValueError("it has changed")
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"The checkpoint {folder} is damaged: {MANIFEST} cannot be read ({error}).") from error
    return manifest


def manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


@contextlib.contextmanager
def plain_errors(action: str, folder: Path) -> Iterator[None]:
    """torch wraps each rank's error, and reports a failed write as a wrong position in the file."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        free = shutil.disk_usage(folder.parent).free / 1e6
        raise StorageError(f"Cannot {action}: {cause}. The disk has {free:,.0f} MB free.") from error
