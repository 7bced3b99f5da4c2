"""Word times from a pass that spells the text.

The alignment heads look at a whole token's sound at once, and early. Given one letter at a time they keep pace, but
stray more. The sum of the two is both close and steady.
"""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.attention import attention
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.decoding.search import ForcedPass, Search
from shardwright.speech.whisper.decoding.viterbi import best_spans
from shardwright.speech.whisper.model.features import SAMPLES_PER_TIMESTAMP
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_UNWRITTEN = 0.15  # Sound that gets less than this share of a typical letter's peak, as an "um" does, is no word's.


def frames_of(window: Window) -> int:
    """The audio positions that `window` fills."""
    return max(len(window.samples) // SAMPLES_PER_TIMESTAMP, 1)


def time_letters(
    words: Sequence[tuple[str, list[int]]],
    queries: Tensor,
    prompt: list[int],
    search: Search,
    forced_pass: ForcedPass,
    window: Window,
) -> list[tuple[float, float]]:
    """When each of a window's `words` starts and ends. A word is its text and its tokens, which `queries` lead to."""
    context = search.context
    tokens = [own for _, own in words]
    spellings = [_spelling(text, context) for text, _ in words]
    positions = context.runtime.shape.text_positions
    longest = len(prompt) + sum(map(len, tokens)) + max(map(len, spellings))
    if context.options.task == "translate" or longest >= positions:
        spellings = tokens
        spelled = [queries]
    else:
        spelled = list(_read(prompt, tokens, spellings, forced_pass, positions))
    layers = attention(search, torch.cat([queries, *spelled], 1), frames_of(window))
    weights = sum(layer.sum(0).cpu().numpy() for layer in layers)
    by_token, by_letter = np.split(weights, [queries.shape[1]])
    spans = best_spans(*_scores(by_token, by_letter, tokens, spellings, context), list(map(len, spellings)))
    origin = window.start / SAMPLE_RATE
    return [(origin + start * SECONDS_PER_TIMESTAMP, origin + end * SECONDS_PER_TIMESTAMP) for start, end in spans]


def _scores(
    by_token: np.ndarray,
    by_letter: np.ndarray,
    tokens: list[list[int]],
    spellings: list[list[int]],
    context: WhisperContext,
) -> tuple[np.ndarray, np.ndarray]:
    """How well each frame suits each letter, and each gap, from the attention of the rows that lead to them."""
    vocabulary = context.vocabulary
    by_word = []
    for own, rows in zip(tokens, np.split(by_token, _firsts(tokens)[1:]), strict=False):
        spoken = [not all(map(_is_mark, vocabulary.decode([token]).strip())) for token in own]
        by_word.append((rows[spoken] if any(spoken) else rows).mean(0))
    words = np.stack([*by_word, by_token[-1]])
    letters = by_letter + words.repeat([*map(len, spellings), 1], 0)
    # The heads look for a space, or for the end, in whatever sound comes next. So those rows stand for gaps too.
    space = vocabulary.encode_character(" ")
    is_gap = np.array([*(spelling[0] in space for spelling in spellings), True])
    gaps = (by_letter[_firsts(spellings)] + words / 2) * is_gap[:, None]
    return np.sqrt(letters[:-1]), np.sqrt(np.maximum(gaps, _UNWRITTEN * np.median(letters.max(1))))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _firsts(words: list[list[int]]) -> list[int]:
    """Where each word's tokens start among those of all, and where the last one's end."""
    return list(itertools.accumulate(map(len, words), initial=0))


def _spelling(text: str, context: WhisperContext) -> list[int]:
    """The tokens of each character of a word, in lower case and without its punctuation."""
    kept = [each for each in text.lower() if each == "'" or not _is_mark(each)]
    return [token for each in kept or text for token in context.vocabulary.encode_character(each)]


def _read(
    prompt: list[int], tokens: list[list[int]], spellings: list[list[int]], forced_pass: ForcedPass, positions: int
) -> Iterator[Tensor]:
    """The queries `[layers, rows, width]` that lead to each spelled token, and then to the end.

    Where the letters overflow the decoder, another pass reads the words that are done as their own tokens.
    """
    done = 0
    while done < len(spellings):
        read = [*prompt, *itertools.chain(*tokens[:done])]
        lengths = itertools.accumulate(map(len, spellings[done:]))
        count = max(sum(len(read) + length <= positions for length in lengths), 1)
        queries = forced_pass([*read, *itertools.chain(*spellings[done : done + count])])
        done += count
        yield queries[:, len(read) - 1 : None if done == len(spellings) else -1]
