"""The filters' common case in one native kernel. On a CPU, torch's many small operators cost a quarter of a step."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.whisper.decoding.filters import Best, Filters, LogitFilter
from shardwright.speech.whisper.decoding.state import REOPENED, SearchState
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
