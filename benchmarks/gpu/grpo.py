"""GRPO with LoRA and a reference on one GPU beside TRL's own trainer, on random weights of a real shape.

    python benchmarks/gpu/grpo.py llama-1b

Both sides first train on fixed completions, where their gradients must agree, and then sample the same number of
tokens. They have fp32 weights, bf16 products and no recomputation.
"""

from __future__ import annotations

import gc
import tempfile
from typing import Any

import common
import datasets
import peft
import transformers
import trl
from common import ON_GPU, report
from training import LLAMAS

import shardwright as sw
from tests.parallel.hf_trainer.runs import tokenizer

ROWS = 16
NEW_TOKENS = 128 if ON_GPU else 4


def reward(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    return [sum(ids) % 7 for ids in completion_ids]


def fixed(prompts: list[str], trainer: Any) -> dict[str, object]:
    completions = [[2 + (row + 3) * place % 200 for place in range(NEW_TOKENS)] for row in range(len(prompts))]
    return {"prompt_ids": tokenizer()(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}


def train(kind: Any, name: str, steps: int, **given: object) -> list[dict[str, float]]:
    """What was logged at each step."""
    gc.collect()
    rows = datasets.Dataset.from_dict({"prompt": [f"w{number} " * 32 for number in range(2, 50)]})
    args = trl.GRPOConfig(
        name,
        use_cpu=not ON_GPU,
        bf16=True,
        gradient_checkpointing=False,
        beta=0.04,
        max_steps=steps,
        logging_steps=1,
        per_device_train_batch_size=ROWS,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        save_strategy="no",
        disable_tqdm=True,
        model_init_kwargs={"device_map": None},
    )
    trainer = kind(name, reward, args, rows, peft_config=peft.LoraConfig(target_modules="all-linear"), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer.state.log_history[:steps]


def main() -> None:
    arguments = common.parser(__doc__, ["llama-1b", "smoke"]).parse_args()
    sizes, _ = LLAMAS["smoke-llama" if arguments.size == "smoke" else arguments.size]
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    sides = {"stock": trl.GRPOTrainer, "ours": sw.parallel_trainer(trl.GRPOTrainer)}
    title = f"{arguments.size} GRPO"
    with tempfile.TemporaryDirectory() as name:
        common.random_model(transformers.LlamaForCausalLM, config).save_pretrained(name)
        tokenizer().save_pretrained(name)
        norms = {side: train(kind, name, 1, rollout_func=fixed)[0]["grad_norm"] for side, kind in sides.items()}
        error = abs(norms["ours"] / norms["stock"] - 1)
        assert error < 0.02, norms
        report(f"{title}, the gradient's norm against stock", f"{error:.2%} apart")
        times: dict[str, list[float]] = {side: [] for side in sides}
        for side in [*sides] * 2:
            times[side] += [entry["step_time"] for entry in train(sides[side], name, arguments.rounds + 1)[1:]]
    ratio = min(times["stock"]) / min(times["ours"])
    report(f"{title}, a step against stock", f"{ratio:.2f}x", "1x", ratio >= 1)


if __name__ == "__main__":
    main()
