"""Where a recording has a voice, and how sure that is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.energy import voice_band
from shardwright.speech.vad.silero import CHUNK, Silero

MARGIN = SAMPLE_RATE * 2 // 5
"""Kept on either side of a voice, since the detector misses the faint ends of words."""

_SECOND = SAMPLE_RATE // CHUNK
_ONSET = 0.5  # A stretch reaches this probability, and lasts while it stays above the next one. Both are Silero's own.
_OFFSET = 0.35
_SHORTEST = 4  # Frames. No word is shorter.
_CERTAIN = 0.9
_CLEAR = 0.93  # The mean probability of plain speech. Singing and speech under music get less.
_LONE_WORD = 0.7
_CONTRAST = 4  # How many times a lone word's power exceeds that of the sound around it.
_LEVEL = 10 ** (-26 / 10)  # The detector misses quiet speech, so that is raised to this power.
_MOST_GAIN = 10 ** (70 / 20)


@dataclass(frozen=True)
class Stretch:
    """Samples `start` to `end`, which the detector takes for speech with the mean probability `confidence`.

    Attributes:
        sure: It is long, or stands out as a lone word does, or others link it to such a one. Music and noises give
            short stretches too, so Whisper must settle the rest.
        word: It is short, and sure on its own merits.
        power: That of its loudest frame.
    """

    start: int
    end: int
    confidence: float
    sure: bool
    word: bool = False
    power: float = 1.0

    @property
    def length(self) -> int:
        """Its length in samples."""
        return self.end - self.start

    @property
    def clear(self) -> bool:
        """Whether it is plain speech."""
        return self.confidence >= _CLEAR


def clear_speech(stretches: Iterable[Stretch]) -> int:
    """How many of their samples are plain speech."""
    return sum(stretch.length for stretch in stretches if stretch.clear)


def find_stretches(samples: np.ndarray, origin: int = 0) -> list[Stretch]:
    """The stretches of speech in `samples`, whose first is the recording's sample `origin`."""
    # The detector lags by a frame or two, so silence follows.
    frames = np.pad(voice_band(samples), (0, -len(samples) % CHUNK + 2 * CHUNK)).reshape(-1, CHUNK)
    centred = frames - frames.mean(1, keepdims=True)
    power = np.einsum("ij,ij->i", centred, centred) / CHUNK
    nearby = sliding_window_view(np.pad(power, _SECOND), 2 * _SECOND + 1).max(1)
    probabilities = Silero().feed(raised(centred, nearby))

    voiced = probabilities >= _OFFSET
    found = []
    for first, last in np.flatnonzero(np.diff(voiced, prepend=False, append=False)).reshape(-1, 2).tolist():
        heard = probabilities[first:last]
        if len(heard) < _SHORTEST or heard.max() < _ONSET or first * CHUNK >= len(samples):
            continue
        long = len(heard) >= _SECOND or (heard > _CERTAIN).sum() >= _SECOND // 2
        sure = bool(long or (heard.max() >= _LONE_WORD and _stands_out(power, voiced, first, last)))
        span = (origin + first * CHUNK, origin + min(last * CHUNK, len(samples)))
        word = sure and len(heard) < _SECOND
        found.append(Stretch(*span, float(heard.mean()), sure, word, float(power[first:last].max())))
    return _linked(found)


def raised(frames: np.ndarray, power: np.ndarray) -> np.ndarray:
    """The samples of `frames` at a level that the detector hears, given the `power` of the loudest frame near each."""
    gains = np.sqrt(_LEVEL / power.clip(_LEVEL / _MOST_GAIN**2, _LEVEL))
    return (frames * gains[:, None]).ravel()


def within(stretches: Iterable[Stretch], start: int, end: int) -> tuple[Stretch, ...]:
    """The parts of `stretches` between two samples."""
    parts = (replace(stretch, start=max(stretch.start, start), end=min(stretch.end, end)) for stretch in stretches)
    return tuple(part for part in parts if part.length > 0)


def phrases(stretches: Sequence[Stretch], pause: int, least: int) -> list[tuple[int, int]]:
    """Their starts and ends, once they are joined across pauses under `pause` and up to a length of `least`."""
    spans: list[tuple[int, int]] = []
    for stretch in stretches:
        if spans and (stretch.start - spans[-1][1] < pause or spans[-1][1] - spans[-1][0] < least):
            spans[-1] = (spans[-1][0], stretch.end)
        else:
            spans.append((stretch.start, stretch.end))
    return spans


def _stands_out(power: np.ndarray, voiced: np.ndarray, first: int, last: int) -> bool:
    """Whether these frames are much louder than nearly all other sound within two seconds, but for their own fringe."""
    other = ~voiced
    other[max(first - _SECOND // 4, 0) : last + _SECOND // 4] = False
    around = slice(max(first - 2 * _SECOND, 0), last + 2 * _SECOND)
    background = power[around][other[around]]
    return not len(background) or power[first:last].max() > _CONTRAST * np.quantile(background, 0.9)


def _linked(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Under noise a sentence falls into short stretches, so a sure one vouches for all that follow it closely."""
    chains = [within(stretches, start, end) for start, end in phrases(stretches, SAMPLE_RATE, 0)]
    return [replace(stretch, sure=any(other.sure for other in chain)) for chain in chains for stretch in chain]
