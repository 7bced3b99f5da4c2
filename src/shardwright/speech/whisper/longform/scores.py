"""Segments and live words with the log-probability of each of their text tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from shardwright.speech.model import ScoredSegment, ScoredWord, TokenScore
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.whisper.decoding.context import Result
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary


def scored_segments(segments: list[Segment], logprobs: Iterable[float], vocabulary: WhisperVocabulary) -> list[Segment]:
    """`segments`, whose text tokens have `logprobs`, with their scores."""
    rest = iter(logprobs)
    return [ScoredSegment(**vars(each), scores=_scores(each.tokens, rest, vocabulary)) for each in segments]


def scored_words(
    words: list[tuple[Word, list[int]]], result: Result, vocabulary: WhisperVocabulary
) -> list[tuple[Word, list[int]]]:
    """The `words` of `result`, each with its tokens, with their scores."""
    rest = iter(result.text_logprobs(vocabulary))
    return [(ScoredWord(**vars(word), scores=_scores(tokens, rest, vocabulary)), tokens) for word, tokens in words]


def _scores(tokens: Iterable[int], logprobs: Iterator[float], vocabulary: WhisperVocabulary) -> tuple[TokenScore, ...]:
    return tuple(TokenScore(vocabulary.spelling(token), next(logprobs)) for token in vocabulary.text_tokens(tokens))
