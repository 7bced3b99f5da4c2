"""One window, from its jobs to the words that can be believed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import notice_on, span_of
from shardwright.speech.model import Steps
from shardwright.speech.notice import Notice
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.recognizer.evidence import holds_speech
from shardwright.speech.recognizer.protocol import Utterance
from shardwright.speech.recognizer.words import SpelledWord, words_of
from shardwright.speech.vad.energy import last_pause
from shardwright.speech.vad.regions import within
from shardwright.speech.vad.windows import Window

Heard = tuple[list[SpelledWord], list[Notice]]

# In samples.
_SHORTEST = SAMPLE_RATE // 4  # A network's strided convolutions leave no frame of much less.
_SHORTEST_SPLIT = 2 * SAMPLE_RATE
_PASSED_OVER = SAMPLE_RATE * 3 // 2  # So much speech between two words is no long word, nor an "um".
_FRINGE = SAMPLE_RATE * 3 // 20

_TRIES = 3


def hear(
    window: Window, language: str | None, options: TranscribeOptions, since: int = 0, tries: int = _TRIES
) -> Steps[Heard]:
    """The words of `window`, and what there is to say of them.

    A network may pass over a second voice, a word amid noise, or all of a window that starts within a sentence. So
    speech after the sample `since` that got no words is heard again on its own, and if need be in halves. The engine's
    own check would do so only for the plainest speech.
    """
    words, notices = yield from _hear_whole(window, language, options)
    if notices or tries == 1:
        return words, notices
    for part in list(_passed_over(window, words, since)):
        more, said = yield from hear(part, language, options, since, tries - 1)
        words += more
        notices += said
    return sorted(words, key=lambda each: each.word.start), notices


def _passed_over(window: Window, words: Sequence[SpelledWord], since: int) -> Iterator[Window]:
    sure = [stretch for stretch in window.stretches or () if stretch.sure]
    edges = [window.start, *(edge for each in words for edge in span_of(each.word)), window.end]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        missed = within(sure, max(start, since), end)
        if not missed or ((words or since > window.start) and sum(each.length for each in missed) < _PASSED_OVER):
            continue
        part = window.part(max(missed[0].start - _FRINGE, start), min(missed[-1].end + _FRINGE, end))
        if len(window.samples) - len(part.samples) > 2 * _FRINGE:
            yield part
        elif len(part.samples) > _SHORTEST_SPLIT:
            yield from part.halves()


def _hear_whole(window: Window, language: str | None, options: TranscribeOptions) -> Steps[Heard]:
    """A window whose text does not fit the network's room is heard in two parts."""
    samples = np.pad(window.samples, (0, max(_SHORTEST - len(window.samples), 0)))
    (tokens,) = yield [Utterance(samples, language, options)]
    cut_short = bool(tokens) and tokens[-1].cut_short
    if cut_short and options.max_new_tokens is None and len(samples) > 2 * _SHORTEST_SPLIT:
        edge = window.start + last_pause(samples[: len(samples) * 3 // 5])
        words, notices = yield from _hear_whole(window.part(window.start, edge), language, options)
        later_words, later_notices = yield from _hear_whole(window.part(edge, window.end), language, options)
        return words + later_words, notices + later_notices
    words = words_of(tokens, window)
    if words and not holds_speech(window, [each.word for each in words]):
        text = "".join(each.word.word for each in words).strip()[:60]
        return [], [notice_on(window, "dropped", f'The sound does not seem to be speech, so "{text}" was left out.')]
    if cut_short:
        message = "The model reached its limit of tokens here, so the text may repeat itself or lack its end."
        return words, [notice_on(window, "doubted", message)]
    return words, []
