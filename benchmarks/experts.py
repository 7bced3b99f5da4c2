"""A mixture of experts at ep=2, beside dp=2 with zero=3, one thread a rank: python -m benchmarks.experts"""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import torch
import transformers
from torch.distributed.tensor import DTensor

import shardwright as sw
from benchmarks.training_tools import MEGABYTE, in_processes, seconds, verdict

LAYOUTS = {"ep=2": sw.Layout(dp=2, ep=2), "dp=2, zero=3": sw.Layout(dp=2, zero=3)}
# OLMoE's proportions at a quarter of its width, with random weights.
CONFIG = dict(hidden_size=512, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4, vocab_size=8192)
CONFIG |= dict(num_experts=64, num_experts_per_tok=8, output_router_logits=True, eos_token_id=0)


def _expert_bytes(model: torch.nn.Module) -> int:
    tensors = [parameter for name, parameter in model.named_parameters() if ".experts." in name]
    return sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in tensors)


def _on_rank(rounds: int) -> tuple[dict[str, float], float, int]:
    models = {}
    for label, layout in LAYOUTS.items():
        torch.manual_seed(0)
        model = transformers.OlmoeForCausalLM(transformers.OlmoeConfig(**CONFIG))
        whole = _expert_bytes(model)
        models[label] = sw.parallelize(model, layout).train()
    ids = torch.randint(2, 8192, (2, 256), generator=torch.Generator().manual_seed(torch.distributed.get_rank()))

    def step(parallel: sw.ParallelModel) -> None:
        parallel.forward_backward({"input_ids": ids, "labels": ids})
        parallel.module.zero_grad()

    times = [{label: seconds(partial(step, each)) for label, each in models.items()} for _ in range(rounds + 1)][1:]
    medians = {label: statistics.median(each[label] for each in times) for label in models}
    return medians, _expert_bytes(models["ep=2"].module), whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="times that the contenders take turns")
    ranks = in_processes(2, _on_rank, parser.parse_args().rounds)
    times, _, whole = ranks[0]
    held = max(rank[1] for rank in ranks)
    for label, taken in times.items():
        print(f"{label}: {taken:.2f} s a step of 1,024 tokens")
    print(f"At ep=2 a rank holds {held / MEGABYTE:.0f} MB of the experts' {whole / MEGABYTE:.0f}")
    verdict("share of the experts' bytes", held / whole, 0.5, at_least=False)
    verdict("times as fast as zero=3", times["dp=2, zero=3"] / times["ep=2"], 1, at_least=True)


if __name__ == "__main__":
    main()
