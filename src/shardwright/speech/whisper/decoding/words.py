"""Word times, from where the decoder's alignment heads look while it reads the text."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.transcript.transcript import Segment, Word
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.decoding.dtw import dtw_onsets
from shardwright.speech.whisper.decoding.letters import time_letters
from shardwright.speech.whisper.decoding.search import ForcedPass
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP

_SENTENCE_ENDS = frozenset(".。!！?？")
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
    segments: list[Segment], forced_pass: ForcedPass, context: WhisperContext, language: str, window: Window
) -> list[Segment]:
    """The `segments` of `window`, which each have text, with their words and with their ends moved to their words'."""
    texts = [context.vocabulary.text_tokens(segment.tokens) for segment in segments]
    tokens = list(itertools.chain(*texts))
    prompt = context.vocabulary.prompt(language, str(context.options.task), timestamps=False)
    logits, _ = forced_pass([*prompt, *tokens[:-1]], (), True)
    probabilities = _probabilities(logits[len(prompt) - 1 :], tokens, context)
    split = _split(texts, [0.0] * (len(tokens) + 1), probabilities, context, language)
    groups = [_attach_punctuation(group, context, language) for group in split]
    spans = list(itertools.chain(*groups))
    times = time_letters([(span.text, span.tokens) for span in spans], prompt, forced_pass, context, window)
    for span, (start, end) in zip(spans, times, strict=True):
        span.start = round(start, 2)
        span.end = round(end, 2)
    return [
        dataclasses.replace(segment, start=group[0].start, end=group[-1].end, words=tuple(map(_Span.as_word, group)))
        for segment, group in zip(segments, groups, strict=True)
    ]


def words_of(
    segments: list[Segment],
    forced_pass: ForcedPass,
    context: WhisperContext,
    language: str,
    window: tuple[float, float],
) -> list[list[Word]]:
    """The words of each of a window's `segments` where the alignment puts them, whatever the segments' own times.

    They have no probabilities, which would cost a third of the pass.
    """
    texts = [context.vocabulary.text_tokens(segment.tokens) for segment in segments]
    groups = _spans(texts, forced_pass, context, language, window, scored=False)
    return [[span.as_word() for span in _attach_punctuation(group, context, language)] for group in groups]


def time_words(
    prefix: list[int],
    tokens: list[int],
    forced_pass: ForcedPass,
    context: WhisperContext,
    language: str,
    window: tuple[float, float],
) -> list[tuple[Word, list[int]]]:
    """The words of the text `tokens`, each with its own tokens. In the window they come after those of `prefix`."""
    _, group = _spans([prefix, tokens], forced_pass, context, language, window)
    return [(span.as_word(), span.tokens) for span in _attach_punctuation(group, context, language)]


def _spans(
    texts: list[list[int]],
    forced_pass: ForcedPass,
    context: WhisperContext,
    language: str,
    window: tuple[float, float],
    scored: bool = True,
) -> list[list[_Span]]:
    """The words and marks of each of a window's `texts`, timed roughly by their own tokens."""
    vocabulary = context.vocabulary
    task = str(context.options.task)
    tokens = list(itertools.chain(*texts))
    prompt = vocabulary.prompt(language, task, timestamps=False)
    frames = max(1, int((window[1] - window[0]) / SECONDS_PER_TIMESTAMP + 1e-6))
    onsets, probabilities = _align(forced_pass, context, prompt, tokens, frames, scored)
    times = [window[0] + onset * SECONDS_PER_TIMESTAMP for onset in onsets]
    groups = _split(texts, times, probabilities, context, language)

    # Alignment gives every frame to some token, so the words beside a pause swallow it. They are cut back to twice
    # the length of a typical word.
    spans = list(itertools.chain(*groups))
    typical = min(0.7, statistics.median([span.end - span.start for span in spans if span.end > span.start] or [0.0]))
    for before, span in itertools.pairwise(spans):
        if span.text in _SENTENCE_ENDS:
            span.end = min(span.end, span.start + 2 * typical)
        elif before.text in _SENTENCE_ENDS:
            span.start = max(span.start, span.end - 2 * typical)
    return groups


def _split(
    texts: list[list[int]], times: list[float], probabilities: list[float], context: WhisperContext, language: str
) -> list[list[_Span]]:
    """The words and marks of each of `texts`, from each token's time and probability."""
    tokens = list(itertools.chain(*texts))
    groups = []
    first = 0
    for text in texts:
        groups.append(list[_Span]())
        for word, count in context.vocabulary.split_words(
            text, language if context.options.task == "transcribe" else "en"
        ):
            mean = statistics.fmean(probabilities[first : first + count])
            groups[-1].append(_Span(word, tokens[first : first + count], times[first], times[first + count], mean))
            first += count
    return groups


def _align(
    forced_pass: ForcedPass, context: WhisperContext, prompt: list[int], tokens: list[int], frames: int, scored: bool
) -> tuple[list[int], list[float]]:
    """The frame at which each token starts, the end token included, and each token's probability."""
    vocabulary = context.vocabulary
    # Nothing is predicted from the end token, so it is left out where the text fills the decoder.
    logits, scores = forced_pass(
        [*prompt, *tokens, vocabulary.end][: context.runtime.shape.text_positions], context.heads, scored
    )
    predicting = slice(len(prompt) - 1, len(prompt) + len(tokens))
    probabilities = _probabilities(logits[predicting][:-1], tokens, context) if scored else [math.nan] * len(tokens)
    affinity = scores.new_zeros(len(tokens) + 1, min(frames, scores.shape[-1]))
    for head in scores:
        attention = head[:, :frames].softmax(1)
        centred = attention - attention.mean(0)
        spread = centred.square().mean(0).sqrt().clamp_(min=1e-30)
        affinity += median_of_seven(centred[predicting] / spread)
    return dtw_onsets(-affinity.cpu().double().numpy()), probabilities


def _probabilities(logits: Tensor, tokens: list[int], context: WhisperContext) -> list[float]:
    """The probability of each of `tokens`, among the text tokens."""
    vocabulary = context.vocabulary
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    text_logits = logits[:, : vocabulary.end]
    if vocabulary.added_text:
        text_logits = torch.cat([text_logits, logits[:, vocabulary.added_text]], 1)
    peak = text_logits.amax(1)
    return ((chosen - peak).exp() / text_logits.sub_(peak[:, None]).exp_().sum(1)).tolist()


def median_of_seven(rows: Tensor) -> Tensor:
    """A running median along each of `rows`, reflected at the ends."""
    if rows.shape[1] <= 3:
        return rows
    padded = torch.nn.functional.pad(rows, (3, 3), mode="reflect")
    values = [padded[:, shift : shift + rows.shape[1]] for shift in range(7)]
    for low, high in _MEDIAN_NETWORK:
        values[low], values[high] = torch.minimum(values[low], values[high]), torch.maximum(values[low], values[high])
    return values[3]


def _attach_punctuation(spans: list[_Span], context: WhisperContext, language: str) -> list[_Span]:
    """Join opening marks to the next word and closing marks to the last one. A word keeps its own times.

    Where words have spaces, what follows an apostrophe or a hyphen is part of the word before.
    """
    spaced = context.second_thoughts and (language not in UNSPACED or context.options.task == "translate")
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
