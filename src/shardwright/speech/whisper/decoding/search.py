"""One window's search: what it is asked, and its attempts."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ModelError
from shardwright.speech.coverage import word_key
from shardwright.speech.model import Probabilities, Steps
from shardwright.speech.whisper.decoding.context import BatchKind, Result, WhisperContext
from shardwright.speech.whisper.decoding.decoders import Hypothesis
from shardwright.speech.whisper.decoding.state import START, TEXT, SearchState
from shardwright.speech.whisper.model import Encoded

_WINDOW_TOKENS = 224
_ONE_THING_OFTEN = re.compile(r"(.+?)\1{3,}")

ForcedPass = Callable[[list[int]], Tensor]
"""Reads tokens in a window's slot, and gives the alignment layers' queries `[layers, n, width]` after each."""


class Outcome(NamedTuple):
    """What a search leaves in its slot. The two passes serve only until its coroutine next yields.

    Attributes:
        languages_of: Gives the probabilities of the languages for ranges of the window's audio positions.
    """

    hypotheses: list[Hypothesis]
    no_speech_prob: float
    forced_pass: ForcedPass
    languages_of: Callable[[Sequence[tuple[int, int]]], list[Probabilities]]


@dataclass(eq=False, kw_only=True)
class Search:
    """A window on its way through the scheduler.

    Attributes:
        features: Makes its log-mel `[mel_bins, frames]`, when its turn comes.
        language: Its code. If it is None, it is detected and `on_language` gets the probabilities.
        previous: The earlier text that it reads.
        prefix: The text that it must start with, which its result leaves out. With timestamps, one opens it.
        draft: A guess at what it will write. The result is the same, but comes sooner if the guess starts right.
        token_limit: The most that it writes, if the options allow more.
        seed: Its random draws follow from this, so they do not depend on the rest of the batch.
        min_end_timestamp: As `TimestampRules` takes it.
        divisible: An attempt that repeats itself and then ends is not retried, as the window can be heard in parts.
        attempt: Which of the temperatures is next.
        encoded: Kept between attempts.
        queries: The alignment layers' queries `[layers, width]` after each token of its result, if it `keeps_queries`.
    """

    context: WhisperContext
    features: Callable[[], Tensor]
    language: str | None = None
    on_language: Callable[[Probabilities], None] = lambda probabilities: None
    previous: list[int] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    token_limit: int | None = None
    seed: int = 0
    min_end_timestamp: int | None = None
    divisible: bool = False
    attempt: int = 0
    encoded: Encoded | None = None
    queries: list[Tensor] = field(default_factory=list)

    def run(self) -> Steps[tuple[Result, Outcome]]:
        """Decode the window, and again at the next temperature while the result is not to be believed.

        If none is, the likeliest that does not loop is kept, or else the one that repeats itself least.
        """
        context = self.context
        failed = []
        while True:
            (outcome,) = yield [self]
            result = self.result(outcome.hypotheses, outcome.no_speech_prob)
            if not context.needs_fallback(result) or self.needs_dividing(result):
                return result, outcome
            failed.append(result)
            if self.attempt + 1 == len(context.options.temperatures):
                self.queries = []  # They are of the last attempt.
                if sound := [each for each in failed if not context.loops(each)]:
                    return max(sound, key=lambda each: each.avg_logprob), outcome
                return min(failed, key=lambda each: each.compression_ratio), outcome
            self.attempt += 1

    def needs_dividing(self, result: Result) -> bool:
        """Whether the speaker may truly repeat themselves, which no retry would mend. Whisper loses count at four."""
        if not (self.divisible and result.ended):
            return False
        text = word_key(self.context.vocabulary.decode(result.tokens))
        return self.context.loops(result) or bool(_ONE_THING_OFTEN.fullmatch(text))

    def again(self, **changes: Any) -> Search:
        """Another search of the same window, which needs no pass of the encoder."""
        return replace(self, **{"attempt": 0, **changes})

    @property
    def temperature(self) -> float:
        """The temperature of this attempt."""
        return float(self.context.options.temperatures[self.attempt])

    @property
    def width(self) -> int:
        """Its rows in this attempt: beams, or samples."""
        return self.context.options.best_of if self.temperature else self.context.options.beam_size

    @property
    def uses_beams(self) -> bool:
        """Whether this attempt is a beam search."""
        return self.width > 1 and not self.temperature

    @property
    def keeps_queries(self) -> bool:
        """Whether its words may have to be placed, and one row's queries can do that on a CPU."""
        options = self.context.options
        on_cpu = self.context.runtime.device.type == "cpu"
        is_placed = options.detects_voice or options.word_timestamps
        return on_cpu and self.width == 1 and bool(options.timestamps) and is_placed

    @property
    def kind(self) -> BatchKind:
        """The batch that this attempt joins."""
        return self.width, self.uses_beams

    @property
    def prompt(self) -> list[int]:
        """What the decoder reads first, once the language is known."""
        options = self.context.options
        settings = (str(self.language), str(options.task), bool(options.timestamps))
        return self.context.vocabulary.prompt(*settings, self.previous) + self.prefix

    @property
    def max_tokens(self) -> int:
        """The most that it may write."""
        room = self.context.runtime.shape.text_positions - len(self.prompt)
        return min(self.context.options.max_new_tokens or _WINDOW_TOKENS, self.token_limit or room, room)

    def begin(self, state: SearchState) -> None:
        """Put this attempt's options into one slot's `state`, and clear its progress."""
        options = self.context.options
        steps = state.history.shape[1]
        self.queries = []
        state.suppressed.copy_(self.context.suppressed)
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
        if self.prefix and options.timestamps:
            state.earliest_timestamp.fill_(self.prefix[0] + 1)
        state.phase.fill_(TEXT if self.prefix else START)
        state.running.fill_(True)
        state.history.fill_(self.context.vocabulary.size)
        state.sum_logprobs.fill_(-math.inf)
        state.sum_logprobs[0] = 0  # All beams start alike, so one stands for them.

    def result(self, hypotheses: list[Hypothesis], no_speech_prob: float) -> Result:
        """The best of this attempt's `hypotheses`."""
        context = self.context
        best = max(hypotheses, key=self._rank)
        if math.isnan(best.logprob):
            raise ModelError(
                f"The model's output is not finite in {context.runtime.options.dtype}. "
                "Its weights or the features hold NaN, or it overflows; dtype='fp32' has the widest range."
            )
        text = context.vocabulary.decode(best.tokens).strip().encode()
        result = Result(
            tokens=best.tokens,
            logprobs=best.logprobs,
            ended=len(best.tokens) < self.max_tokens,
            temperature=self.temperature,
            avg_logprob=best.logprob / (len(best.tokens) + 1),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=no_speech_prob,
        )
        # A loop also runs to the limit, and a limit that the user set is meant.
        full = not result.ended and context.options.max_new_tokens is None
        return replace(result, overflowed=full and not context.loops(result))

    def _rank(self, hypothesis: Hypothesis) -> float:
        return hypothesis.logprob / self.context.length_cost(len(hypothesis.tokens))
