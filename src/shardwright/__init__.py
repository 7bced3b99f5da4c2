"""Rewrite a Hugging Face model, by a short policy, to train across many devices or to run fast on one."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardwright.errors import (
    AudioError,
    DataError,
    JobError,
    ModelError,
    OptionError,
    PolicyError,
    ShardwrightError,
    StorageError,
)
from shardwright.parallel.families.registry import register_policy
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import (
    Attention,
    Experts,
    Loss,
    Mlp,
    Padding,
    Policy,
    ReplaceAttribute,
    ReplaceMethod,
    ReplaceModule,
    ReplaceParameter,
    RmsNorm,
    RouterLoss,
    Stack,
    Term,
    Vocabulary,
)

if TYPE_CHECKING:
    from shardwright.parallel.api.functions import accelerate, parallelize, plan, restore
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.autolayout.search import choose_layout
    from shardwright.parallel.hf_trainer.subclass import parallel_trainer
    from shardwright.parallel.rewrite.plan import Plan
    from shardwright.speech.engine.engine import SpeechEngine
    from shardwright.speech.engine.whisper import WhisperEngine
    from shardwright.speech.transcript.transcript import Segment, Transcript, Word

__version__ = "0.2.0"

# Imported on first use, so that `import shardwright` and `--help` load neither torch nor transformers.
_LAZY = {
    "parallel.autolayout.search": ["choose_layout"],
    "speech.engine.engine": ["SpeechEngine"],
    "speech.engine.whisper": ["WhisperEngine"],
    "speech.transcript.transcript": ["Segment", "Transcript", "Word"],
    "parallel.rewrite.plan": ["Plan"],
    "parallel.hf_trainer.subclass": ["parallel_trainer"],
    "parallel.api.functions": ["accelerate", "parallelize", "plan", "restore"],
    "parallel.api.model": ["ParallelModel"],
}

__all__ = [
    "Attention",
    "AudioError",
    "DataError",
    "Experts",
    "JobError",
    "Layout",
    "Loss",
    "Mlp",
    "ModelError",
    "OptionError",
    "Options",
    "Padding",
    "ParallelModel",
    "Plan",
    "Policy",
    "PolicyError",
    "ReplaceAttribute",
    "ReplaceMethod",
    "ReplaceModule",
    "ReplaceParameter",
    "RmsNorm",
    "RouterLoss",
    "Segment",
    "ShardwrightError",
    "SpeechEngine",
    "Stack",
    "StorageError",
    "Term",
    "Transcript",
    "Vocabulary",
    "WhisperEngine",
    "Word",
    "accelerate",
    "choose_layout",
    "parallel_trainer",
    "parallelize",
    "plan",
    "register_policy",
    "restore",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"shardwright.{module}"), name)
    raise AttributeError(f"module 'shardwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
