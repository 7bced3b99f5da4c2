"""The processes of a layout, as groups along its three axes."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwright.config import Layout, world_size
from shardwright.errors import OptionError


@dataclass(frozen=True)
class Group:
    """Some ranks, and this one's place among them. With no `process_group`, nothing is sent."""

    rank: int = 0
    size: int = 1
    process_group: Any = None

    @classmethod
    def of(cls, process_group: Any) -> Group:
        """The group for one of torch's."""
        size = dist.get_world_size(process_group)
        return cls(dist.get_rank(process_group), size, process_group if size > 1 else None)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.process_group is not None:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def share_object(self, value: Any, source: int = 0) -> Any:
        """The `value` of rank `source`, on every rank."""
        box = [value]
        if self.process_group is not None:
            dist.broadcast_object_list(box, group=self.process_group, group_src=source)
        return box[0]

    def share(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Overwrite `tensor` with that of rank `source`."""
        if self.process_group is not None:
            dist.broadcast(tensor, group=self.process_group, group_src=source)
        return tensor

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite `tensor` with its sum over the ranks."""
        if self.process_group is not None:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's `tensor`, along a new first dimension."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), group=self.process_group)
        return stacked

    def exchange(self, parts: torch.Tensor) -> torch.Tensor:
        """Send `parts[r]` to rank r. Returns what each rank sent to this one."""
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=self.process_group)
        return received


@dataclass(frozen=True)
class Mesh:
    """This rank's device and groups. Ranks count fastest along `tp`, whose traffic is heaviest, and slowest on `pp`."""

    device: torch.device
    world: Group
    pp: Group
    dp: Group
    tp: Group
    devices: DeviceMesh | None = None

    def global_rank(self, pp: int, dp: int, tp: int) -> int:
        """The rank at these coordinates."""
        return (pp * self.dp.size + dp) * self.tp.size + tp

    def pipeline_subgroup(self, pp_ranks: Sequence[int]) -> Group | None:
        """The group of these ranks of this rank's pipeline, if it is one of them. Collective."""
        if len(pp_ranks) == self.pp.size:
            return self.pp
        lanes = [(dp, tp) for dp in range(self.dp.size) for tp in range(self.tp.size)]
        ours, _ = dist.new_subgroups_by_enumeration([[self.global_rank(pp, *at) for pp in pp_ranks] for at in lanes])
        return Group.of(ours) if self.pp.rank in pp_ranks else None


def offline_mesh(layout: Layout, tp_rank: int = 0) -> Mesh:
    """A mesh with no processes behind it, for rewriting a model on the meta device."""
    world, pp, dp = (Group(0, size) for size in (world_size(layout), layout.pp, layout.dp))
    return Mesh(torch.device("meta"), world, pp, dp, Group(tp_rank, layout.tp))


def process_count() -> int:
    """The size of the process group that exists, or of the one that torchrun's environment describes."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def process_rank() -> int:
    """This process's place among those."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def world_group() -> Group:
    """All the processes, once they have been joined."""
    return Group.of(dist.group.WORLD) if dist.is_initialized() else Group()


def join_processes(on_gpu: bool = False) -> torch.device:
    """Start the process group if there should be one and is none. Returns this rank's device.

    Under a gloo group that is the CPU, unless the caller says that its model is `on_gpu`.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available() and (on_gpu or not dist.is_initialized() or dist.get_backend() != "gloo"):
        placed = (on_gpu and dist.is_initialized()) or "LOCAL_RANK" not in os.environ
        device = torch.device("cuda", torch.cuda.current_device() if placed else int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise OptionError(
                f"Local rank {device.index} has no GPU: this host has {torch.cuda.device_count()}. Use fewer ranks "
                "on each host, or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU."
            )
        torch.cuda.set_device(device)
    if process_count() > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_disconnect)
    return device


def connect(layout: Layout, model_device: torch.device) -> Mesh:
    """Join the other processes and lay `layout` over them, for a model that is now on `model_device`."""
    if on_gpu := model_device.type == "cuda":
        torch.cuda.set_device(model_device)  # Moving a model to a GPU does not make that the current one.
    device = join_processes(on_gpu)
    if world_size(layout) == 1:
        return Mesh(device, Group(), Group(), Group(), Group())
    devices = init_device_mesh(device.type, (layout.pp, layout.dp, layout.tp), mesh_dim_names=("pp", "dp", "tp"))
    pp, dp, tp = (Group.of(devices.get_group(axis)) for axis in ("pp", "dp", "tp"))
    return Mesh(device, world_group(), pp, dp, tp, devices)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
