"""One window's search: what it is asked, what it found, and whether to believe that."""

from __future__ import annotations

import copy
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from shardwright.common.cuda import upload
from shardwright.errors import ModelError, OptionError
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.whisper.decoding.decoders import Hypothesis
from shardwright.speech.whisper.decoding.filters import suppression_table
from shardwright.speech.whisper.decoding.state import START, TEXT, SearchState
from shardwright.speech.whisper.model import Encoded, Runtime
from shardwright.speech.whisper.model.assets import Assets
from shardwright.speech.whisper.model.features import HOP, log_mel

_WINDOW_TOKENS = 224

Probabilities = dict[str, float]
"""Of each language, by its code."""

Reread = Callable[[list[int], Sequence[tuple[int, int]]], tuple[Tensor, Tensor]]
"""Reads tokens against a window that is still in its slot. Gives their logits, and the scores of some heads."""

OnResult = Callable[["Search", "Result", Reread], None]
"""Is given its search, since a callback that held it would keep the window's memory until a full collection."""


def likeliest(probabilities: Probabilities) -> str:
    """The code with the highest."""
    return max(probabilities, key=probabilities.__getitem__)


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a window decoded to, and the measures that say whether to believe it.

    `ended` says that the model wrote its end token, and `overflowed` that it ran out of room with sound text instead.
    """

    tokens: list[int]
    ended: bool = True
    overflowed: bool = False
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Rules:
    """One call's options as they apply to one model. In `options`, `task`, `mode` and `timestamps` are settled.

    Attributes:
        multilingual: Each phrase has its language detected.
        heads: The cross-attention heads that follow the speech, as (layer, head).
        window_size: The most samples in a window.
        suppressed: The tokens that may not come, by phase.
        standing_prompt: The tokens that every window reads first: the hotwords, and an initial prompt that is carried.
        opening_prompt: Those of an initial prompt that is not.
        max_context: The most tokens of earlier text that a window may read.
        trusted_temperature: Text that was sampled above it is too doubtful to lead the next window.
        opening_marks: The punctuation that joins the next word.
        closing_marks: That which joins the last one.
    """

    trusted_temperature = 0.5
    opening_marks = "\"'“¿([{-"
    closing_marks = "\"'.。,，!！?？:：”)]}、"

    def __init__(self, runtime: Runtime, assets: Assets, options: TranscribeOptions) -> None:
        self.runtime = runtime
        self.vocabulary = assets.vocabulary
        self.options = assets.settle(options)
        self.multilingual = options.multilingual and self.vocabulary.multilingual
        self.heads = assets.alignment_heads
        self.window_size = 2 * runtime.shape.audio_positions * HOP
        self.suppressed = suppression_table(self.vocabulary, self.options).to(runtime.device)
        self.max_context = runtime.shape.text_positions // 2 - 1
        hotwords = self._encode("hotwords", options.hotwords, self.max_context)
        prompt = self._encode("initial_prompt", options.initial_prompt, self.max_context - len(hotwords))
        self.standing_prompt = hotwords + prompt if options.carry_initial_prompt else hotwords
        self.opening_prompt = [] if options.carry_initial_prompt else prompt

    @functools.cached_property
    def one_pass(self) -> Rules:
        """These rules at their cheapest: greedy, with no retry."""
        return self._with(replace(self.options, temperature=0.0, beam_size=1, patience=1.0))

    @functools.cached_property
    def one_token(self) -> Rules:
        """For a search that is there for its language alone."""
        return self._with(replace(self.one_pass.options, max_new_tokens=1))

    @property
    def batch_kinds(self) -> set[tuple[int, bool]]:
        """The widths of its searches, each with whether they have beams. Detecting a language takes one row."""
        options = self.options
        kinds = {
            (options.best_of, False) if t else (options.beam_size, options.beam_size > 1) for t in options.temperatures
        }
        return kinds | {(1, False)}

    def _with(self, options: TranscribeOptions) -> Rules:
        other = copy.copy(self)
        other.options = options
        return other

    def _encode(self, name: str, text: str | None, most: int) -> list[int]:
        tokens = self.vocabulary.encode(" " + text.strip()) if text and text.strip() else []
        if len(tokens) > most:
            raise OptionError(f"{name} has {len(tokens)} tokens, and there is room for {most}. Shorten it.")
        return tokens

    def features(self, samples: np.ndarray) -> Tensor:
        """The log-mel of a window's samples."""
        waveform = upload(torch.from_numpy(samples), self.runtime.encoder_device)
        return log_mel(waveform, self.runtime.shape.mel_bins, 2 * self.runtime.shape.audio_positions)

    def length_cost(self, length: int) -> float:
        """What the log-probability of so many tokens is divided by, to rank them."""
        alpha = self.options.length_penalty
        return max(length, 1) if alpha is None else ((5 + length) / 6) ** alpha

    def is_silence(self, result: Result) -> bool:
        """Whether the model expected no speech, and then wrote nothing that it was sure of."""
        options = self.options
        expected = options.no_speech_threshold is not None and result.no_speech_prob > options.no_speech_threshold
        return expected and (options.logprob_threshold is None or result.avg_logprob < options.logprob_threshold)

    def needs_fallback(self, result: Result) -> bool:
        """Whether the text is so repetitive or unlikely that a higher temperature should be tried."""
        ratio = self.options.compression_ratio_threshold
        logprob = self.options.logprob_threshold
        repetitive = ratio is not None and result.compression_ratio > ratio
        unlikely = logprob is not None and result.avg_logprob < logprob
        return (repetitive or unlikely) and not self.is_silence(result)


