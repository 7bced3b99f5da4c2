"""What the training benchmarks share: fresh processes, clocks, peak memory, and models of real shapes."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from tests.ranks import run_ranks

MEGABYTE = 1e6


def in_processes(count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """`function(*args)` on `count` new ranks of one thread each."""
    return run_ranks(count, function, *args, timeout=1800)


def memory_bytes(field: str = "VmHWM") -> int:
    """This process's peak resident memory, or another field of its Linux status."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def start_measuring_memory() -> int:
    """Reset the peak. Returns what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory_bytes("VmRSS")


def seconds(function: Callable[[], Any]) -> float:
    """How long all ranks take over `function`."""
    dist.barrier()
    start = time.perf_counter()
    function()
    dist.barrier()
    return time.perf_counter() - start


def speech_batch(name: str, rows: int, tokens: int = 96) -> dict[str, torch.Tensor]:
    """Full windows of noise, with as many labels as 30 s of speech has."""
    bins = transformers.AutoConfig.from_pretrained(name).num_mel_bins
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(rows, bins, 3000, generator=generator) / 2
    return {"input_features": features, "labels": torch.randint(1000, 20000, (rows, tokens), generator=generator)}


def verdict(measure: str, value: float, target: float, at_least: bool) -> None:
    """Print a ratio beside its target."""
    met = value >= target if at_least else value <= target
    bound = "least" if at_least else "most"
    print(f"{measure}: {value:.2f} (target: at {bound} {target:g}; {'met' if met else 'MISSED'})")
