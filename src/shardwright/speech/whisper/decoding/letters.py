"""Word times from a pass that spells the text.

The alignment heads look at a whole token's sound at once, and early. Given one letter at a time, they keep pace.
"""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.pauses import Loudness
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.search import ForcedPass
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_LONGEST_LEAD = 10  # Frames. A word's first row takes in all the unwritten sound before it, and may keep so much.


def time_letters(
    words: Sequence[tuple[str, list[int]]],
    prompt: list[int],
    forced_pass: ForcedPass,
    context: WhisperContext,
    window: Window,
) -> list[tuple[float, float]]:
    """When each of a window's `words` starts and ends. A word is its text and its tokens."""
    origin = window.start / SAMPLE_RATE
    heard = np.ones(max(int(len(window.samples) / SAMPLE_RATE / SECONDS_PER_TIMESTAMP), 1), bool)
    for start, end in Loudness(window).pauses():
        heard[round((start - origin) / SECONDS_PER_TIMESTAMP) : round((end - origin) / SECONDS_PER_TIMESTAMP)] = False
    frames = np.flatnonzero(heard) if heard.any() else np.arange(len(heard))
    tokens = [own for _, own in words]
    spellings = [_spelling(text, context) for text, _ in words]
    room = context.runtime.shape.text_positions - len(prompt)
    if context.options.task == "translate" or sum(map(len, tokens)) + max(map(len, spellings)) >= room:
        spellings = tokens
    scores = torch.cat(list(_read(prompt, tokens, spellings, forced_pass, context)), 1)
    attention = scores[..., : len(heard)].softmax(2).mean(0)
    affinity = (attention / attention.norm(dim=0).clamp_(min=1e-30)).cpu().double().numpy()
    onsets = frames[dtw_onsets(-affinity[:, frames])]
    times = []
    for first, last in itertools.pairwise(itertools.accumulate(map(len, spellings), initial=0)):
        start, end = _unbroken(onsets[first : last + 1], heard)
        times.append((origin + start * SECONDS_PER_TIMESTAMP, origin + end * SECONDS_PER_TIMESTAMP))
    return times


def _spelling(text: str, context: WhisperContext) -> list[int]:
    """The tokens of each character of a word, in lower case and without its punctuation."""
    kept = [each for each in text.lower() if each == "'" or not unicodedata.category(each).startswith("P")]
    return [token for each in kept or text for token in context.vocabulary.encode_character(each)]


def _read(
    prompt: list[int],
    tokens: list[list[int]],
    spellings: list[list[int]],
    forced_pass: ForcedPass,
    context: WhisperContext,
) -> Iterator[Tensor]:
    """The scores `[heads, rows, frames]` that lead to each spelled token, and then to the end.

    Where the letters overflow the decoder, another pass reads the words that are done as their own tokens.
    """
    positions = context.runtime.shape.text_positions
    done = 0
    while done < len(spellings):
        read = [*prompt, *itertools.chain(*tokens[:done])]
        lengths = itertools.accumulate(map(len, spellings[done:]))
        count = max(sum(len(read) + length <= positions for length in lengths), 1)
        _, scores = forced_pass([*read, *itertools.chain(*spellings[done : done + count])], context.heads, False)
        done += count
        yield scores[:, len(read) - 1 : None if done == len(spellings) else -1]


def _unbroken(onsets: np.ndarray, heard: np.ndarray) -> tuple[int, int]:
    """A word's frames, from the `onsets` of its rows and the next word's, without unwritten sound and outer pauses."""
    start = max(onsets[0], onsets[1] - _LONGEST_LEAD) if len(onsets) > 2 else onsets[0]
    own = start + np.flatnonzero(heard[start : onsets[-1]])
    return (int(own[0]), int(own[-1]) + 1) if len(own) else (int(onsets[-1]), int(onsets[-1]))
