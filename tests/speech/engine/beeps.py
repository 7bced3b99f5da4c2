"""A whole family of speech models: it hears each beep as the name of its pitch."""

import numpy as np

from shardwright import OptionError, Segment, Word
from shardwright.speech.model import DecodeContext, Decoded, SpeechModel
from shardwright.speech.options import TranscribeOptions

RATE = 16000
PITCHES = {"low": 300, "middle": 900, "high": 2700}


def beeps(*names):
    """A beep of half a second at the start of each second."""
    tones = [np.sin(np.arange(RATE // 2) * 2 * np.pi * PITCHES[name] / RATE) / 2 for name in names]
    return np.concatenate([np.pad(tone, (0, RATE // 2)) for tone in tones]).astype(np.float32)


class BeepModel(SpeechModel):
    def __init__(self):
        self.running = []

    def context(self, options):
        return DecodeContext(TranscribeOptions(**{**options, "vad_filter": False}), window_size=4 * RATE)

    def language(self, given):
        if given not in (None, "en"):
            raise OptionError(f"This model knows only English, not {given}.")
        return "en"

    def transcribe(self, context, window, prior):
        (words,) = yield [lambda: self.recognise(window)]
        if not words:
            return Decoded([], "en", window.end)
        text = "".join(word.word for word in words)
        return Decoded([Segment(start=words[0].start, end=words[-1].end, text=text, words=words)], "en", window.end)

    def recognise(self, window):
        loud = np.convolve(np.abs(window.samples) > 0.1, np.ones(80), "same") > 0
        words = []
        for start, end in np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2).tolist():
            hertz = np.abs(np.fft.rfft(window.samples[start:end])).argmax() * RATE / (end - start)
            name = min(PITCHES, key=lambda name: abs(PITCHES[name] - hertz))
            start, end = (round((window.start + sample) / RATE, 1) for sample in (start, end))
            words.append(Word(word=f" {name}", start=start, end=end, probability=1.0))
        return tuple(words)

    def admit(self, jobs):
        self.running += jobs

    def step(self):
        return [(job, job()) for job in self.running]

    def reset(self):
        self.running.clear()

    def release(self, job):
        self.running.remove(job)
