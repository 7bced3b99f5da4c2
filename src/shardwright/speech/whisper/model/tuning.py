"""The language, the task and the timestamps that a model was tuned for, as its configs state them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright.errors import ModelError
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary

_IDS = "forced_decoder_ids"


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
    if _is_copy(generation) and newer.language == "en":
        newer = Tuning(None, newer.task)
    if newer.language is not None or newer.task == "translate":
        return newer
    return Tuning(None, newer.task or older.task) if older.language in (None, "en") else older


def forces_no_timestamps(
    config: Mapping[str, Any], generation: Mapping[str, Any], vocabulary: WhisperVocabulary
) -> bool:
    """Whether `<|notimestamps|>` is among forced ids that are the model's own.

    The stock models force it too, though they time well: the English-only ones everywhere, and the others in their
    config, beside English.
    """
    if generation.get("language") or generation.get("task") or not vocabulary.multilingual:
        return False
    for settings, is_own in ((generation, not _is_copy(generation)), (config, False)):
        forced = _forced(settings, vocabulary)
        is_tuned = forced.task == "translate" or forced.language not in (None, "en")
        if (is_own or is_tuned) and any(token == vocabulary.no_timestamps for _, token in settings.get(_IDS) or ()):
            return True
        if is_tuned or (is_own and forced.language):
            break
    return False


def _is_copy(generation: Mapping[str, Any]) -> bool:
    return bool(generation.get("_from_model_config")) or "model_type" in generation


def _forced(settings: Mapping[str, Any], vocabulary: WhisperVocabulary) -> Tuning:
    pairs = settings.get(_IDS) or ()
    try:
        tokens = [token for _, token in pairs]
    except (TypeError, ValueError):
        raise ModelError(f"The model's forced_decoder_ids must be [position, token] pairs, not {pairs!r}.") from None
    return Tuning(
        next(filter(None, map(vocabulary.language_of, tokens)), None),
        next((task for task, token in vocabulary.tasks.items() if token in tokens), None),
    )
