"""The rules on which token may come next, as tensor operations with no wait for the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shardwright.engine.options import TranscribeOptions
from shardwright.engine.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary
from shardwright.errors import OptionError

BLOCK = 128
"""Scores are padded to a multiple of this, so that the best can be sought block by block."""

# A sequence runs `<t> text <t> <t> text <t> ...`. Its phase says where in that pattern it stands.
_START, _OPENED, _TEXT, _CLOSED, _REOPENED = range(5)
_PHASE_AFTER_TIMESTAMP = [_OPENED, _OPENED, _CLOSED, _REOPENED, _REOPENED]


def banned_by_phase(vocabulary: Vocabulary, options: TranscribeOptions, device: torch.device) -> Tensor:
    """What is added to the logits in each phase, `[5, padded size]`: 0, or -inf for a token that may not come."""
    suppressed = [token for token in options.suppress_tokens if token >= 0]
    if suppressed and max(suppressed) >= vocabulary.size:
        raise OptionError(f"suppress_tokens has {max(suppressed)}, but this model's ids end at {vocabulary.size - 1}.")
    if vocabulary.end in suppressed:
        raise OptionError(f"suppress_tokens has {vocabulary.end}, the end token, so text could never end. Remove it.")
    if -1 in options.suppress_tokens:
        suppressed += vocabulary.non_speech
    table = torch.zeros(5, (vocabulary.size // BLOCK + 1) * BLOCK)
    table[:, [token for token in suppressed if token < vocabulary.size]] = -math.inf
    table[:, min(vocabulary.size, vocabulary.last_timestamp + 1) :] = -math.inf
    if options.suppress_blank:
        table[_START, vocabulary.blank] = -math.inf
    if options.timestamps:
        first = vocabulary.first_timestamp
        table[:, vocabulary.no_timestamps] = -math.inf
        table[_START, :first] = table[[_OPENED, _REOPENED], first:] = table[_CLOSED, :first] = -math.inf
        table[_CLOSED, vocabulary.end] = 0
        if options.max_initial_timestamp is not None:
            table[_START, first + round(options.max_initial_timestamp / SECONDS_PER_TIMESTAMP) + 1 :] = -math.inf
    return table.to(device)


class Filters:
    """Suppression, the timestamp rules and the rules against repetition, for `rows` sequences.

    All state is in tensors that change in place, so a CUDA graph can replay both methods.

    Whisper leaves a window's last sentence for the next window, by opening a segment and then ending. Where no window
    follows, `owed` gives each row a timestamp token: a segment opened before it must be written.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: TranscribeOptions,
        banned: Tensor,
        rows: int,
        steps: int,
        owed: Tensor | None = None,
    ) -> None:
        device, first = banned.device, vocabulary.first_timestamp
        self._options, self._banned, self._end, self._first = options, banned, vocabulary.end, first
        self._owed = owed
        self._scores = banned.new_empty(rows, banned.shape[1])
        self._logits, self._text, self._times = (
            self._scores[:, span] for span in (slice(vocabulary.size), slice(first), slice(first, None))
        )
        self._state = torch.zeros(2, rows, dtype=torch.int64, device=device)
        self._phase, self._earliest = self._state
        self._time_ids = torch.arange(first, banned.shape[1], device=device)
        self._after_timestamp = torch.tensor(_PHASE_AFTER_TIMESTAMP, device=device)
        # The text so far, aligned to the right. Free slots name a padding column, where a ban does no harm.
        self._free = vocabulary.size
        self._history = None
        if options.repetition_penalty != 1 or options.no_repeat_ngram_size:
            self._history = torch.full((rows, steps), self._free, device=device)

    def apply(self, logits: Tensor) -> Tensor:
        """`logits [rows, size]` under the rules, padded with -inf to whole blocks. The next call overwrites them."""
        torch.index_select(self._banned, 0, self._phase, out=self._scores)
        self._logits.add_(logits)
        if self._history is not None:
            self._discourage_repeats(self._history)
        if self._options.timestamps:
            self._times.masked_fill_(self._time_ids < self._earliest[:, None], -math.inf)
            if self._owed is not None:
                unfinished = (self._phase == _REOPENED) & (self._earliest <= self._owed)
                self._scores[:, self._end].masked_fill_(unfinished, -math.inf)
            # Probability is spread over many neighbouring timestamps, so their sum competes with the best word.
            due = self._times.logsumexp(1, keepdim=True) > self._text.amax(1, keepdim=True)
            self._text.add_(torch.where(due, -math.inf, 0.0))
        return self._scores

    def record(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Note that row `r` is now row `parents[r]` followed by `tokens[r]`."""
        if self._options.timestamps:
            if parents is not None:
                self._state.copy_(self._state[:, parents])
            timed = tokens >= self._first
            # A segment may open at the time that the last one closed, but must close later than it opened.
            torch.where(timed, tokens + (self._phase != _TEXT), self._earliest, out=self._earliest)
            self._phase.copy_(torch.where(timed, self._after_timestamp[self._phase], _TEXT))
        else:
            self._phase.fill_(_TEXT)
        if self._history is not None:
            history = self._history if parents is None else self._history[parents]
            longer = torch.cat([history[:, 1:], tokens[:, None]], 1)
            self._history.copy_(torch.where(tokens[:, None] < self._end, longer, history))

    def _discourage_repeats(self, history: Tensor) -> None:
        penalty, size = self._options.repetition_penalty, self._options.no_repeat_ngram_size
        if penalty != 1:
            seen = self._scores.gather(1, history)
            self._scores.scatter_(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))
        if 0 < size <= history.shape[1]:
            grams = history.unfold(1, size, 1)
            again = (grams[..., :-1] == grams[:, -1:, 1:]).all(2)
            self._scores.scatter_(1, torch.where(again, grams[..., -1], self._free), -math.inf)
