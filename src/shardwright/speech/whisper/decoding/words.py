"""Word times, from where the decoder's alignment heads look while it reads the text.

The times that a user asks for come from letters (`add_words`). To hold a text against its speech, and for live audio,
its tokens are enough: from a forced pass (`words_of`, `time_words`), or with no pass at all (`rough_words`).
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import word_key
from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.transcript.transcript import Segment, Word
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.attention import attention, standardised
from shardwright.speech.whisper.decoding.context import Result
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.letters import frames_of, time_letters
from shardwright.speech.whisper.decoding.search import ForcedPass, Search
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_SENTENCE_ENDS = frozenset(".。!！?？")
_POOLED = 4  # The audio positions that rough times take as one.
# Pairs to put in order, after which the middle one of seven values is their median. Much faster than a sort.
_MEDIAN_NETWORK = list(
    zip([0, 0, 1, 2, 0, 3, 2, 2, 3, 4, 1, 1, 3], [5, 3, 6, 4, 1, 5, 6, 3, 6, 5, 4, 3, 4], strict=True)
)


@dataclass
class _Span:
    text: str
    tokens: list[int]
    start: float
    end: float
    probability: float

    def as_word(self) -> Word:
        return Word(word=self.text, start=self.start, end=self.end, probability=self.probability)


def add_words(
    segments: list[Segment],
    logprobs: list[float],
    queries: Tensor | None,
    search: Search,
    forced_pass: ForcedPass,
    window: Window,
) -> list[Segment]:
    """The `segments` of `window`, which each have text, with their words and with their ends moved to their words'.

    `logprobs` are their text tokens', and `queries` are those that chose them, if `search` kept them.
    """
    texts = [search.context.vocabulary.text_tokens(segment.tokens) for segment in segments]
    groups = [_attach_punctuation(group, search) for group in _split(texts, logprobs, search)]
    spans = list(itertools.chain(*groups))
    prompt = _prompt(search)
    if queries is None:
        queries = forced_pass([*prompt, *itertools.chain(*texts)])[:, len(prompt) - 1 :]
    times = time_letters([(span.text, span.tokens) for span in spans], queries, prompt, search, forced_pass, window)
    for span, (start, end) in zip(spans, times, strict=True):
        span.start = round(start, 2)
        span.end = round(end, 2)
    return [
        dataclasses.replace(segment, start=group[0].start, end=group[-1].end, words=tuple(map(_Span.as_word, group)))
        for segment, group in zip(segments, groups, strict=True)
    ]


def rough_words(
    segments: list[Segment], logprobs: list[float], queries: Tensor | None, search: Search, window: Window
) -> list[list[Word]] | None:
    """The words of each of `segments` without their marks, placed by the `queries` that chose them, if given."""
    frames = frames_of(window) // _POOLED
    if not frames or queries is None:
        return None
    affinity = standardised(torch.cat(list(attention(search, queries, frames, _POOLED)))).sum(0)
    groups = _split([search.context.vocabulary.text_tokens(each.tokens) for each in segments], logprobs, search)
    _set_times(groups, [onset * _POOLED for onset in dtw_onsets(-affinity.double().numpy())], window)
    return [[span.as_word() for span in group if word_key(span.text)] for group in groups]


def words_of(
    segments: list[Segment], logprobs: list[float], search: Search, forced_pass: ForcedPass, window: Window
) -> list[list[Word]]:
    """The words of each of a window's `segments` where the alignment puts them, whatever the segments' own times."""
    texts = [search.context.vocabulary.text_tokens(segment.tokens) for segment in segments]
    groups = _spans(texts, logprobs, search, forced_pass, window)
    return [[span.as_word() for span in _attach_punctuation(group, search)] for group in groups]


def time_words(result: Result, search: Search, forced_pass: ForcedPass, window: Window) -> list[tuple[Word, list[int]]]:
    """The words of `result`, each with its own tokens. In the window they come after those of the search's prefix."""
    vocabulary = search.context.vocabulary
    logprobs = [0.0] * len(search.prefix) + result.text_logprobs(vocabulary)
    _, group = _spans([search.prefix, vocabulary.text_tokens(result.tokens)], logprobs, search, forced_pass, window)
    return [(span.as_word(), span.tokens) for span in _attach_punctuation(group, search)]


def _prompt(search: Search) -> list[int]:
    """What a forced pass reads before the text."""
    return search.context.vocabulary.prompt(str(search.language), str(search.context.options.task), timestamps=False)


