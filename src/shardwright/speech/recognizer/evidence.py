"""Whether what a network wrote for a window was said in it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from shardwright.speech.coverage import bare_words, span_of, speech_in
from shardwright.speech.transcript.segment import Word
from shardwright.speech.vad.regions import MARGIN, within
from shardwright.speech.vad.windows import Window

# For noise, these networks write an exclamation or a stock phrase, and are unsure of it. Each figure is the least mean
# probability of the words, where the detector heard speech but faintly, where it only suspected some, and elsewhere.
_FAINT = 0.35
_SUSPECTED = 0.6
_UNSUSPECTED = 0.7
_SURE = 0.7  # Speech in its own languages mostly gets over 0.8, and in others about 0.6.
_MANY_WORDS = 4  # Different ones. Where it suspected nothing, as in a song, it also takes these.


def holds_speech(window: Window, words: Sequence[Word]) -> bool:
    """The less the detector heard, the more it takes."""
    if window.stretches is None or speech_in(window, window.start, window.end):
        return True
    different = {bare for word in words for bare in bare_words(word.word)}
    probability = statistics.fmean(word.probability for word in words)
    if not window.doubtful:
        return bool(different) and probability >= _FAINT
    if len(different) < _MANY_WORDS:
        return bool(different) and probability >= _SUSPECTED and _are_suspected(window, words)
    return probability >= (_SUSPECTED if window.stretches else _UNSUSPECTED)


def is_guesswork(words: Sequence[Word]) -> bool:
    """Whether the network was unsure of a whole sentence, as it is of speech in a language that it lacks."""
    return len(words) > _MANY_WORDS and statistics.fmean(word.probability for word in words) < _SURE


def _are_suspected(window: Window, words: Sequence[Word]) -> bool:
    """Whether the words are where the detector suspected some."""
    start = span_of(words[0])[0] - MARGIN
    return bool(within(window.stretches or (), start, span_of(words[-1])[1] + MARGIN))
