"""A network that hears each beep as the name of its pitch, in two tokens."""

import torch

from shardwright import SpeechEngine
from shardwright.speech.devices import settle
from shardwright.speech.options import RuntimeOptions
from shardwright.speech.recognizer.family import Recognizer
from shardwright.speech.recognizer.protocol import Network, Token
from shardwright.speech.vad.windows import Window
from tests.speech.engine.beeps import PITCHES, BeepModel


class Pitches(Network):
    name = "pitches"
    device = torch.device("cpu")
    window_seconds = 10.0
    languages = frozenset({"en", "de"})
    timed = True
    honours = frozenset({"hotwords"})

    def __init__(self, **attributes):
        self.options = settle(RuntimeOptions(device="cpu"))
        self.calls = []
        vars(self).update(attributes)

    def recognize(self, utterances):
        self.calls.append([len(each.samples) / 16000 for each in utterances])
        return [self.tokens(each.samples) for each in utterances]

    def tokens(self, samples):
        tokens = []
        for word in BeepModel().recognise(Window(0, samples)):
            number = 2 * list(PITCHES).index(word.word.strip())
            middle = (word.start + word.end) / 2
            tokens += [
                Token(number, word.word[:3], word.start, middle),
                Token(number + 1, word.word[3:], middle, word.end),
            ]
        return tokens if self.timed else [token._replace(start=None, end=None) for token in tokens]


def pitch_engine(batch_size=None, **attributes):
    return SpeechEngine(Recognizer(Pitches(**attributes)), batch_size=batch_size)
