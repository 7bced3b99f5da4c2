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
from shardwright.speech.vad.windows import Window

_SHORTEST = SAMPLE_RATE // 4  # A network's strided convolutions leave no frame of much less.


def hear(
    window: Window, language: str | None, options: TranscribeOptions
) -> Steps[tuple[list[SpelledWord], list[Notice]]]:
    """The words of `window`, and what there is to say of them."""
    samples = np.pad(window.samples, (0, max(_SHORTEST - len(window.samples), 0)))
    (tokens,) = yield [Utterance(samples, language, options)]
    words = words_of(tokens, window)
    if words and not holds_speech(window, [each.word for each in words]):
        text = "".join(each.word.word for each in words).strip()[:60]
        return [], [notice_on(window, "dropped", f'The sound does not seem to be speech, so "{text}" was left out.')]
    return words, []
