"""The language and the task that a model was tuned for, as its configs state them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright.errors import ModelError
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary


class Tuning(NamedTuple):
    """A model's own language and task. Each is None if the model leaves it open."""

    language: str | None = None
    task: str | None = None


def tuned_for(config: Mapping[str, Any], generation: Mapping[str, Any], vocabulary: WhisperVocabulary) -> Tuning:
    """The model's `language` and `task`. As in `generate`, only a model that names neither has its forced ids read."""
    named = Tuning(generation.get("language"), generation.get("task"))
    if any(named) or not vocabulary.multilingual:
        return named
    newer = _forced(generation, vocabulary)
    older = _forced(config, vocabulary)
    # The stock multilingual models name English in their config, and most tuned ones inherit it, so there it says
    # nothing. Nor does it in a generation config that is only a copy of that.
    is_copy = generation.get("_from_model_config") or "model_type" in generation
    if is_copy and newer.language == "en":
        newer = Tuning(None, newer.task)
    if newer.language is not None or newer.task == "translate":
        return newer
    return Tuning(None, newer.task or older.task) if older.language in (None, "en") else older


def _forced(settings: Mapping[str, Any], vocabulary: WhisperVocabulary) -> Tuning:
    pairs = settings.get("forced_decoder_ids") or ()
    try:
        tokens = [token for _, token in pairs]
    except (TypeError, ValueError):
        raise ModelError(f"The model's forced_decoder_ids must be [position, token] pairs, not {pairs!r}.") from None
    return Tuning(
        next(filter(None, map(vocabulary.language_of, tokens)), None),
        next((task for task, token in vocabulary.tasks.items() if token in tokens), None),
    )
