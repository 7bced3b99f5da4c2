"""The processes of a job: joining them, and what groups of them send each other."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
import torch.distributed as dist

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
        """Wrap one of torch's process groups."""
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
        """Start an `all_reduce` that runs beside other work. Call the result before `tensor` is used."""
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


def process_count() -> int:
    """The size of the process group that exists, or of the one that torchrun's environment describes."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def local_process_count() -> int:
    """The number of the job's processes that are on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))


def process_rank() -> int:
    """This process's rank in the whole job."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def world_group() -> Group:
    """All the processes, once they have been joined."""
    return Group.of(dist.group.WORLD) if dist.is_initialized() else Group()


def join_processes(wanted: torch.device | None = None) -> torch.device:
    """Start the process group if there should be one and is none. Returns this rank's device.

    Unless one is `wanted`, that is the rank's GPU, or the CPU if there is no GPU or the group has only gloo.
    """
    if wanted is None:
        only_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        device = _own_gpu() if torch.cuda.is_available() and not only_gloo else torch.device("cpu")
    elif wanted.type == "cuda":
        if wanted.index is not None:
            torch.cuda.set_device(wanted)  # Moving a model to a GPU does not make that the current one.
        device = torch.device("cuda", torch.cuda.current_device()) if dist.is_initialized() else _own_gpu()
    else:
        device = wanted
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif process_count() > 1 and dist.is_initialized() and "cpu" not in dist.get_backend_config():
        raise OptionError("The process group cannot send the CPU's tensors. Start it with gloo, or use the GPUs.")
    if process_count() > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        disconnect_at_exit()
    return device


def _own_gpu() -> torch.device:
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise OptionError(
            f"Local rank {index} has no GPU: this host has {torch.cuda.device_count()}. Use fewer ranks "
            "on each host, or run on the CPU: by --device cpu, or with CUDA_VISIBLE_DEVICES set to nothing."
        )
    return torch.device("cuda", index)


def disconnect_at_exit(seconds: float = _EXIT_SECONDS) -> None:
    """Destroy the process group at exit, waiting at most `seconds`.

    NCCL would wait for ever for peers that are inside a collective, as they are when this rank has failed.
    """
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
