"""`parallel_trainer` at dp=2 beside the stock trainer with torch's FSDP2, one thread a rank, on the same chats.

python -m benchmarks.trainer_speed chats.jsonl
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from benchmarks.training_tools import MEGABYTE, in_processes, memory_bytes, start_measuring_memory, verdict
from shardwright.tuning.tasks.tokens import Tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST = 512
ROWS_A_RANK = 4


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


class ShardedTrainer(transformers.Trainer):
    """Accelerate starts FSDP only on a GPU, so this does what it would: it shards each layer, and then the model."""

    def __init__(self, model: Any, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        self.accelerator.prepare_model = lambda model, *args, **kwargs: model


def _train(ours: sw.Layout | None, rows: list[dict[str, list[int]]], steps: int) -> tuple[float, int, list[float]]:
    before = start_measuring_memory()
    clock = Clock()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(MODEL))
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=steps,
            per_device_train_batch_size=ROWS_A_RANK,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        given = {"args": args, "train_dataset": rows, "data_collator": collator, "callbacks": [clock]}
        kind = sw.parallel_trainer(transformers.Trainer) if ours else ShardedTrainer
        trainer = kind(model, **given, **({"layout": ours} if ours else {}))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return (clock.times[-1] - clock.times[0]) / (steps - 1), memory_bytes() - before, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSON Lines, with `messages`")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=2, help="times that the contenders take turns")
    parser.add_argument("--microbatches", type=int, help="for our layout")
    arguments = parser.parse_args()
    tokens = Tokens(transformers.AutoTokenizer.from_pretrained(MODEL), LONGEST, "")
    chats = [tokens.chat(json.loads(line)["messages"]) for line in arguments.chats.read_bytes().splitlines()]
    rows = [{"input_ids": chat.ids, "labels": chat.labels} for chat in chats if len(chat.ids) <= LONGEST]
    layout = sw.Layout(dp=2, microbatches=arguments.microbatches)
    runs: dict[sw.Layout | None, list[tuple[float, int]]] = {None: [], layout: []}
    for _ in range(arguments.rounds):
        for ours, results in runs.items():
            ranks = in_processes(2, _train, ours, rows, arguments.steps)
            taken, _, losses = ranks[0]
            peak = max(rank[1] for rank in ranks)
            results.append((taken, peak))
            curve = " ".join(f"{loss:.4f}" for loss in losses)
            label = "ours" if ours else "stock with FSDP2"
            print(f"{label}: {taken:.1f} s a step, peak {peak / MEGABYTE:,.0f} MB a rank; losses {curve}", flush=True)
    stock, found = ([statistics.median(values) for values in zip(*each, strict=True)] for each in runs.values())
    verdict("tokens a second over stock", stock[0] / found[0], 1.2, at_least=True)
    verdict("peak memory over stock", found[1] / stock[1], 0.7, at_least=False)


if __name__ == "__main__":
    main()
