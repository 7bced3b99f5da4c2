"""Telling `torch.distributed.checkpoint` which blocks of which whole tensors this rank's tensors are."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwright.rewrite.placement import Box

_PICKLED = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "TensorProperties ChunkStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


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
        """The values of one of them."""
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
        parts = self._parts.items()
        return dcp.LoadPlan(
            [i for key, part in parts for i in create_read_items_for_chunk_list(key, saved[key], part.chunks())]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._parts[index.fqn].block(index)


class SafeReader(dcp.FileSystemReader):
    """torch's own unpickles anything in `.metadata`, so naming a stranger's folder as a model could run code."""

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if name not in _PICKLED.get(module, "").split():
            raise pickle.UnpicklingError(f".metadata names {module}.{name}, which no checkpoint holds")
        return super().find_class(module, name)
