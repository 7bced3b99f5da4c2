"""Reinforcement learning with TRL's GRPO, on two processes: a model learns to answer sums rightly and briefly.

The two marked lines differ from the stock script.

torchrun --standalone --nproc-per-node 2 examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct out/grpo
"""

import re
import sys

import datasets
import peft
import torch
from trl import GRPOConfig, GRPOTrainer

import shardwright as sw  # 1


def right(completions: list, answer: list[str], **kwargs: object) -> list[float]:
    """The last number in the reply is the sum."""
    numbers = [re.findall(r"\d+", reply[0]["content"]) for reply in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


def short(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """Each token costs a little."""
    return [1 - len(ids) / 12 for ids in completion_ids]


def question(a: int, b: int) -> dict:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return {"prompt": chat, "answer": str(a + b)}


model, output = sys.argv[1:]
args = GRPOConfig(
    output,
    max_steps=20,
    learning_rate=5e-4,
    per_device_train_batch_size=8,
    max_completion_length=12,
    logging_steps=2,
    gradient_checkpointing=False,
    bf16=False,
    use_cpu=not torch.cuda.is_available(),
)
rows = datasets.Dataset.from_list([question(a, b) for a in range(1, 8) for b in range(1, 8)])
given = dict(
    args=args, train_dataset=rows, peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
)

trainer = sw.parallel_trainer(GRPOTrainer)(model, [right, short], **given, layout=sw.Layout(dp=2))  # 2
trainer.train()
trainer.save_model()
