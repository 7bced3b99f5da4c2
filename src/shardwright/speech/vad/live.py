"""The speech in the seconds of live audio that are held."""

from __future__ import annotations

import numpy as np

from shardwright.speech.options import TranscribeOptions
from shardwright.speech.vad.energy import FRAME, silences, sounding
from shardwright.speech.vad.regions import Stretch, find_stretches, within
from shardwright.speech.vad.windows import Window


def extended(held: Window, samples: np.ndarray, options: TranscribeOptions) -> Window:
    """`held` with `samples` after it, and with its sure speech. Without the detector, all sound counts as that."""
    audio = Window(held.start, np.concatenate([held.samples, samples]))
    if not len(audio.samples):
        return Window(audio.start, audio.samples, ())
    if options.detects_voice:
        stretches = tuple(stretch for stretch in find_stretches(audio.samples, audio.start) if stretch.sure)
    else:
        sound = sounding(audio.samples) if options.energy_gate else np.ones(len(audio.samples) // FRAME + 1, bool)
        runs = (Stretch(audio.start + start, audio.start + end, 1.0, True) for start, end in silences(~sound))
        stretches = within(runs, audio.start, audio.end)
    return Window(audio.start, audio.samples, stretches)
