"""The log-probability of each token that a search wrote. A search keeps only their sum, so they take one more pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from shardwright.speech.model import ScoredSegment, ScoredWord, TokenScore
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.whisper.longform.searcher import Found


def scored_segments(segments: list[Segment], found: Found) -> list[Segment]:
    """`segments`, whose tokens are those of a search that is still in its slot, with their scores."""
    scores = _scores(found, [token for segment in segments for token in segment.tokens])
    counts = [len(found.search.context.vocabulary.text_tokens(segment.tokens)) for segment in segments]
    return [
        ScoredSegment(**vars(segment), scores=tuple(itertools.islice(scores, count)))
        for segment, count in zip(segments, counts, strict=True)
    ]


def scored_words(words: list[tuple[Word, list[int]]], found: Found) -> list[tuple[Word, list[int]]]:
    """The same for `words`, each with its tokens."""
    scores = _scores(found, [token for _, tokens in words for token in tokens])
    return [
        (ScoredWord(**vars(word), scores=tuple(itertools.islice(scores, len(tokens)))), tokens)
        for word, tokens in words
    ]


def _scores(found: Found, tokens: list[int]) -> Iterator[TokenScore]:
    """Those of the text among `tokens`: the model's own, after the search's prompt and before any filter."""
    assert found.outcome is not None
    vocabulary = found.search.context.vocabulary
    prompt = found.search.prompt
    logits, _ = found.outcome.forced_pass([*prompt, *tokens[:-1]], (), True)
    logits = logits[len(prompt) - 1 :].float()
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    for token, logprob in zip(tokens, (chosen - logits.logsumexp(1)).tolist(), strict=True):
        if vocabulary.is_text(token):
            yield TokenScore(vocabulary.spelling(token), logprob)
