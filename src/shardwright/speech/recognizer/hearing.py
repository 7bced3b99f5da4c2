"""One window, from its job to the words that can be believed."""

from __future__ import annotations

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import notice_on
from shardwright.speech.model import Steps
from shardwright.speech.notice import Notice
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.recognizer.evidence import holds_speech
from shardwright.speech.recognizer.protocol import Utterance
from shardwright.speech.recognizer.words import SpelledWord, words_of
from shardwright.speech.vad.energy import last_pause
from shardwright.speech.vad.windows import Window

_SHORTEST = SAMPLE_RATE // 4  # A network's strided convolutions leave no frame of much less.
_SHORTEST_SPLIT = 4 * SAMPLE_RATE
_CLOSE = SAMPLE_RATE * 3 // 20


def hear(
    window: Window, language: str | None, options: TranscribeOptions
) -> Steps[tuple[list[SpelledWord], list[Notice]]]:
    """The words of `window`, and what there is to say of them. One whose text does not fit is heard in two parts."""
    samples = np.pad(window.samples, (0, max(_SHORTEST - len(window.samples), 0)))
    (tokens,) = yield [Utterance(samples, language, options)]
    cut_short = bool(tokens) and tokens[-1].cut_short
    if cut_short and options.max_new_tokens is None and len(samples) > _SHORTEST_SPLIT:
        edge = window.start + last_pause(samples[: len(samples) * 3 // 5])
        words, notices = yield from hear(window.part(window.start, edge), language, options)
        later_words, later_notices = yield from hear(window.part(edge, window.end), language, options)
        return words + later_words, notices + later_notices
    words = words_of(tokens, window)
    if not words and window.stretches and not window.doubtful:
        # A word or two amid seconds of noise are taken for a part of it.
        close = window.part(window.stretches[0].start - _CLOSE, window.stretches[-1].end + _CLOSE)
        if len(window.samples) - len(close.samples) > 2 * _CLOSE:
            return (yield from hear(close, language, options))
    if words and not holds_speech(window, [each.word for each in words]):
        text = "".join(each.word.word for each in words).strip()[:60]
        return [], [notice_on(window, "dropped", f'The sound does not seem to be speech, so "{text}" was left out.')]
    if cut_short:
        message = "The model reached its limit of tokens here, so the text may repeat itself or lack its end."
        return words, [notice_on(window, "doubted", message)]
    return words, []
