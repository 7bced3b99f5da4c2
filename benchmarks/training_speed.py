"""Step time and peak memory of the layouts, one thread a rank: python -m benchmarks.training_speed [PART...]"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as torch_tp

import shardwright as sw
from benchmarks.training_tools import (
    MEGABYTE,
    in_processes,
    memory_bytes,
    seconds,
    speech_batch,
    start_measuring_memory,
    verdict,
)
from shardwright.parallel.layout import world_size


def _step(name: str, layout: sw.Layout, rows: int) -> tuple[float, int]:
    before = start_measuring_memory()
    parallel = sw.ParallelModel.from_pretrained(name, layout).train()
    parallel.forward_backward(speech_batch(name, 1))
    parallel.module.zero_grad()
    return seconds(partial(parallel.forward_backward, speech_batch(name, rows))), memory_bytes() - before


def pipeline(rounds: int, name: str = "openai/whisper-base") -> None:
    """Eight windows in eight microbatches."""
    layouts = {
        "one process": sw.Layout(microbatches=8),
        "pp=2, 1f1b": sw.Layout(pp=2, microbatches=8),
        "pp=2, zbv": sw.Layout(pp=2, microbatches=8, schedule="zbv"),
    }
    times: dict[str, list[float]] = {label: [] for label in layouts}
    for _ in range(rounds):
        for label, layout in layouts.items():
            ranks = in_processes(world_size(layout), _step, name, layout, 8)
            times[label].append(ranks[0][0])
            peaks = ", ".join(f"{peak / MEGABYTE:,.0f}" for _, peak in ranks)
            print(f"{name}, {label}: {ranks[0][0]:.1f} s a step; peak MB of each rank {peaks}", flush=True)
    alone, plain, zero_bubble = map(statistics.median, times.values())
    verdict("1f1b, times as fast as one process", alone / plain, 1.55, at_least=True)
    verdict("zbv, times as fast as 1f1b", plain / zero_bubble, 1, at_least=True)


def _split_by_torch(name: str) -> Any:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    styles: dict[str, Any] = {}
    for path, module in model.named_modules():
        if path.endswith(("q_proj", "k_proj", "v_proj", "fc1")):
            styles[path] = torch_tp.ColwiseParallel()
        elif path.endswith(("out_proj", "fc2")):
            styles[path] = torch_tp.RowwiseParallel()
        elif path.endswith("_attn"):
            module.num_heads //= 2
    return torch_tp.parallelize_module(model, init_device_mesh("cpu", (2,)), styles)


def _against_torch(name: str, rounds: int) -> dict[str, float]:
    ours = sw.ParallelModel.from_pretrained(name, sw.Layout(tp=2))
    theirs = _split_by_torch(name)
    batch = speech_batch(name, 1)
    search = {"input_features": batch["input_features"], "min_new_tokens": 48, "max_new_tokens": 48, "language": "en"}
    work: dict[str, Callable[[], Any]] = {
        "training, ours": lambda: ours.train().forward_backward(batch),
        "training, parallelize_module": lambda: theirs.train()(**batch).loss.backward(),
        "generate, ours": lambda: ours.eval().generate(**search),
        "generate, parallelize_module": lambda: theirs.eval().generate(**search),
    }
    transformers.logging.set_verbosity_error()
    times = [{label: seconds(function) for label, function in work.items()} for _ in range(rounds + 1)][1:]
    return {label: statistics.median(each[label] for each in times) for label in work}


def tensor(rounds: int, name: str = "openai/whisper-tiny") -> None:
    """One window at tp=2, beside PyTorch's own tensor parallelism."""
    times = in_processes(2, _against_torch, name, rounds)[0]
    for label, taken in times.items():
        print(f"{name}, tp=2, {label}: {taken:.2f} s")
    for kind in ("training", "generate"):
        verdict(f"{kind}, times as fast", times[f"{kind}, parallelize_module"] / times[f"{kind}, ours"], 1, True)


def _stage_seconds(name: str) -> float:
    parallel = sw.ParallelModel.from_pretrained(name, sw.Layout(pp=2), sw.Options(precision="bf16")).train()
    batch = speech_batch(name, 1)
    start = time.thread_time()
    parallel.forward_backward(batch)
    return time.thread_time() - start  # A rank that waits uses no processor time.


def balance(rounds: int, name: str = "openai/whisper-large-v3-turbo") -> None:
    """The time that each of two stages spends on one window, in bf16."""
    runs = [in_processes(2, _stage_seconds, name) for _ in range(rounds)]
    times = [statistics.median(stage) for stage in zip(*runs, strict=True)]
    print(f"{name}, pp=2: the stages take {times[0]:.1f} s and {times[1]:.1f} s")
    verdict("slower stage over the mean", max(times) / statistics.mean(times), 1.15, at_least=False)


def _language_model_step(name: str, sliced: bool) -> tuple[float, int]:
    torch.set_num_threads(2)
    before = start_measuring_memory()
    # On a CPU, SDPA with dropout keeps the whole attention matrix, which CUDA's kernels do not.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0).train()
    model = sw.accelerate(model) if sliced else model
    ids = torch.randint(model.config.vocab_size, (8, 1024))

    def step(ids: torch.Tensor) -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    step(ids[:1, :64])
    return seconds(partial(step, ids)), memory_bytes() - before


def loss(rounds: int, name: str = "distilbert/distilgpt2") -> None:
    """The sliced loss on 8 x 1,024 tokens, in one process of two threads."""
    runs = [[in_processes(1, _language_model_step, name, sliced)[0] for sliced in (False, True)] for _ in range(rounds)]
    stock, ours = (
        [statistics.median(values) for values in zip(*kind, strict=True)] for kind in zip(*runs, strict=True)
    )
    for label, (taken, peak) in (("stock", stock), ("sliced", ours)):
        print(f"{name}, {label}: {taken:.1f} s a step, peak {peak / MEGABYTE:,.0f} MB")
    verdict("peak memory over stock", ours[1] / stock[1], 0.6, at_least=False)
    verdict("time over stock", ours[0] / stock[0], 1.1, at_least=False)


def main() -> None:
    parts = {part.__name__: part for part in (pipeline, tensor, balance, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="times that the contenders take turns")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
