"""What the guards against edits and hooks cost a step and the start: python -m benchmarks.guards"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
from functools import partial
from unittest import mock

import torch
import transformers

import shardwright as sw
from benchmarks.training_tools import in_processes, seconds
from shardwright.parallel.api.planning import Planner
from shardwright.parallel.layout import world_size
from shardwright.parallel.rewrite.design import make_design
from shardwright.parallel.rewrite.hook_sites import refuse_misplaced_hooks
from shardwright.parallel.step.hooks import Hooks
from shardwright.parallel.verify.edited import GivenModel

MOST_OF_A_STEP = 0.03
MOST_SECONDS = 5.0
SIZES_OF_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}


def _steps(layout: sw.Layout, rounds: int, width: int) -> float:
    """The guards' share of a step: the median ratio of steps with and without them, which take turns."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 8, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4000, **sizes))
    parallel = sw.parallelize(model, layout).train()
    ids = torch.randint(4000, (2, 128))

    def step(guarded: bool) -> float:
        with contextlib.ExitStack() as stack:
            if not guarded:
                stack.enter_context(mock.patch.object(Hooks, "guarding", lambda *_: contextlib.nullcontext()))
                stack.enter_context(mock.patch.object(Hooks, "finish", lambda *_, **__: False))
            model.zero_grad()
            return seconds(partial(parallel.forward_backward, {"input_ids": ids, "labels": ids}))

    step(True)
    ratios = []
    for turn in range(rounds):
        times = {guarded: step(guarded) for guarded in ((True, False) if turn % 2 else (False, True))}
        ratios.append(times[True] / times[False])
    return statistics.median(ratios) - 1


def _start(family: str) -> float:
    """The seconds that comparing a model of 8B with its class, and looking for hooks, add to `parallelize`."""
    config = transformers.AutoConfig.for_model(family, vocab_size=128_256, num_attention_heads=32, **SIZES_OF_8B)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    layout = sw.Layout(tp=2, pp=2, dp=2)
    compared = seconds(partial(GivenModel, model))
    design = make_design(model, Planner(model, None, layout).policy(layout), layout, sw.Options(), None)
    return compared + seconds(partial(refuse_misplaced_hooks, model, design))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--width", type=int, default=256)
    arguments = parser.parse_args()
    met = []
    for name, layout in {"one process": sw.Layout(), "tp=2": sw.Layout(tp=2), "dp=2": sw.Layout(dp=2)}.items():
        share = in_processes(world_size(layout), _steps, layout, arguments.rounds, arguments.width)[0]
        met.append(share <= MOST_OF_A_STEP)
        print(f"A step, {name}: {share:+.1%} (at most {MOST_OF_A_STEP:.0%})", flush=True)
    for family in ("llama", "qwen3"):
        added = in_processes(1, _start, family)[0]
        met.append(added <= MOST_SECONDS)
        print(f"The start, {family} of 8B on the meta device: {added:.2f} s (at most {MOST_SECONDS:.0f})", flush=True)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