@dataclass(eq=False, kw_only=True)
class Search:
    """A window on its way through the scheduler.

    Attributes:
        features: Makes its log-mel `[mel_bins, frames]`, when its turn comes.
        on_result: Called with the result of its last attempt.
        language: Its code. If it is None, it is detected and `on_language` gets the probabilities.
        context: The earlier text that it reads.
        prefix: The text that it must start with, which its result leaves out. Only without timestamps.
        token_limit: The most that it writes, if the options allow more.
        seed: Its random draws follow from this, so they do not depend on the rest of the batch.
        min_end_timestamp: As `TimestampRules` takes it.
        attempt: Which of the temperatures is next.
        encoded: Kept between attempts.
    """

    rules: Rules
    features: Callable[[], Tensor]
    on_result: OnResult
    language: str | None = None
    on_language: Callable[[Probabilities], None] = lambda probabilities: None
    context: list[int] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)
    token_limit: int | None = None
    seed: int = 0
    min_end_timestamp: int | None = None
    attempt: int = 0
    encoded: Encoded | None = None

    @property
    def temperature(self) -> float:
        """Of this attempt."""
        return float(self.rules.options.temperatures[self.attempt])

    @property
    def width(self) -> int:
        """Its rows in this attempt: beams, or samples."""
        return self.rules.options.best_of if self.temperature else self.rules.options.beam_size

    @property
    def uses_beams(self) -> bool:
        """Whether this attempt is a beam search."""
        return self.width > 1 and not self.temperature

    @property
    def prompt(self) -> list[int]:
        """What the decoder reads first, once the language is known."""
        options = self.rules.options
        settings = (str(self.language), str(options.task), bool(options.timestamps))
        return self.rules.vocabulary.prompt(*settings, self.context) + self.prefix

    @property
    def max_tokens(self) -> int:
        """The most that it may write."""
        room = self.rules.runtime.shape.text_positions - len(self.prompt)
        return min(self.rules.options.max_new_tokens or _WINDOW_TOKENS, self.token_limit or room, room)

    def begin(self, state: SearchState) -> None:
        """Put this attempt's options into one slot's `state`, and clear its progress."""
        options = self.rules.options
        steps = state.history.shape[1]
        state.suppressed.copy_(self.rules.suppressed)
        state.timestamps.fill_(bool(options.timestamps))
        state.min_end_timestamp.fill_(-1 if self.min_end_timestamp is None else self.min_end_timestamp)
        state.repetition_penalty.fill_(options.repetition_penalty)
        state.ngram_prefix.fill_(min(options.no_repeat_ngram_size or steps, steps) - 1)
        state.temperature.fill_(self.temperature)
        if self.temperature:
            draws = np.random.default_rng((options.seed, self.attempt, self.seed)).random((steps, self.width))
            state.draws.copy_(torch.from_numpy(draws).T)
        state.max_tokens.fill_(self.max_tokens)
        state.max_finished.fill_(round(self.width * options.patience))
        for column in (state.step, state.finished, state.earliest_timestamp, state.matches):
            column.zero_()
        state.phase.fill_(TEXT if self.prefix else START)
        state.running.fill_(True)
        state.history.fill_(self.rules.vocabulary.size)
        state.sum_logprobs.fill_(-math.inf)
        state.sum_logprobs[0] = 0  # All beams start alike, so one stands for them.

    def result(self, hypotheses: list[Hypothesis], no_speech_prob: float) -> Result:
        """The best of this attempt's `hypotheses`."""
        rules = self.rules
        best = max(hypotheses, key=self._rank)
        if math.isnan(best.logprob):
            raise ModelError(
                f"The model's output is not finite in {rules.runtime.options.dtype}. "
                "Its weights or the features hold NaN, or it overflows; dtype='fp32' has the widest range."
            )
        text = rules.vocabulary.decode(best.tokens).strip().encode()
        result = Result(
            tokens=best.tokens,
            ended=len(best.tokens) < self.max_tokens,
            temperature=self.temperature,
            avg_logprob=best.logprob / (len(best.tokens) + 1),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=no_speech_prob,
        )
        # A loop also runs to the limit, and a limit that the user set is meant.
        full = not result.ended and rules.options.max_new_tokens is None
        return replace(result, overflowed=full and not rules.needs_fallback(result))

    def falls_back(self, result: Result) -> bool:
        """Whether another attempt should follow `result`."""
        return self.attempt + 1 < len(self.rules.options.temperatures) and self.rules.needs_fallback(result)

    def _rank(self, hypothesis: Hypothesis) -> float:
        return hypothesis.logprob / self.rules.length_cost(len(hypothesis.tokens))
