"""`parallel_trainer` on two ranks of one thread: GRPO's step beside the stock trainer's, and the memory of loading.

    python -m benchmarks.post_training grpo       at dp=2, beside TRL's trainer with torch's FSDP2
    python -m benchmarks.post_training loading    a trainer that is given a whole model, a name, or a ParallelModel

In `grpo`, both sides sample the same number of tokens. By default FSDP2 gathers each layer again for each token. With
--keep, both sides keep their layers gathered after a forward pass, which takes more memory.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from typing import Any

import datasets
import torch
import transformers
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from benchmarks.trainer_speed import MODEL, Clock
from benchmarks.training_tools import MEGABYTE, in_processes, memory_bytes, start_measuring_memory, verdict

ROWS_A_RANK = 4
NEW_TOKENS = 16
LAYOUTS = {"dp": sw.Layout(dp=2), "tp": sw.Layout(tp=2), "pp": sw.Layout(pp=2)}


class ShardedGRPO(trl.GRPOTrainer):
    """Accelerate starts FSDP only on a GPU, so this does what it would: it shards each layer, and then the model."""

    def __init__(self, *args: Any, keep: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        mesh = init_device_mesh("cpu", (2,))
        for layer in self.model.model.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=not keep)
        fully_shard(self.model, mesh=mesh)
        self.accelerator.prepare_model = lambda model, *args, **kwargs: model


def _distinct_tokens(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    return [len(set(ids)) + ids[0] % 5 for ids in completion_ids]


def _grpo_step(ours: bool, steps: int, layers: int, keep: bool) -> tuple[float, float]:
    """The seconds of a step, and the tokens that it has in its prompts and completions."""
    rows = datasets.Dataset.from_dict({"prompt": [f"Question: what is {n} times 3? Answer:" for n in range(10, 50)]})
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            max_steps=steps,
            per_device_train_batch_size=ROWS_A_RANK,
            num_generations=ROWS_A_RANK,
            max_completion_length=NEW_TOKENS,
            generation_kwargs={"min_new_tokens": NEW_TOKENS},
            model_init_kwargs={"num_hidden_layers": layers},
            save_strategy="no",
            disable_tqdm=True,
        )
        kind = sw.parallel_trainer(trl.GRPOTrainer) if ours else ShardedGRPO
        given = {"layout": sw.Layout(dp=2, zero=2 if keep else 3)} if ours else {"keep": keep}
        trainer = kind(MODEL, _distinct_tokens, args, rows, callbacks=[clock], **given)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return (clock.times[-1] - clock.times[0]) / (steps - 1), trainer.state.num_input_tokens_seen / steps


def grpo(arguments: argparse.Namespace) -> None:
    times: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(arguments.rounds):
        for ours, found in times.items():
            taken, tokens = in_processes(2, _grpo_step, ours, arguments.steps, arguments.layers, arguments.keep)[0]
            found.append(taken)
            print(f"{'ours' if ours else 'stock with FSDP2'}: {taken:.2f} s a step of {tokens:.0f} tokens", flush=True)
    verdict("steps a second over stock", statistics.median(times[False]) / statistics.median(times[True]), 1, True)


def _loading_peak(way: str, layout: sw.Layout) -> int:
    """How far a rank's memory rises until a trainer is ready to train, with weights in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, use_cpu=True)
        before = start_measuring_memory()
        given = {
            "a whole model": lambda: transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            "a name": lambda: MODEL,
            "a ParallelModel": lambda: sw.ParallelModel.from_pretrained(MODEL, layout),
        }
        sw.parallel_trainer(transformers.Trainer)(given[way](), args, layout=layout)
    return memory_bytes() - before


def loading(arguments: argparse.Namespace) -> None:
    for axis, layout in LAYOUTS.items():
        peaks = {}
        for way in ("a whole model", "a name", "a ParallelModel"):
            peaks[way] = sum(in_processes(2, _loading_peak, way, layout))
            share = peaks[way] / peaks["a whole model"]
            print(f"{axis}=2, {way}: {peaks[way] / MEGABYTE:,.0f} MB for both ranks ({share:.0%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["grpo", "loading"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=2, help="times that the contenders take turns")
    parser.add_argument("--layers", type=int, default=30, help="of the model's 30, for a shorter run of grpo")
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    {"grpo": grpo, "loading": loading}[arguments.measure](arguments)


if __name__ == "__main__":
    main()
