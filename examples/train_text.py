"""Fine-tune a causal language model on the lines of a text file, under any layout.

torchrun --standalone --nproc-per-node 2 examples/train_text.py distilbert/distilgpt2 LICENSE out/text --tp 2
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "text", "output"):
    parser.add_argument(name)
for name, default in {"tp": 1, "pp": 1, "dp": 1, "steps": 10, "batch-size": 8}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()

torch.manual_seed(0)
layout = sw.Layout(tp=args.tp, pp=args.pp, dp=args.dp)
parallel = sw.ParallelModel.from_pretrained(args.model, layout, model_class=AutoModelForCausalLM).train()
optimizer = torch.optim.AdamW(parallel.parameter_groups(weight_decay=0.01), lr=1e-4)

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in Path(args.text).read_text(encoding="utf-8-sig").splitlines() if line.strip()]

for step in range(args.steps):
    # Every rank forms the global batch, and keeps its data-parallel share of the rows.
    rows = [lines[(step * args.batch_size + row) % len(lines)] for row in range(args.batch_size)]
    batch = tokenizer(rows, padding=True, padding_side="right", return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    share = {name: value[parallel.dp_rank :: parallel.dp_size] for name, value in batch.items()}

    loss = parallel.forward_backward(share)
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if os.environ.get("RANK", "0") == "0":
        print(f"step {step + 1}: loss {loss:.4f}")

parallel.save_pretrained(args.output)
