r"""Learning from preferences with TRL, on two processes. The two marked lines differ from the stock script.

Each row has a `prompt`, a `chosen` answer and a `rejected` one.

torchrun --standalone --nproc-per-node 2 examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct \
    examples/text/pairs.jsonl out/dpo
"""

import sys

import datasets
import torch
from trl import DPOConfig, DPOTrainer

import shardwright as sw  # 1

model, data, output = sys.argv[1:]
args = DPOConfig(output, max_steps=10, logging_steps=1, bf16=False, use_cpu=not torch.cuda.is_available())
rows = datasets.load_dataset("json", data_files=data, split="train")

trainer = sw.parallel_trainer(DPOTrainer)(model, args=args, train_dataset=rows, layout=sw.Layout(pp=2))  # 2
trainer.train()
trainer.save_model()