def _spans(
    texts: list[list[int]], logprobs: list[float], search: Search, forced_pass: ForcedPass, window: Window
) -> list[list[_Span]]:
    """The words and marks of each of a window's `texts`, timed roughly by their own tokens."""
    groups = _split(texts, logprobs, search)
    _set_times(groups, _align(list(itertools.chain(*texts)), search, forced_pass, frames_of(window)), window)
    spans = list(itertools.chain(*groups))

    # Alignment gives every frame to some token, so the words beside a pause swallow it. They are cut back to twice
    # the length of a typical word.
    typical = min(0.7, statistics.median([span.end - span.start for span in spans if span.end > span.start] or [0.0]))
    for before, span in itertools.pairwise(spans):
        if span.text in _SENTENCE_ENDS:
            span.end = min(span.end, span.start + 2 * typical)
        elif before.text in _SENTENCE_ENDS:
            span.start = max(span.start, span.end - 2 * typical)
    return groups


def _set_times(groups: list[list[_Span]], onsets: list[int], window: Window) -> None:
    """Time each word from the frame at which its first token starts to that of the next word's."""
    times = [window.start / SAMPLE_RATE + onset * SECONDS_PER_TIMESTAMP for onset in onsets]
    first = 0
    for span in itertools.chain(*groups):
        span.start = times[first]
        first += len(span.tokens)
        span.end = times[first]


def _split(texts: list[list[int]], logprobs: list[float], search: Search) -> list[list[_Span]]:
    """The words and marks of each of `texts`, which have no times yet."""
    context = search.context
    language = context.written_language(search.language)
    tokens = list(itertools.chain(*texts))
    groups = []
    first = 0
    for text in texts:
        groups.append(list[_Span]())
        for word, count in context.vocabulary.split_words(text, language):
            probability = statistics.fmean(map(math.exp, logprobs[first : first + count]))
            groups[-1].append(_Span(word, tokens[first : first + count], 0.0, 0.0, min(probability, 1.0)))
            first += count
    return groups


def _align(tokens: list[int], search: Search, forced_pass: ForcedPass, frames: int) -> list[int]:
    """The frame at which each token starts, the end token included."""
    context = search.context
    prompt = _prompt(search)
    # Nothing is predicted from the end token, so it is left out where the text fills the decoder.
    queries = forced_pass([*prompt, *tokens, context.vocabulary.end][: context.runtime.shape.text_positions])
    predicting = slice(len(prompt) - 1, len(prompt) + len(tokens))
    heads = [head for layer in attention(search, queries, frames) for head in standardised(layer)]
    affinity = torch.stack([median_of_seven(head[predicting]) for head in heads]).sum(0)
    return dtw_onsets(-affinity.cpu().double().numpy())


def median_of_seven(rows: Tensor) -> Tensor:
    """A running median along each of `rows`, reflected at the ends."""
    if rows.shape[1] <= 3:
        return rows
    padded = torch.nn.functional.pad(rows, (3, 3), mode="reflect")
    values = [padded[:, shift : shift + rows.shape[1]] for shift in range(7)]
    for low, high in _MEDIAN_NETWORK:
        values[low], values[high] = torch.minimum(values[low], values[high]), torch.maximum(values[low], values[high])
    return values[3]


def _attach_punctuation(spans: list[_Span], search: Search) -> list[_Span]:
    """Join opening marks to the next word and closing marks to the last one. A word keeps its own times.

    Where words have spaces, what follows an apostrophe or a hyphen is part of the word before.
    """
    context = search.context
    spaced = context.second_thoughts and context.written_language(search.language) not in UNSPACED
    words: list[_Span] = []
    opening = ""
    opening_tokens: list[int] = []
    for index, span in enumerate(spans, 1):
        if span.text.startswith(" ") and span.text.strip() in context.opening_marks and index < len(spans):
            opening += span.text
            opening_tokens += span.tokens
        elif words and not opening and not span.text.strip(context.closing_marks):
            words[-1].text += span.text
            words[-1].tokens += span.tokens
        elif words and not opening and spaced and not span.text[:1].isspace():
            words[-1].text += span.text
            words[-1].tokens += span.tokens
            words[-1].end = span.end
            words[-1].probability = min(words[-1].probability, span.probability)
        else:
            words.append(dataclasses.replace(span, text=opening + span.text, tokens=opening_tokens + span.tokens))
            opening = ""
            opening_tokens = []
    return words
