"""Rewrite a Hugging Face model, by a short policy, to train across many devices or to run fast on one."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardwright.errors import (
    AudioError as AudioError,
    DataError as DataError,
    JobError as JobError,
    ModelError as ModelError,
    OptionError as OptionError,
    PolicyError as PolicyError,
    ShardwrightError as ShardwrightError,
    StorageError as StorageError,
)
from shardwright.parallel.families.registry import register_policy as register_policy
from shardwright.parallel.layout import Layout as Layout, Options as Options
from shardwright.parallel.policy import (
    Attention as Attention,
    Experts as Experts,
    Loss as Loss,
    Mlp as Mlp,
    Padding as Padding,
    Policy as Policy,
    ReplaceAttribute as ReplaceAttribute,
    ReplaceMethod as ReplaceMethod,
    ReplaceModule as ReplaceModule,
    ReplaceParameter as ReplaceParameter,
    RmsNorm as RmsNorm,
    RouterLoss as RouterLoss,
    Stack as Stack,
    Term as Term,
    Vocabulary as Vocabulary,
)
from shardwright.speech.notice import Notice as Notice

if TYPE_CHECKING:
    from shardwright.parallel.api.functions import (
        accelerate as accelerate,
        parallelize as parallelize,
        plan as plan,
        restore as restore,
    )
    from shardwright.parallel.api.model import ParallelModel as ParallelModel
    from shardwright.parallel.autolayout.search import choose_layout as choose_layout
    from shardwright.parallel.hf_trainer.subclass import parallel_trainer as parallel_trainer
    from shardwright.parallel.rewrite.plan import Plan as Plan
    from shardwright.speech.engine.engine import SpeechEngine as SpeechEngine
    from shardwright.speech.engine.whisper import WhisperEngine as WhisperEngine
    from shardwright.speech.transcript.transcript import (
        Segment as Segment,
        Transcript as Transcript,
        Turn as Turn,
        Word as Word,
    )
    from shardwright.tuning.run.api import finetune as finetune

__version__ = "0.3.0"

# Imported on first use, so that `import shardwright` and `--help` load neither torch nor transformers.
_LAZY = {
    "parallel.autolayout.search": ["choose_layout"],
    "speech.engine.engine": ["SpeechEngine"],
    "speech.engine.whisper": ["WhisperEngine"],
    "speech.transcript.transcript": ["Segment", "Transcript", "Turn", "Word"],
    "parallel.rewrite.plan": ["Plan"],
    "parallel.hf_trainer.subclass": ["parallel_trainer"],
    "parallel.api.functions": ["accelerate", "parallelize", "plan", "restore"],
    "parallel.api.model": ["ParallelModel"],
    "tuning.run.api": ["finetune"],
}

_EAGER = [name for name, value in globals().items() if getattr(value, "__module__", "").startswith("shardwright.")]
__all__ = sorted(_EAGER + [name for names in _LAZY.values() for name in names])


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"shardwright.{module}"), name)
    raise AttributeError(f"module 'shardwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
