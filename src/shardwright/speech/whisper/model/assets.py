"""What a checkpoint holds beside its weights, and what that says about how to decode with it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.errors import ModelError, OptionError
from shardwright.speech.options import TranscribeOptions, WhisperTask
from shardwright.speech.whisper.model.tokenizer_folder import find_tokenizer, tokenizer_reader
from shardwright.speech.whisper.model.tuning import Tuning, forces_no_timestamps, tuned_for
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP, WhisperVocabulary
from shardwright.store.model_folder import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedModel, WhisperProcessor

_TURBO = {"d_model": 1280, "encoder_layers": 32, "decoder_layers": 4}


@dataclasses.dataclass(frozen=True)
class Assets:
    """A model's config, generation config and tokens.

    Attributes:
        save: Writes the configs and the processor to a folder.
    """

    config: dict[str, Any]
    generation: dict[str, Any]
    vocabulary: WhisperVocabulary
    save: Callable[[Path], None]

    @classmethod
    def from_files(cls, files: ModelFiles) -> Assets:
        """Read what `save_pretrained` wrote."""
        config = files.config()
        generation = files.generation()
        folder = find_tokenizer(files, config, generation)
        vocabulary = WhisperVocabulary(tokenizer_reader(folder), generation, config["vocab_size"])
        return cls(config, generation, vocabulary, functools.partial(files.save, tokenizer_folder=folder))

    @classmethod
    def from_objects(cls, model: PreTrainedModel, processor: WhisperProcessor) -> Assets:
        """Take the assets from a live model and its processor, as they are now."""
        backend = getattr(getattr(processor, "tokenizer", processor), "backend_tokenizer", None)
        if backend is None:
            raise ModelError(f"The engine needs the model's WhisperProcessor, not a {type(processor).__name__}.")
        config, generation = copy.deepcopy((model.config, getattr(model, "generation_config", model.config)))

        def save(folder: Path) -> None:
            for part in (config, generation, processor):
                part.save_pretrained(folder)

        vocabulary = WhisperVocabulary(
            functools.partial(json.loads, backend.to_str()), generation.to_dict(), config.vocab_size
        )
        return cls(config.to_dict(), generation.to_dict(), vocabulary, save)

    @property
    def alignment_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that follow the speech. If the model names none, all of its later half."""
        layers = self.config["decoder_layers"]
        heads = self.config["decoder_attention_heads"]
        named = [(layer, head) for layer, head in self.generation.get("alignment_heads") or ()]
        if named and all(layer < layers and head < heads for layer, head in named):  # Distilled models copy the list.
            return named
        return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]

    @functools.cached_property
    def _tuned_for(self) -> Tuning:
        return tuned_for(self.config, self.generation, self.vocabulary)

    @property
    def is_tuned(self) -> bool:
        """Whether its configs show that it was tuned."""
        return bool(self._tuned_for.language or self.generation.get("trained_without_timestamps") or self.defaults)

    def language(self, given: str | None) -> str | None:
        """The code of the `given` language, else of the one that the model was tuned for. None means: detect it."""
        name = None if given == "auto" else given or self._tuned_for.language
        name = name or (None if self.vocabulary.multilingual else "en")
        return None if name is None else self.vocabulary.language(name)

    def task(self, given: WhisperTask | None) -> WhisperTask:
        """The `given` task, else the one that the model was tuned for."""
        return given or ("translate" if self._tuned_for.task == "translate" else "transcribe")

    @property
    def can_translate(self) -> bool:
        """Whether it was trained or tuned to translate."""
        is_turbo = all(self.config[key] == value for key, value in _TURBO.items())
        return self.task(None) == "translate" or (self.vocabulary.multilingual and not is_turbo)

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that this model has its own defaults for.

        A model that learned subtitles may start a window's text late.
        """
        latest = min((self.generation.get("max_initial_timestamp_index") or 0) * SECONDS_PER_TIMESTAMP, 30)
        return {"max_initial_timestamp": latest} if latest > (TranscribeOptions.max_initial_timestamp or 0) else {}

    def settle(self, options: TranscribeOptions) -> TranscribeOptions:
        """`options` with this model's `task`, `timestamps` and `mode` where open. Refuses what it cannot do."""
        if options.task == "translate" and not self.can_translate:
            model = "large-v3-turbo" if self.vocabulary.multilingual else "an English-only model"
            raise OptionError(
                f"task='translate' does not work with {model}, which was not trained for it. "
                "Use openai/whisper-large-v3 or openai/whisper-medium."
            )
        timestamps = options.timestamps
        has_timestamps = self.vocabulary.is_timestamp(self.vocabulary.first_timestamp)
        if timestamps is None:
            forced = forces_no_timestamps(self.config, self.generation, self.vocabulary)
            timestamps = has_timestamps and not self.generation.get("trained_without_timestamps", forced)
        if timestamps and not has_timestamps:
            raise OptionError(
                "timestamps=True does not work with this model, whose added tokens took the timestamps' ids. "
                "Use word_timestamps for times."
            )
        mode = options.mode or ("lanes" if timestamps else "chunked")
        return dataclasses.replace(options, task=self.task(options.task), timestamps=timestamps, mode=mode)
