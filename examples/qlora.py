r"""QLoRA on chats with TRL, on two processes. Each holds half of the base model, in 4 bits, and never the whole.

torchrun --standalone --nproc-per-node 2 examples/qlora.py HuggingFaceTB/SmolLM2-135M-Instruct \
    examples/text/chats.jsonl out/qlora
"""

import sys

import datasets
import peft
import torch
from trl import SFTConfig, SFTTrainer

import shardwright as sw

model, data, output = sys.argv[1:]
args = SFTConfig(
    output,
    max_steps=6,
    learning_rate=5e-4,
    per_device_train_batch_size=2,
    max_length=64,
    logging_steps=1,
    gradient_checkpointing=False,
    bf16=False,
    use_cpu=not torch.cuda.is_available(),
)
trainer = sw.parallel_trainer(SFTTrainer)(
    model,
    args=args,
    train_dataset=datasets.load_dataset("json", data_files=data, split="train"),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    layout=sw.Layout(dp=2),
    options=sw.Options(frozen_dtype="nf4"),
)
trainer.train()
trainer.save_model()
