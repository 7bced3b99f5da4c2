"""One call's options as they apply to a Whisper, and whether to believe a result under them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shardwright.common.cuda import upload
from shardwright.errors import OptionError
from shardwright.speech.model import DecodeContext
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.transcript.segment import Segment
from shardwright.speech.whisper.decoding.filters import suppression_table
from shardwright.speech.whisper.model import Runtime
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.features import SAMPLES_PER_TIMESTAMP, log_mel
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary

BatchKind = tuple[int, bool]
"""The rows of a search, and whether they are beams."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a window decoded to, and the measures that say whether to believe it.

    `logprobs` has one for each token. `ended` says that the model wrote its end token, and `overflowed` that it ran
    out of room but did not loop.
    """

    tokens: list[int]
    logprobs: Sequence[float]
    ended: bool = True
    overflowed: bool = False
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    def text_logprobs(self, vocabulary: WhisperVocabulary) -> list[float]:
        """The log-probabilities of the text tokens alone."""
        return [logprob for token, logprob in zip(self.tokens, self.logprobs, strict=True) if vocabulary.is_text(token)]


class WhisperContext(DecodeContext):
    """One call's options as they apply to one model. In `options`, `task`, `mode` and `timestamps` are settled.

    Attributes:
        expects_punctuation: Text with none is a lapse. A tuned model may have learned to write so.
        heads: The cross-attention heads that follow the speech, as (layer, head).
        suppressed: The tokens that may not come, by phase.
        standing_prompt: The tokens that every window reads first: the hotwords, and an initial prompt that is carried.
        opening_prompt: Those of an initial prompt that is not.
        prefix: The tokens that the recording's text starts with.
        before_prefix: The earlier text of the window that has them.
        max_context: The most tokens of earlier text that a window may read.
        trusted_temperature: Text that was sampled above it is too doubtful to lead the next window.
        second_thoughts: The language, style and word breaks that Whisper gives are checked, and not just taken.
        opening_marks: The punctuation that joins the next word.
        closing_marks: That which joins the last one.
    """

    trusted_temperature = 0.5
    second_thoughts = True
    opening_marks = "\"'“¿([{-"
    closing_marks = "\"'.。,，!！?？:：”)]}、"

    def __init__(self, runtime: Runtime, assets: Assets, options: TranscribeOptions) -> None:
        multilingual = options.multilingual and assets.vocabulary.multilingual
        window_size = runtime.shape.audio_positions * SAMPLES_PER_TIMESTAMP
        super().__init__(assets.settle(options), window_size, multilingual, detects_language=True)
        self.runtime = runtime
        self.vocabulary = assets.vocabulary
        self.expects_punctuation = self.second_thoughts and not assets.is_tuned
        self.heads = assets.alignment_heads
        self.suppressed = suppression_table(self.vocabulary, self.options).to(runtime.device)
        self.max_context = runtime.shape.text_positions // 2 - 1
        hotwords = self._encode("hotwords", options.hotwords, self.max_context)
        prompt = self._encode("initial_prompt", options.initial_prompt, self.max_context - len(hotwords))
        self.standing_prompt = hotwords + prompt if options.carry_initial_prompt else hotwords
        self.opening_prompt = [] if options.carry_initial_prompt else prompt
        self.before_prefix = hotwords + prompt
        self.prefix = self._encode("prefix", options.prefix, self.max_context - len(self.before_prefix))

    @functools.cached_property
    def heads_by_layer(self) -> dict[int, list[int]]:
        """The alignment heads of each layer that has any."""
        return {layer: [head for own, head in self.heads if own == layer] for layer, _ in sorted(self.heads)}

    @functools.cached_property
    def one_pass(self) -> WhisperContext:
        """This context at its cheapest: greedy, with no retry."""
        return self._with(replace(self.options, temperature=0.0, beam_size=1, patience=1.0))

    @functools.cached_property
    def one_token(self) -> WhisperContext:
        """The context for a search that is there for its language alone."""
        return self._with(replace(self.one_pass.options, max_new_tokens=1))

    @property
    def batch_kinds(self) -> set[BatchKind]:
        """The kinds of its searches. Detecting a language takes one row."""
        options = self.options
        kinds = {
            (options.best_of, False) if t else (options.beam_size, options.beam_size > 1) for t in options.temperatures
        }
        return kinds | {(1, False)}

    def _with(self, options: TranscribeOptions) -> WhisperContext:
        other = copy.copy(self)
        other.options = options
        return other

    def _encode(self, name: str, text: str | None, most: int) -> list[int]:
        tokens = self.vocabulary.encode(" " + text.strip()) if text and text.strip() else []
        if len(tokens) > most:
            raise OptionError(f"{name} has {len(tokens)} tokens, and there is room for {most}. Shorten it.")
        return tokens

    def prompt_tail(self, prompt: str) -> str:
        room = max(self.max_context - len(self.standing_prompt), 1)
        while len(tokens := self.vocabulary.encode(" " + prompt)) > room:
            prompt = prompt[max(len(self.vocabulary.decode(tokens[:-room])) - 1, 1) :].lstrip()
        return prompt

    def features(self, samples: np.ndarray) -> Tensor:
        """The log-mel of a window's samples."""
        waveform = upload(torch.from_numpy(samples), self.runtime.encoder_device)
        return log_mel(waveform, self.runtime.shape.mel_bins, 2 * self.runtime.shape.audio_positions)

    def written_language(self, spoken: str | None) -> str:
        """The language of the text for speech in the language `spoken`."""
        return "en" if self.options.task == "translate" else str(spoken)

    def length_cost(self, length: int) -> float:
        """What the log-probability of so many tokens is divided by, to rank them."""
        alpha = self.options.length_penalty
        return max(length, 1) if alpha is None else ((5 + length) / 6) ** alpha

    def is_silence(self, result: Result) -> bool:
        """Whether the model expected no speech, and then wrote nothing that it was sure of."""
        options = self.options
        expected = options.no_speech_threshold is not None and result.no_speech_prob > options.no_speech_threshold
        return expected and (options.logprob_threshold is None or result.avg_logprob < options.logprob_threshold)

    def loops(self, measures: Result | Segment) -> bool:
        """Whether the text repeats itself more than the options allow."""
        most = self.options.compression_ratio_threshold
        return most is not None and (measures.compression_ratio or 0) > most

    def is_doubtful(self, measures: Result | Segment) -> bool:
        """Whether the text loops, or is less likely than the options allow."""
        least = self.options.logprob_threshold
        return self.loops(measures) or (least is not None and (measures.avg_logprob or 0) < least)

    def needs_fallback(self, result: Result) -> bool:
        """Whether a higher temperature should be tried."""
        return self.is_doubtful(result) and not self.is_silence(result)
