"""What the fork server imports once, so that each rank starts in a fraction of a second."""

import gc
import importlib

for module in (
    "pytest",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "peft",
    "transformers.trainer_seq2seq",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "trl.trainer.sft_trainer",
    "shardwright.parallel.hf_trainer.subclass",
    "shardwright.parallel.api.functions",
    "shardwright.parallel.autolayout.search",
    "shardwright.parallel.derive.policy",
    "shardwright.speech.engine.engine",
    "tests.parity",
    "tests.tuning.small",
    "transformers.models.auto.modeling_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("whisper", "bert", "gpt2", "llama", "t5")),
):
    importlib.import_module(module)
gc.freeze()  # Or each rank's first collection would walk, and so copy, all that was imported.
gc.set_threshold(20_000)
