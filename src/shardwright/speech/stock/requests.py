"""Asking a stock model for a transcription. What it can be told is read from the signatures of its own functions."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from shardwright.errors import OptionError
from shardwright.speech.audio.arrays import at_rate
from shardwright.speech.recognizer.protocol import Utterance
from shardwright.speech.text.languages import language_code
from shardwright.speech.text.phrases import split_phrases

_SPOKEN = ("source_language", "language")


class Requests:
    """Turns an utterance into the keywords of a model's `forward` or `generate`.

    Attributes:
        honours: The fields of `TranscribeOptions` that reach the model this way.
        needs_language: With none given, the model would assume one.
        languages: Those that the model's own files limit it to, if they do.
    """

    def __init__(self, processor: Any, model: Any, name: str) -> None:
        self._name = name
        self._device = model.device
        self._dtype = model.dtype
        self._rate = processor.feature_extractor.sampling_rate
        self._has_template = hasattr(processor, "apply_transcription_request")
        self._process = processor.apply_transcription_request if self._has_template else processor
        parameters = inspect.signature(self._process).parameters
        self._parameters = {key: each for key, each in parameters.items() if each.kind != each.VAR_KEYWORD}
        self._spoken = next((key for key in _SPOKEN if key in self._parameters), None)
        # A model that only translates transcribes when it is told to write the language that is spoken.
        self._targets = _by_code(getattr(getattr(model, "generation_config", None), "text_decoder_lang_to_code_id", ()))
        # A tokenizer with a vocabulary for each language has loaded one, and so has its model.
        loaded = getattr(processor.tokenizer, "target_lang", None)
        self.languages = frozenset(self._targets or (_by_code([loaded]) if loaded else ())) or None
        self.needs_language = bool(self._targets) or (self._spoken is not None and not self._detects(self._spoken))
        self.honours: frozenset[str] = frozenset()
        if "target_language" in self._parameters or self._targets:
            self.honours |= {"task"}
        if "keywords" in self._parameters:
            self.honours |= {"hotwords"}
        if "prompt" in self._parameters and self._spoken:  # In the others, a prompt replaces the order to transcribe.
            self.honours |= {"initial_prompt", "carry_initial_prompt", "hotwords"}

    def _detects(self, key: str) -> bool:
        parameter = self._parameters[key]
        is_optional = parameter.default is parameter.empty and "None" in str(parameter.annotation)
        return is_optional or parameter.default in (None, "auto")

    def inputs(self, utterance: Utterance) -> dict[str, Any]:
        """The keywords for one utterance, as a batch of one."""
        try:
            made = self._process(audio=[at_rate(utterance.samples, self._rate)], **self._keywords(utterance))
        except ValueError as error:
            if "language" not in str(error).lower():
                raise
            raise OptionError(f"{self._name} does not have the language {utterance.language!r}. {error}") from error
        inputs = {key: self._placed(value) for key, value in made.items()}
        if self._targets:
            inputs["tgt_lang"] = self._targets[
                "en" if utterance.options.task == "translate" else str(utterance.language)
            ]
        return inputs

    def _keywords(self, utterance: Utterance) -> dict[str, Any]:
        options = utterance.options
        hotwords = (options.hotwords or "").strip()
        prompts = [options.initial_prompt, None if "keywords" in self._parameters else hotwords]
        offered = {
            "target_language": "en" if options.task == "translate" else None,
            "keywords": split_phrases(hotwords),
            "prompt": " ".join(filter(None, prompts)),
            "model_id": self._name,
            "format": ["wav"],
            "sampling_rate": self._rate,
        }
        keywords: dict[str, Any] = {key: value for key, value in offered.items() if value and key in self._parameters}
        if self._spoken and (utterance.language or self._parameters[self._spoken].default != "auto"):
            keywords[self._spoken] = utterance.language
        if not self._has_template:
            keywords["sampling_rate"] = self._rate
        return keywords | {"return_tensors": "pt"}

    def _placed(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else value.dtype)


def _by_code(spellings: Mapping[str, object] | list[str] | tuple[()]) -> dict[str, str]:
    """A model's own spelling of each language, by our code. Of two spellings, the shorter is kept."""
    found = {}
    for spelling in sorted(spellings, key=len, reverse=True):
        code = spelling
        with contextlib.suppress(OptionError):
            code = language_code(spelling)
        found[code] = spelling
    return found
