"""Roughly where a window's words are, from where the decoder looked while it wrote them. It needs no other pass."""

from __future__ import annotations

import math

import torch

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import word_key
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.attention import attention, kept_queries, standardised
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_POOLED = 4  # The audio positions that are taken as one.
_SECONDS = _POOLED * SECONDS_PER_TIMESTAMP


def rough_words(window: Window, search: Search, places: list[int], segments: list[Segment]) -> list[list[Word]] | None:
    """The words of each of `segments`, without their marks. None if `search` kept no queries.

    Their text tokens are at `places` in its result.
    """
    context = search.context
    vocabulary = context.vocabulary
    frames = int(len(window.samples) / SAMPLE_RATE / _SECONDS)
    queries = kept_queries(search, places)
    if not frames or queries is None:
        return None
    affinity = standardised(torch.cat(list(attention(search, queries, frames, _POOLED)))).sum(0)
    times = [window.start / SAMPLE_RATE + onset * _SECONDS for onset in dtw_onsets(-affinity.double().numpy())]
    language = str(search.language) if context.options.task == "transcribe" else "en"
    groups = []
    first = 0
    for segment in segments:
        groups.append(list[Word]())
        for word, count in vocabulary.split_words(vocabulary.text_tokens(segment.tokens), language):
            if word_key(word):
                groups[-1].append(Word(word=word, start=times[first], end=times[first + count], probability=math.nan))
            first += count
    return groups
