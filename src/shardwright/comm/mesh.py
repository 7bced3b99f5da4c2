"""The processes of a layout, as groups along its named axes."""

from __future__ import annotations

import atexit
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.comm.axes import Axes, axes_of
from shardwright.config import Layout, world_size
from shardwright.errors import OptionError

T = TypeVar("T")
_EXIT_SECONDS = 20.0


@dataclass(frozen=True)
class Group:
    """Some ranks, and this one's place among them. With no `process_group`, nothing is sent."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, process_group: dist.ProcessGroup | None) -> Group:
        """The group for one of torch's."""
        size = dist.get_world_size(process_group)
        return cls(dist.get_rank(process_group), size, process_group if size > 1 else None)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.process_group is not None:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def broadcast_object(self, value: T | None, source: int = 0) -> T:
        """The `value` of rank `source`, on every rank. The others may pass None."""
        box = [value]
        if self.process_group is not None:
            dist.broadcast_object_list(box, group=self.process_group, group_src=source)
        return cast(T, box[0])

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Overwrite `tensor` with that of rank `source`."""
        if self.process_group is not None:
            dist.broadcast(tensor, group=self.process_group, group_src=source)
        return tensor

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite `tensor` with its sum over the ranks."""
        if self.process_group is not None:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def sum_counts(self, counts: Sequence[int], device: torch.device) -> list[int]:
        """The sums of some numbers over the ranks. They go through `device` only if the group has no other way."""
        if self.process_group is None:
            return list(map(int, counts))
        on_host = "cpu" in dist.get_backend_config(self.process_group)
        return self.all_reduce(torch.tensor(counts, dtype=torch.int32, device="cpu" if on_host else device)).tolist()

    def start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], object]:
        """`all_reduce` beside other work. Call the result before `tensor` is used."""
        if self.process_group is None:
            return lambda: None
        return dist.all_reduce(tensor, group=self.process_group, async_op=True).wait

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's `tensor`, along a new first dimension."""
        if self.process_group is None:
            return torch.stack([tensor] * self.size)
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), group=self.process_group)
        return stacked

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Send `parts[r]` to rank r. Returns what each rank sent to this one."""
        if self.process_group is None:
            return parts
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=self.process_group)
        return received

    def all_to_all_rows(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """`all_to_all` for runs of rows whose lengths differ: `sent[r]` go to rank r, and `received[r]` come."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.process_group)
        return arrived


@dataclass
class Mesh:
    """This rank's device, and its group along each axis. One that is not `connected` sends nothing."""

    device: torch.device
    axes: Axes
    rank: int = 0
    connected: bool = False
    name: str = ""  # Of this mesh alone: torchrun keeps its store when it restarts the ranks.
    _process_groups: dict[tuple[tuple[int, ...], ...], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._groups = {
            name: Group(axis.coordinate(self.rank), axis.size, self._along(name) if axis.size > 1 else None)
            for name, axis in self.axes.items()
        }
        self.world, self.pp, self.dp, self.ep, self.tp = (self[name] for name in ("world", "pp", "dp", "ep", "tp"))
        self.cp = self["cp"]

    def __getitem__(self, axis: str) -> Group:
        return self._groups[axis]

    def pipeline_subgroup(self, pp_ranks: Sequence[int]) -> Group | None:
        """The group of these ranks of this rank's pipeline, if it is one of them. Collective."""
        lanes = self.axes["pp"].lanes(self.world.size)
        ours = self._process_group([[lane[rank] for rank in pp_ranks] for lane in lanes])
        return Group(list(pp_ranks).index(self.pp.rank), len(pp_ranks), ours) if self.pp.rank in pp_ranks else None

    def fsdp_mesh(self, shard: str, replicas: str) -> DeviceMesh:
        """The mesh for FSDP to shard along one axis, and to sum gradients along another too. Collective."""
        if self[replicas].size == 1:
            return DeviceMesh.from_group(self._along(shard), self.device.type, mesh_dim_names=(shard,))
        outer = self.axes[replicas]
        inner = self.axes[shard]
        ranks = [[inner.moved(outer.moved(self.rank, i), j) for j in range(inner.size)] for i in range(outer.size)]
        groups = [self._along(replicas), self._along(shard)]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=(replicas, shard))

    def process_groups(self) -> list[dist.ProcessGroup]:
        """All that this rank is in."""
        made = [group for group in self._process_groups.values() if isinstance(group, dist.ProcessGroup)]
        return [dist.group.WORLD, *made] if self.connected and dist.group.WORLD else []

    def _along(self, axis: str) -> Any:
        return self._process_group(self.axes[axis].lanes(self.axes["world"].size)) if self.connected else None

    def _process_group(self, lanes: list[list[int]]) -> Any:
        if not self.connected:
            return None
        if len(lanes[0]) == self.axes["world"].size:
            return dist.group.WORLD
        if (key := tuple(map(tuple, lanes))) not in self._process_groups:
            self._process_groups[key], _ = dist.new_subgroups_by_enumeration(lanes)
        return self._process_groups[key]


def offline_mesh(layout: Layout, rank: int = 0, device: str | torch.device = "meta") -> Mesh:
    """A mesh with no processes behind it."""
    return Mesh(torch.device(device), axes_of(layout), rank)


def process_count() -> int:
    """The size of the process group that exists, or of the one that torchrun's environment describes."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def local_process_count() -> int:
    """Those of them that are on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))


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
                "on each host, or run on the CPU: by --device cpu, or with CUDA_VISIBLE_DEVICES set to nothing."
            )
        torch.cuda.set_device(device)
    if process_count() > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        disconnect_at_exit()
    return device


def connect(layout: Layout, model_device: torch.device) -> Mesh:
    """Join the other processes and lay `layout` over them, for a model that is now on `model_device`."""
    if on_gpu := model_device.type == "cuda":
        torch.cuda.set_device(model_device)  # Moving a model to a GPU does not make that the current one.
    device = join_processes(on_gpu)
    spread = world_size(layout) > 1
    mesh = Mesh(device, axes_of(layout), dist.get_rank() if spread else 0, spread)
    mesh.name = mesh.world.broadcast_object(uuid.uuid4().hex)
    return mesh


def disconnect_at_exit(seconds: float = _EXIT_SECONDS) -> None:
    """NCCL would wait for ever for peers that are inside a collective, as they are when this rank has failed."""
    exiting = threading.Event()

    def disconnect() -> None:
        exiting.wait()
        if dist.is_initialized():
            dist.destroy_process_group()

    def finish() -> None:
        exiting.set()
        thread.join(seconds)

    thread = threading.Thread(target=disconnect, name="shardwright-exit", daemon=True)
    thread.start()  # Now: some releases of Python start no thread during the exit.
    atexit.register(finish)
