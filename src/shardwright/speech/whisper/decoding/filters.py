"""Logit filters (logits processors): the rules on which token may come next.

They are tensor operations on a `SearchState`, with no wait for the host, so a CUDA graph can replay them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.errors import OptionError
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.whisper.decoding.state import (
    AFTER_TIMESTAMP,
    BLOCK,
    CLOSED,
    OPENED,
    PHASES,
    REOPENED,
    START,
    TEXT,
    SearchState,
    padded_size,
)
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP, WhisperVocabulary


def suppression_table(vocabulary: WhisperVocabulary, options: TranscribeOptions) -> Tensor:
    """What is added to the logits in each phase, `[phases, padded size]`: 0, or -inf for a token that may not come."""
    suppressed = [token for token in options.suppress_tokens if token >= 0]
    if suppressed and max(suppressed) >= vocabulary.size:
        raise OptionError(f"suppress_tokens has {max(suppressed)}, but this model's ids end at {vocabulary.size - 1}.")
    if vocabulary.end in suppressed:
        raise OptionError(f"suppress_tokens has {vocabulary.end}, the end token, so text could never end. Remove it.")
    if -1 in options.suppress_tokens:
        suppressed += vocabulary.non_speech
    first = vocabulary.first_timestamp
    after = min(vocabulary.size, vocabulary.last_timestamp + 1)
    row = torch.zeros(padded_size(vocabulary.size))
    row[after:] = -math.inf
    row[vocabulary.added_text] = 0
    row[[token for token in suppressed if token < vocabulary.size]] = -math.inf
    table = row.repeat(len(PHASES), 1)
    if options.suppress_blank:
        table[START, vocabulary.blank] = -math.inf
    if options.timestamps:
        table[:, vocabulary.no_timestamps] = -math.inf
        for phase in (START, CLOSED):
            table[phase, :first] = table[phase, after:] = -math.inf
        table[CLOSED, vocabulary.end] = 0
        for phase in (OPENED, REOPENED):
            table[phase, first:after] = -math.inf
        if options.max_initial_timestamp is not None:
            table[START, first + round(options.max_initial_timestamp / SECONDS_PER_TIMESTAMP) + 1 :] = -math.inf
    return table


class LogitFilter:
    """One rule. It leaves alone the slots whose options do not ask for it."""

    def __init__(self, vocabulary: WhisperVocabulary, state: SearchState, scores: Tensor) -> None:
        self.vocabulary = vocabulary
        self.state = state
        self.scores = scores

    @staticmethod
    def is_needed(options: TranscribeOptions) -> bool:
        """Whether a search with `options` uses it."""
        raise NotImplementedError

    def apply(self) -> None:
        """Change `scores [slots, width, padded size]`."""
        raise NotImplementedError

    def record(self, tokens: Tensor, parents: Tensor | None) -> None:
        """Note that each row is now the row that `parents` names, followed by its token. Both are `[slots, width]`."""
        raise NotImplementedError


class RepetitionRules(LogitFilter):
    """`repetition_penalty` and `no_repeat_ngram_size`. Free places name the spare column, where a ban does no harm."""

    @staticmethod
    def is_needed(options: TranscribeOptions) -> bool:
        return options.repetition_penalty != 1 or options.no_repeat_ngram_size > 0

    def apply(self) -> None:
        state = self.state
        scores = self.scores
        seen = scores.gather(2, state.history)
        penalty = state.repetition_penalty
        scores.scatter_(2, state.history, torch.where(seen < 0, seen * penalty, seen / penalty))
        scores.scatter_(
            2, torch.where(state.matches >= state.ngram_prefix, state.history, self.vocabulary.size), -math.inf
        )

    def record(self, tokens: Tensor, parents: Tensor | None) -> None:
        history = self.state.history
        matches = self.state.matches
        new = tokens[..., None]
        if parents is not None:
            history, matches = (column.take_along_dim(parents[..., None], 1) for column in (history, matches))
        is_text = (new < self.vocabulary.end) | (new > self.vocabulary.last_timestamp)
        # The text moves one place to the left, so what stood at a place now comes just before it.
        self.state.matches.copy_(torch.where(is_text, (matches + 1) * (history == new), matches))
        self.state.history.copy_(torch.where(is_text, torch.cat([history[..., 1:], new], 2), history))


class TimestampRules(LogitFilter):
    """Timestamps come in pairs and never go back, and one is due when together they are likelier than any word.

    Whisper leaves a window's last sentence for the next window, by opening a segment and then ending. Where no window
    follows, a segment opened before `min_end_timestamp` must be written.
    """

    def __init__(self, vocabulary: WhisperVocabulary, state: SearchState, scores: Tensor) -> None:
        super().__init__(vocabulary, state, scores)
        first = vocabulary.first_timestamp
        after = min(vocabulary.size, vocabulary.last_timestamp + 1)
        self._texts = [scores[..., :first], *([scores[..., after:]] if vocabulary.added_text else [])]
        self._times = scores[..., first:after]
        self._end = scores[..., vocabulary.end]
        self._ids = torch.arange(first, after, device=scores.device)
        self._phase_after = torch.tensor(AFTER_TIMESTAMP, device=scores.device)

    @staticmethod
    def is_needed(options: TranscribeOptions) -> bool:
        return bool(options.timestamps)

    def apply(self) -> None:
        state = self.state
        self._times.masked_fill_(self._ids < state.earliest_timestamp[..., None], -math.inf)
        self._end.masked_fill_(
            (state.phase == REOPENED) & (state.earliest_timestamp <= state.min_end_timestamp), -math.inf
        )
        best_word = functools.reduce(torch.maximum, (text.amax(2) for text in self._texts))
        due = (self._times.logsumexp(2) > best_word) & state.timestamps
        for text in self._texts:
            text.add_(torch.where(due, -math.inf, 0.0)[..., None])

    def record(self, tokens: Tensor, parents: Tensor | None) -> None:
        phase = self.state.phase
        earliest = self.state.earliest_timestamp
        if parents is not None:
            phase = phase.gather(1, parents)
            earliest = earliest.gather(1, parents)
        timed = (tokens >= self.vocabulary.first_timestamp) & self.state.timestamps
        if self.vocabulary.added_text:
            timed &= tokens <= self.vocabulary.last_timestamp
        # A segment may open at the time that the last one closed, but must close later than it opened.
        torch.where(timed, tokens + (phase != TEXT), earliest, out=self.state.earliest_timestamp)
        self.state.phase.copy_(torch.where(timed, self._phase_after[phase], TEXT))


FILTERS: tuple[type[LogitFilter], ...] = (RepetitionRules, TimestampRules)


class Best(NamedTuple):
    """Each row's likeliest tokens, `[slots, width, count]`, and the end token's log-probability if it is kept apart."""

    logprobs: Tensor
    tokens: Tensor
    ending: Tensor | None


class Filters:
    """Suppression, and then each of the `needed` filters, for the slots of `state`."""

    def __init__(
        self, vocabulary: WhisperVocabulary, state: SearchState, needed: Collection[type[LogitFilter]]
    ) -> None:
        slots, width = state.phase.shape
        self._vocabulary = vocabulary
        self._phase = state.phase
        self._tables = state.suppressed.flatten(0, 1)
        self._first_tables = torch.arange(slots, device=state.phase.device)[:, None] * len(PHASES)
        self._scores = self._tables.new_empty(slots, width, self._tables.shape[1])
        self._rows = self._scores.flatten(0, 1)
        self._logits = self._scores[..., : vocabulary.size]
        self._filters = [kind(vocabulary, state, self._scores) for kind in FILTERS if kind in needed]
        self._follows_phases = TimestampRules in needed

    def apply(self, logits: Tensor) -> Tensor:
        """`logits [slots, width, size]` under the rules, padded with -inf. The next call overwrites them."""
        torch.index_select(self._tables, 0, (self._first_tables + self._phase).view(-1), out=self._rows)
        self._logits.add_(logits)
        for rule in self._filters:
            rule.apply()
        return self._scores

    def best(self, logits: Tensor, count: int, end_apart: bool = False) -> Best:
        """The `count` likeliest tokens under the rules. Where fewer are allowed, the others score -inf."""
        logprobs = self.apply(logits).log_softmax(2)
        ending = None
        if end_apart:
            ending = logprobs[..., self._vocabulary.end].clone()
            logprobs[..., self._vocabulary.end].fill_(-math.inf)
        # The best lie in the best blocks. On a CPU `amax` is vectorised, and a search of all tokens is not.
        blocks = logprobs.unflatten(2, (-1, BLOCK))
        _, chosen = _top(blocks.amax(3), min(count, blocks.shape[2]))
        values, at = _top(blocks.gather(2, chosen[..., None].expand(-1, -1, -1, BLOCK)).flatten(2), count)
        tokens = (at % BLOCK).add_(chosen.gather(2, at // BLOCK), alpha=BLOCK)
        return Best(values, tokens.clamp_(max=self._vocabulary.size - 1), ending)

    def record(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Tell every filter which tokens were chosen."""
        for rule in self._filters:
            rule.record(tokens, parents)
        if not self._follows_phases:
            self._phase.fill_(TEXT)


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Unlike `topk`, `max` takes the first of equals."""
    return values.max(2, keepdim=True) if count == 1 else values.topk(count)
