"""What ranks hold and what loading takes: python -m benchmarks.training_memory [PART...]"""

from __future__ import annotations

import argparse
import time

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw
from benchmarks.training_tools import MEGABYTE, in_processes, memory_bytes, start_measuring_memory, verdict
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layout import world_size

_LLAMA_70B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    architectures=["LlamaForCausalLM"],
)


def _state_bytes(name: str, layout: sw.Layout) -> int:
    parallel = sw.ParallelModel.from_pretrained(name, layout)
    optimizer = torch.optim.AdamW(parallel.parameter_groups())
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    return sum(local(tensor).nbytes for tensor in (*parallel.module.parameters(), *moments))


def state(name: str = "openai/whisper-small") -> None:
    """Parameter and AdamW bytes on each rank, beside the plan's."""
    whole = 12 * sw.plan(name).parameters
    layouts = {"tp=2": sw.Layout(tp=2), "dp=2": sw.Layout(dp=2), "pp=2": sw.Layout(pp=2)}
    for label, layout in layouts.items():
        held = in_processes(2, _state_bytes, name, layout)
        planned = [rank.parameter_bytes + rank.optimizer_bytes for rank in sw.plan(name, layout).ranks]
        sizes = ", ".join(f"{size / MEGABYTE:,.0f}" for size in held)
        print(
            f"{name}, {label}: {sizes} MB of {whole / MEGABYTE:,.0f}; {'as' if held == planned else 'NOT as'} planned"
        )
        if layout.pp == 1:
            verdict("largest share", max(held) / whole, 0.55, at_least=False)


def _loading_peak(name: str, layout: sw.Layout) -> int:
    before = start_measuring_memory()
    sw.ParallelModel.from_pretrained(name, layout)
    return memory_bytes() - before


def loading(name: str = "openai/whisper-large-v3-turbo") -> None:
    """Peak memory above the imports while loading, in fp32."""
    peaks = {}
    for label, layout in {"one process": sw.Layout(), "pp=2": sw.Layout(pp=2), "tp=2": sw.Layout(tp=2)}.items():
        peaks[label] = max(in_processes(world_size(layout), _loading_peak, name, layout))
        print(f"{name}, {label}: peak {peaks[label] / MEGABYTE:,.0f} MB a rank")
    for label in ("pp=2", "tp=2"):
        verdict(f"{label} over one process", peaks[label] / peaks["one process"], 0.65, at_least=False)


def _one_of_many(layout: sw.Layout) -> int:
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=world_size(layout), store=FakeStore())
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(_LLAMA_70B)
    return sum(local(parameter).numel() for parameter in sw.parallelize(model, layout).module.parameters())


def scale() -> None:
    """A Llama of 70B shape on 512 ranks: the plan, and rank 0 built on a fake process group."""
    layout = sw.Layout(tp=8, pp=8, dp=8)

    start = time.perf_counter()
    planned = sw.plan(_LLAMA_70B, layout).ranks[0].parameters
    verdict("seconds to plan", time.perf_counter() - start, 10, at_least=False)
    print(f"Rank 0 holds {in_processes(1, _one_of_many, layout)[0]:,} parameters; the plan says {planned:,}")


def main() -> None:
    parts = {"state": state, "loading": loading, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
