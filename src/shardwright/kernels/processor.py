"""What this processor can do, within the cap that torch's `ATEN_CPU_CAPABILITY` sets."""

from __future__ import annotations

import functools

import torch

from shardwright.config import require_count

INSTRUCTION_SETS = ("avx2", "avx512_vnni", "avx512_bf16")
"""The levels that kernels are built for. Each includes those before it."""


@functools.cache
def instruction_set() -> str | None:
    """The best of `INSTRUCTION_SETS` that runs here, if any."""
    cap, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    if cap == "AVX512" and has.get("avx512_vnni"):
        return "avx512_bf16" if has.get("avx512_bf16") else "avx512_vnni"
    return "avx2" if cap in ("AVX2", "AVX512") else None


def can_run(level: str) -> bool:
    """Whether code built for `level` runs here."""
    best = instruction_set()
    return best is not None and level in INSTRUCTION_SETS[: INSTRUCTION_SETS.index(best) + 1]


def has_bf16() -> bool:
    """Whether bf16 products are faster here than fp32 ones."""
    return instruction_set() == "avx512_bf16"


def processor_name() -> str:
    """The name that the processor gives itself."""
    return str(torch.cpu.get_capabilities().get("cpu_name", "unknown"))


def use_threads(threads: int | None) -> None:
    """Set the threads that torch and our kernels use. None or 0 keeps torch's choice."""
    if threads:
        require_count("threads", threads)
        torch.set_num_threads(threads)
