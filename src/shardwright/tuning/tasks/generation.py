"""The starting model's tokens, and the generation config that the tuned model needs."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from shardwright.errors import ModelError, OptionError
from shardwright.speech.text.languages import LANGUAGES
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary
from shardwright.store.model_folder import TOKENIZER, ModelFiles
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.pretrained import load_part

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

_LISTED = 12
_STOCK_LATEST_START = 50


def read_tokens(folder: Path, config: PreTrainedConfig, settings: Settings) -> tuple[WhisperVocabulary, dict[str, Any]]:
    """A model's vocabulary and its whole generation config, where a borrowed code has its lender's token."""
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if not (folder / TOKENIZER).exists() and not has_merges:
        raise ModelError(
            f"{settings.model} has no {TOKENIZER}, nor vocab.json with merges.txt, so it cannot "
            "spell a transcript. Add them with the save_pretrained of the model's processor."
        )
    tokenizer = load_part(transformers.WhisperTokenizer, str(folder)).backend_tokenizer.to_str()
    read = functools.partial(json.loads, tokenizer)
    saved = ModelFiles(folder)
    generation = saved.generation()
    if not saved.has_generation_config:  # These settings get saved, so the model's shape must stay out of them.
        known = {*vars(transformers.GenerationConfig()), "forced_decoder_ids"} - {"transformers_version"}
        generation = {key: value for key, value in generation.items() if key in known} | {"_from_model_config": True}
    vocabulary = WhisperVocabulary(read, generation, config.vocab_size)
    generation = _needed_by_generate(vocabulary, config) | {k: v for k, v in generation.items() if v is not None}
    if settings.borrow_language:
        generation["lang_to_id"] = _with_borrowed(generation, vocabulary, settings.borrow_language)
        vocabulary = WhisperVocabulary(read, generation, config.vocab_size)
    return vocabulary, generation


def _needed_by_generate(vocabulary: WhisperVocabulary, config: PreTrainedConfig) -> dict[str, Any]:
    needed = {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), vocabulary.end),
        "decoder_start_token_id": vocabulary.start,
        "no_timestamps_token_id": vocabulary.no_timestamps,
        "prev_sot_token_id": vocabulary.previous,
        "is_multilingual": vocabulary.multilingual,
        "max_length": config.max_target_positions,
    }
    if not vocabulary.multilingual:
        return needed
    languages = {f"<|{code}|>": token for code, token in vocabulary.languages.items()}
    return needed | {"lang_to_id": languages, "task_to_id": vocabulary.tasks}


def _with_borrowed(
    generation: dict[str, Any], vocabulary: WhisperVocabulary, borrowed: Mapping[str, str]
) -> dict[str, int]:
    if not vocabulary.multilingual:
        raise OptionError("--borrow-language needs a model with language tokens. Use one without '.en' in its name.")
    tokens = dict(generation["lang_to_id"])
    for code, lender in borrowed.items():
        token = vocabulary.prompt(vocabulary.language(lender), "transcribe", timestamps=True)[1]
        if (holder := vocabulary.language_of(token)) not in (lender, code):
            raise OptionError(f"This model has lent the token of {lender!r} to {holder!r}. Borrow another.")
        tokens[f"<|{code}|>"] = token
    return tokens


def lift_bans(
    generation: dict[str, Any], config: PreTrainedConfig, vocabulary: WhisperVocabulary, taught: Collection[int]
) -> None:
    """Take the `taught` tokens off the lists of those that the model may not write, and say which they spell."""
    lifted = [token for token in generation.get("suppress_tokens") or () if token in taught]
    if lifted:
        generation["suppress_tokens"] = [token for token in generation["suppress_tokens"] if token not in taught]
    if getattr(config, "suppress_tokens", None):  # Older readers, and converters, look there.
        config.suppress_tokens = [token for token in config.suppress_tokens if token not in taught]
    if spelled := list(dict.fromkeys(vocabulary.decode([t]).strip() for t in lifted if vocabulary.is_text(t))):
        shown = " ".join(spelled[:_LISTED])
        if len(spelled) > _LISTED:
            shown += " ..."
        logger.info("The tuned model may write what the transcripts hold and the starting model may not: %s", shown)


def allow_late_start(generation: dict[str, Any], latest: int) -> None:
    """Let a window's first timestamp be as late as the `latest` that was taught. Stock models allow one second."""
    if latest > (generation.get("max_initial_timestamp_index") or _STOCK_LATEST_START):
        generation["max_initial_timestamp_index"] = latest


def steer(generation: dict[str, Any], languages: Collection[str | None], tasks: Collection[str]) -> None:
    """Make the one language and the one task of the rows the model's defaults. None is a language not stated."""
    language = next(iter(languages)) if len(languages) == 1 else None
    # A token is the only spelling of an added language that `generate` takes.
    generation["language"] = language if language is None or language in LANGUAGES else f"<|{language}|>"
    generation["task"] = next(iter(tasks)) if len(tasks) == 1 else "transcribe"
    generation["forced_decoder_ids"] = None
