"""The state of a batch's searches, in tensors: each slot's options, where it stands, and what it has chosen."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.speech.whisper.model.table import Table

BLOCK = 128
"""Scores are padded to a multiple of this, so that the best can be sought block by block."""

# A sequence runs `<t> text <t> <t> text <t> ...`. Its phase says where in that pattern it stands.
START, OPENED, TEXT, CLOSED, REOPENED = PHASES = range(5)
AFTER_TIMESTAMP = (OPENED, OPENED, CLOSED, REOPENED, REOPENED)
"""The phase that a timestamp leads to, from each phase."""


def padded_size(vocabulary_size: int) -> int:
    """The columns of the scores. There is always a spare one."""
    return (vocabulary_size // BLOCK + 1) * BLOCK


@dataclass(frozen=True)
class SearchState(Table):
    """Options are data here, not branches, so searches with different options share a step and a CUDA graph.

    The comments give the dimensions after the slot's. A slot has `width` rows: its beams, or its samples.
    """

    suppressed: Tensor  # [phases, padded size]: 0, or -inf for a token that may not come.
    timestamps: Tensor  # [1]
    min_end_timestamp: Tensor  # [1]
    repetition_penalty: Tensor  # [1, 1]
    ngram_prefix: Tensor  # [1, 1]: no_repeat_ngram_size less one. Past any length where that is off.
    temperature: Tensor  # [1, 1]
    draws: Tensor  # [width, steps]: uniform numbers from 0 to 1.
    max_tokens: Tensor  # []
    max_finished: Tensor  # []: the sequences after which a beam search stops.

    step: Tensor  # []
    finished: Tensor  # []
    running: Tensor  # [width]
    sum_logprobs: Tensor  # [width]: of the beams.
    phase: Tensor  # [width]
    earliest_timestamp: Tensor  # [width]
    history: Tensor  # [width, steps]: the text so far, aligned to the right.
    matches: Tensor  # [width, steps]: how many tokens before each of those equal the text's last ones.

    # [width, steps]. A row's token and its log-probability; for a beam its parent, its sum, and the sum had it ended.
    tokens: Tensor
    logprobs: Tensor
    parents: Tensor
    ended_logprobs: Tensor
    no_speech_prob: Tensor  # []

    @classmethod
    def zeros(cls, slots: int, width: int, steps: int, vocabulary_size: int, device: torch.device) -> SearchState:
        """State for searches of fewer than `steps` tokens. A finished slot keeps writing to the next column."""

        def new(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros(slots, *size, dtype=dtype, device=device)

        suppressed = new(torch.float32, len(PHASES), padded_size(vocabulary_size))
        suppressed[..., vocabulary_size:] = -torch.inf  # A graph's idle slots choose too, and the next step reads that.
        return cls(
            suppressed=suppressed,
            timestamps=new(torch.bool, 1),
            min_end_timestamp=new(torch.int64, 1),
            repetition_penalty=new(torch.float32, 1, 1).fill_(1),
            ngram_prefix=new(torch.int64, 1, 1).fill_(steps),
            temperature=new(torch.float32, 1, 1),
            draws=new(torch.float64, width, steps),
            max_tokens=new(torch.int64),
            max_finished=new(torch.int64),
            step=new(torch.int64),
            finished=new(torch.int64),
            running=new(torch.bool, width),
            sum_logprobs=new(torch.float32, width),
            phase=new(torch.int64, width),
            earliest_timestamp=new(torch.int64, width),
            history=new(torch.int64, width, steps),
            matches=new(torch.int64, width, steps),
            tokens=new(torch.int64, width, steps),
            logprobs=new(torch.float32, width, steps),
            parents=new(torch.int64, width, steps),
            ended_logprobs=new(torch.float32, width, steps),
            no_speech_prob=new(torch.float32),
        )
