"""Windows and results whose every measure a test chooses."""

import numpy as np

from shardwright.speech.vad.regions import Stretch
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result
from tests.speech.sounds import SECOND


def stretch(start, end, confidence=0.99, sure=True, word=False):
    return Stretch(round(start * SECOND), round(end * SECOND), confidence, sure, word)


def window(*stretches, seconds=30):
    return Window(0, np.zeros(round(seconds * SECOND), np.float32), stretches)


def result(tokens, **measures):
    usual = {"temperature": 0.0, "avg_logprob": -0.3, "compression_ratio": 1.0, "no_speech_prob": 0.1}
    return Result(tokens=tokens, logprobs=[0.0] * len(tokens), **usual | measures)
