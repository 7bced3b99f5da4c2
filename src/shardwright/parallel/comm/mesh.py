"""The processes of a layout, as groups along its named axes."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.common.processes import Group, join_processes
from shardwright.errors import OptionError
from shardwright.parallel.comm.axes import Axes, axes_of
from shardwright.parallel.layout import Layout, world_size

_asked_for: ContextVar[torch.device | None] = ContextVar("device", default=None)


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
        """The process groups that this rank is in."""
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


@contextlib.contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Models that are parallelised inside go to `device`, such as a trainer's `args.device`, wherever they are now."""
    token = _asked_for.set(device)
    try:
        yield
    finally:
        _asked_for.reset(token)


def join(model_device: torch.device) -> torch.device:
    """Join the other processes. Returns where this rank trains a model that is now on `model_device`."""
    wanted = _asked_for.get() or (None if model_device.type in ("cpu", "meta") else model_device)
    if wanted and wanted.type not in ("cpu", "cuda"):
        raise OptionError(
            f"Shardwright trains on CUDA GPUs and on the CPU, not on {wanted.type}. To train on the CPU, call "
            "model.cpu() first, and give a trainer use_cpu=True."
        )
    return join_processes(wanted)


def connect(layout: Layout, model_device: torch.device) -> Mesh:
    """Join the other processes and lay `layout` over them."""
    device = join(model_device)
    connected = world_size(layout) > 1
    mesh = Mesh(device, axes_of(layout), dist.get_rank() if connected else 0, connected)
    mesh.name = mesh.world.broadcast_object(uuid.uuid4().hex)
    return mesh
