"""The machines that times are estimated for. Only the ratios of their figures decide a choice."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from shardwright.common.cuda import half_precision
from shardwright.common.limits import visible_cores
from shardwright.errors import OptionError
from shardwright.parallel.rewrite.memory import device_memory


@dataclass(frozen=True)
class Hardware:
    """What one process attains, in operations or bytes a second, and in seconds.

    Attributes:
        products: Operations in fp32 products, and `half_products` in bf16 or fp16.
        attention: Operations in fused attention in bf16 or fp16, and `launch` the least time for a layer's passes.
        memory: The bytes that other operators write.
        stepping: The bytes of weights that fused AdamW updates.
        near: The bytes that it sends within a host, and `far` to another.
        latency: The time for one hop of a collective.
        overlaps: Whether FSDP's collectives run beside the computation.
        copies: How often FSDP and the backend write what they gather or scatter, while the computation waits.
    """

    device: str
    products: float
    half_products: float
    attention: float
    launch: float
    memory: float
    stepping: float
    near: float
    far: float
    latency: float
    overlaps: bool
    copies: int


HARDWARE = {
    # An H100 with NVLink and a 400 Gb/s network card of its own: a share of the data sheets' rates that comes close
    # to torchtitan's published runs. Not measured here.
    "cuda": Hardware("cuda", 45e12, 500e12, 250e12, 1.5e-3, 1e12, 0.5e12, 300e9, 40e9, 5e-6, overlaps=True, copies=0),
    # One core with gloo.
    "cpu": Hardware("cpu", 60e9, 60e9, 60e9, 0, 1.5e9, 4e9, 1e9, 1e9, 1e-3, overlaps=False, copies=3),
}


def usual_device(processes: int) -> str:
    """The default device is the CPU only if this machine has no GPU, and could run so many processes itself."""
    return "cuda" if torch.cuda.is_available() or processes > visible_cores() else "cpu"


def has_bf16(device: str) -> bool:
    """Whether such a device has instructions for bf16. A machine with no GPU plans for H100s."""
    return device == "cuda" and (not torch.cuda.is_available() or half_precision(torch.device("cuda", 0)) == "bf16")


def memory_of_each(processes: int) -> int:
    """The bytes of this machine's smallest GPU, or else a process's share of its memory."""
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]
    return min(device_memory(device, processes) for device in devices)


def bytes_of(memory: int | str) -> int:
    """A number of bytes, or a size such as "80GB" or "1.5 GiB"."""
    if isinstance(memory, int) and not isinstance(memory, bool) and memory >= 1e6:
        return memory
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([MGT])(I?)B?", str(memory).strip().upper())
    if found is None or not float(found[1]):
        raise OptionError(f'memory is what each process has, with its unit, such as "80GB", not {memory!r}.')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("MGT".index(found[2]) + 2))
