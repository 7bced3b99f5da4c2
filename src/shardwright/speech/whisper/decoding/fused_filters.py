"""The filters' common case in one native kernel. On a CPU, torch's many small operators cost a quarter of a step."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.whisper.decoding.filters import Best, Filters, LogitFilter
from shardwright.speech.whisper.decoding.state import AFTER_TIMESTAMP, REOPENED, TEXT, SearchState
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary


class FusedFilters(Filters):
    """The filters as one kernel, for searches without `RepetitionRules`. Calls differ only in their logits."""

    def __init__(
        self,
        vocabulary: WhisperVocabulary,
        state: SearchState,
        needed: Collection[type[LogitFilter]],
        kernels: NativeKernels,
    ) -> None:
        super().__init__(vocabulary, state, needed)
        self._state = state
        self._kernels = kernels
        self._last: tuple[Tensor, Best, Callable[[], None]] | None = None

    def best(self, logits: Tensor, count: int, end_apart: bool = False) -> Best:
        if self._last is None or self._last[0] is not logits:
            self._last = (logits, *self._prepare(logits, count, end_apart))
        _, best, run = self._last
        run()
        return best

    def _prepare(self, logits: Tensor, count: int, end_apart: bool) -> tuple[Best, Callable[[], None]]:
        state = self._state
        vocabulary = self._vocabulary
        rows = self._state.phase.shape
        logits = logits.expand(*rows, vocabulary.size)
        assert logits.dtype == torch.float32 and logits.stride(2) == 1
        best = Best(
            logprobs=logits.new_empty(*rows, count),
            tokens=state.phase.new_empty(*rows, count),
            ending=logits.new_empty(rows) if end_apart else None,
        )
        run = self._kernels.best_tokens(
            *(logits, *logits.shape, *logits.stride()[:2]),
            *(state.suppressed, *state.suppressed.shape[1:]),
            *(state.phase, state.earliest_timestamp, state.min_end_timestamp, state.timestamps),
            *(
                vocabulary.first_timestamp,
                min(vocabulary.size, vocabulary.last_timestamp + 1),
                vocabulary.end,
                REOPENED,
            ),
            *(count, *best),
        )
        return best, run


def greedy_chooser(
    vocabulary: WhisperVocabulary, state: SearchState, filters: FusedFilters, active: Tensor, inputs: Tensor
) -> Callable[[Tensor], None]:
    """`GreedyDecoder` for slots of one row, which writes the tokens to `inputs`.

    It keeps its notes in plain Python, as twenty of torch's operators would add a tenth to a small model's step.
    """
    rows = (state.tokens, state.logprobs, state.phase, state.earliest_timestamp, state.timestamps, inputs)
    tokens, logprobs, phases, earliest, has_timestamps, following = (row[:, 0].numpy() for row in rows)
    steps, max_tokens, running = (column.numpy() for column in (state.step, state.max_tokens, active))

    def choose(logits: Tensor) -> None:
        best = filters.best(logits, 1)
        chosen = zip(best.tokens.tolist(), best.logprobs.tolist(), strict=True)
        for slot, ([[token]], [[logprob]]) in enumerate(chosen):
            if not running[slot]:
                continue
            step = steps[slot]
            tokens[slot, step] = following[slot] = token
            logprobs[slot, step] = logprob
            steps[slot] = step + 1
            running[slot] = token != vocabulary.end and step + 1 < max_tokens[slot]
            if has_timestamps[slot] and vocabulary.is_timestamp(token):
                earliest[slot] = token + (phases[slot] != TEXT)
                phases[slot] = AFTER_TIMESTAMP[phases[slot]]
            else:
                phases[slot] = TEXT

    return choose
