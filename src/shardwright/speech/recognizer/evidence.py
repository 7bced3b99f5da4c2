"""Whether what a network wrote for a window was said in it."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.speech.coverage import bare_words
from shardwright.speech.transcript.segment import Word
from shardwright.speech.vad.windows import Window

_MANY_WORDS = 4


def holds_speech(window: Window, words: Sequence[Word]) -> bool:
    """The less the detector heard, the more it takes."""
    different = {bare for word in words for bare in bare_words(word.word)}
    return not window.doubtful or len(different) >= (1 if window.stretches else _MANY_WORDS)
