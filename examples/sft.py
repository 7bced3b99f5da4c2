r"""Supervised fine-tuning on chats with TRL, on two processes. The two marked lines differ from the stock script.

torchrun --standalone --nproc-per-node 2 examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct \
    examples/text/chats.jsonl out/sft
"""

import sys

import datasets
import torch
from trl import SFTConfig, SFTTrainer

import shardwright as sw  # 1

model, data, output = sys.argv[1:]
args = SFTConfig(output, max_steps=10, logging_steps=1, bf16=False, use_cpu=not torch.cuda.is_available())
rows = datasets.load_dataset("json", data_files=data, split="train")

trainer = sw.parallel_trainer(SFTTrainer)(model, args=args, train_dataset=rows, layout=sw.Layout(tp=2))  # 2
trainer.train()
trainer.save_model()
