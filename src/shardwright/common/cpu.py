"""What this processor can do, within the cap that torch's `ATEN_CPU_CAPABILITY` sets."""

from __future__ import annotations

import functools
import os

import torch

from shardwright.common.limits import usable_cores, visible_cores
from shardwright.common.validation import require_count

_X86 = ("avx2", "avx512", "avx512_vnni", "avx512_bf16")  # Each includes those before it.
INSTRUCTION_SETS = (*_X86, "neon_dot")
"""The levels that CMakeLists.txt builds kernels for."""


@functools.cache
def instruction_set() -> str | None:
    """The best of `INSTRUCTION_SETS` that runs here, if any."""
    has = torch.cpu.get_capabilities()
    if has.get("neon") and has.get("dot"):
        return "neon_dot"
    cap = torch.backends.cpu.get_cpu_capability()
    if cap == "AVX512" and has.get("avx512_vnni"):
        return "avx512_bf16" if has.get("avx512_bf16") else "avx512_vnni"
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(cap)


def can_run(level: str) -> bool:
    """Whether code built for `level` runs here."""
    best = instruction_set()
    return level in _X86[: _X86.index(best) + 1] if best in _X86 else level == best


def has_bf16() -> bool:
    """Whether bf16 products are faster here than fp32 ones."""
    return instruction_set() == "avx512_bf16"


def processor_name() -> str:
    """The name that the processor gives itself."""
    return str(torch.cpu.get_capabilities().get("cpu_name", "unknown"))


def use_threads(threads: int | None = None) -> None:
    """Set the threads that torch and our kernels use. None or 0 keeps the user's choice, or else fits the container."""
    _fit_threads()
    if threads:
        require_count("threads", threads)
        torch.set_num_threads(threads)


@functools.cache  # Once in a process, so that it undoes no later choice.
def _fit_threads() -> None:
    """Under a quota, torch's thread for each of the host's cores would spend the quota waiting for the others."""
    threads = torch.get_num_threads()
    cores = usable_cores()
    if threads <= cores or os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    # torch does not say whether a program has set the number. Its own is a count of cores, with or without their twins.
    physical = torch.cpu.get_capabilities().get("num_physical_cores")
    if threads in (physical, os.cpu_count(), visible_cores(), visible_cores() // 2):
        torch.set_num_threads(cores)
