"""Which family runs a saved model. A family is imported only when one of its models is loaded."""

from __future__ import annotations

import logging
import pkgutil
from pathlib import Path
from typing import Any

from shardwright.speech.options import RuntimeOptions
from shardwright.speech.recognizer.family import Recognizer
from shardwright.speech.recognizer.protocol import Untuned
from shardwright.speech.recognizer.refusals import check_runtime_options
from shardwright.store import model_folder

logger = logging.getLogger(__name__)

_WHISPER = "shardwright.speech.engine.whisper:WhisperEngine"
# Each of these gives a `Network` when it is called with a folder, a name and options. The table is by `model_type`.
_STOCK = "shardwright.speech.stock.network:load"
_TUNED = dict.fromkeys(
    ("parakeet_tdt", "parakeet_rnnt", "parakeet_ctc", "granite_speech5_ctc"),
    "shardwright.speech.conformer.network:Conformer",
)


def is_whisper(folder: Path) -> bool:
    """Whether `folder` is for Whisper's loader. Only that reads exports, adapters and training checkpoints."""
    if model_folder.first_with([folder], [model_folder.MANIFEST, model_folder.ADAPTER_CONFIG]):
        return True
    return model_folder.is_training_checkpoint(folder) or model_folder.model_type(folder) in (None, "whisper")


def whisper_engine() -> Any:
    """The class of a Whisper's engine."""
    return pkgutil.resolve_name(_WHISPER)


def load_recognizer(folder: Path, name: str, options: RuntimeOptions) -> Recognizer:
    """Load a model that is no Whisper: on its tuned path if it has one, and else as `transformers` builds it."""
    check_runtime_options(options, name)
    model_folder.require_checkpoint(folder, name)
    if tuned := _TUNED.get(str(model_folder.model_type(folder))):
        try:
            return Recognizer(pkgutil.resolve_name(tuned)(folder, name, options))
        except Untuned as reason:
            logger.warning("%s runs on the general path, which is slower: %s", name, reason)
    return Recognizer(pkgutil.resolve_name(_STOCK)(folder, name, options))
