"""`WhisperEngine`: what only a Whisper can do, beside all that `SpeechEngine` does."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import Unpack

from shardwright.common.validation import from_keywords
from shardwright.errors import DataError, ModelError
from shardwright.speech.engine import families
from shardwright.speech.engine.engine import Languages, SpeechEngine, check_batch_size
from shardwright.speech.engine.request import Task
from shardwright.speech.options import (
    RuntimeKeywords,
    SearchKeywords,
    TranscribeOptions,
)
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.family import Whisper
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from shardwright.speech.whisper.model.assets import Assets
from shardwright.store.model_folder import model_type

if TYPE_CHECKING:
    from transformers import PreTrainedModel, WhisperPreTrainedModel, WhisperProcessor


class WhisperEngine(SpeechEngine):
    """Fast transcription with a Whisper model.

    Args:
        model: A `WhisperForConditionalGeneration`. Its weights are copied, and it is left as it is.
        processor: Its `WhisperProcessor`.
        batch_size: The most windows decoded together. None is an export's own, else 8 on a CPU and 16 on a GPU.
        options: `device`, `dtype`, `quantize`, `compile` and the other keywords of `from_pretrained`. Here the
            weights are quantised only if `quantize` asks for it.
    """

    model: Whisper

    def __init__(
        self,
        model: PreTrainedModel,
        processor: WhisperProcessor,
        *,
        batch_size: int | None = None,
        **options: Unpack[RuntimeKeywords],
    ) -> None:
        check_batch_size(batch_size)
        runtime = Runtime.from_model(model, from_keywords(RuntimeOptions, options))
        super().__init__(Whisper(runtime, Assets.from_objects(model, processor)), batch_size=batch_size)

    @staticmethod
    def _load_model(source: str | Path, folder: Path, options: RuntimeOptions) -> Whisper:
        if not families.is_whisper(folder):
            raise ModelError(
                f"{source} is a {model_type(folder)!r} model, and WhisperEngine and export are for Whisper alone. "
                "SpeechEngine.from_pretrained and the other commands take any speech recogniser."
            )
        return Whisper.load(source, options)

    def generate(
        self, input_features: Tensor, language: Languages = None, **options: Unpack[SearchKeywords]
    ) -> list[list[int]]:
        """The tokens of each window, without the prompt and the end token, as `transformers`' `generate` gives.

        Args:
            input_features: Log-mel windows from the model's processor, `[windows, mel_bins, 3000]`.
            language: One for all, or one for each window, as in `transcribe`.
            options: The search options of `transcribe`. Here the defaults are no timestamps and no retries.
        """
        from_keywords(TranscribeOptions, options, list(SearchKeywords.__annotations__))
        context = self.model.context({"timestamps": False, "temperature": 0.0, **options})
        if isinstance(input_features, Mapping):
            raise DataError("generate takes the features alone. Pass the .input_features of the processor's output.")
        features = torch.as_tensor(input_features)
        features = features[None] if features.dim() == 2 else features
        searches = [
            Search(
                context=context,
                features=functools.partial(window.detach().to, self.model.runtime.encoder_device),
                language=code,
                previous=context.standing_prompt + context.opening_prompt,
            )
            for window, code in self._with_languages(features, language)
        ]
        if not searches:
            return []
        self.model.runtime.check_features(features)
        results = self.submit(Task(*(search.run() for search in searches))).result()
        return [result.tokens for result, _ in results]

    def export(self, folder: str | os.PathLike[str], *, batch_size: int = 1, max_length: int | None = None) -> None:
        """Write a self-contained folder that `from_pretrained` loads offline, with no compiler.

        Args:
            folder: Where to write it.
            batch_size: The windows that it decodes together.
            max_length: Its longest sequence, prompt included. None is the model's.
        """
        # It imports torch's tracer, which takes seconds.
        from shardwright.speech.whisper.model.export import write_export

        write_export(self.model.runtime, Path(folder), batch_size, max_length, self.model.assets.save)

    def as_transformers(self) -> WhisperPreTrainedModel:
        """This engine as a model for `transformers`' own `generate` and speech pipeline. It shares the weights."""
        from shardwright.speech.whisper.hf_adapter import WhisperForConditionalGeneration

        return WhisperForConditionalGeneration(self.model.runtime, self.model.assets)
