"""Roughly where a window's words are, from where the decoder looked while it wrote them. It needs no other pass."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import word_key
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_POOLED = 4  # The audio positions that are taken as one.
_SECONDS = _POOLED * SECONDS_PER_TIMESTAMP


def rough_words(window: Window, search: Search, tokens: list[int], segments: list[Segment]) -> list[list[Word]] | None:
    """The words of each of `segments`, without their marks. None if `search` kept no queries as it wrote `tokens`."""
    context = search.context
    vocabulary = context.vocabulary
    texts = [vocabulary.text_tokens(segment.tokens) for segment in segments]
    written = list(itertools.chain(*texts))
    # The query that follows a token chooses the next one. The first token is a timestamp.
    places = [index for index, token in enumerate(tokens) if vocabulary.is_text(token)][: len(written)]
    frames = int(len(window.samples) / SAMPLE_RATE / _SECONDS)
    if not frames or [tokens[index] for index in places] != written or places[-1] >= len(search.queries):
        return None
    queries = torch.stack([search.queries[index - 1] for index in [*places, places[-1] + 1]], 1)
    onsets = dtw_onsets(-_affinity(search, queries, frames).double().numpy())
    times = [window.start / SAMPLE_RATE + onset * _SECONDS for onset in onsets]
    language = str(search.language) if context.options.task == "transcribe" else "en"
    groups = []
    first = 0
    for text in texts:
        groups.append(list[Word]())
        for word, count in vocabulary.split_words(text, language):
            if word_key(word):
                groups[-1].append(Word(word=word, start=times[first], end=times[first + count], probability=math.nan))
            first += count
    return groups


def _affinity(search: Search, queries: Tensor, frames: int) -> Tensor:
    """How much more than the others each of `queries [layers, n, width]` attends to each frame."""
    context = search.context
    encoded = search.encoded
    assert encoded is not None
    states = encoded.unmerge(encoded.states, 0)[: frames * _POOLED].unflatten(0, (frames, _POOLED)).mean(1)
    scores = [
        context.runtime.decoder.cross_scores(layer, own[None], states, heads)[0]
        for (layer, heads), own in zip(context.heads_by_layer.items(), queries, strict=True)
    ]
    attention = torch.cat(scores).softmax(2)
    centred = attention.sub_(attention.mean(1, keepdim=True))
    return (centred / centred.square().mean(1, keepdim=True).sqrt_().clamp_(min=1e-30)).sum(0)
