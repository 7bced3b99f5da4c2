"""Follows a recording as it is read, and at its end says who spoke when. It keeps embeddings, and no sound."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.speakers.clustering import identify
from shardwright.speech.speakers.models import FRAME, WINDOW, load_models
from shardwright.speech.speakers.turns import spans
from shardwright.speech.speakers.windows import HOP, LocalSpeaker, local_speakers
from shardwright.speech.speakers.words import with_speakers
from shardwright.speech.transcript.transcript import Transcript, Turn

_STEP = HOP * FRAME
_WINDOWS_FOR_THREAD = 4  # In one batch. With fewer, threads that got quiet windows would wait for the others.
_MOST_WINDOWS = 64


class Diarizer:
    """Finds the speakers of one recording. `threads` is asked, before each batch, how many threads it may use."""

    def __init__(self, options: TranscribeOptions, threads: Callable[[], int]) -> None:
        self._models = load_models(options.speaker_model)
        self._options = options
        self._threads = threads
        edges = [round(seconds * SAMPLE_RATE) for seconds in options.clip_timestamps or [0]]
        self._clips = list(itertools.zip_longest(edges[::2], edges[1::2], fillvalue=math.inf))
        self._held: list[np.ndarray] = []  # From the start of the next window on.
        self._length = 0
        self._windows = 0
        self._speakers: list[LocalSpeaker] = []

    def hear(self, block: np.ndarray) -> bool:
        """Take the next samples, or `[channels, samples]`. True if that made a batch, which took a while."""
        self._held.append(self._within_clips(np.atleast_2d(block)))
        self._length += block.shape[-1]
        ready = (self._length - WINDOW) // _STEP + 1 - self._windows
        if ready * len(self._held[0]) < min(_WINDOWS_FOR_THREAD * self._threads(), _MOST_WINDOWS):
            return False
        self._work(ready)
        return True

    def turns(self) -> list[Turn]:
        """The turns of all that was heard. Their speakers are told apart, but not yet numbered in any order."""
        if self._held:
            self._work(max(math.ceil((self._length - 2 * _STEP) / _STEP), 0) + 1 - self._windows)
            self._held = []
        speakers = sorted(self._speakers, key=lambda speaker: (speaker.channel, speaker.window))
        people = identify(speakers, *self._options.speaker_range)
        turns: list[Turn] = []
        for channel, own in itertools.groupby(speakers, lambda speaker: speaker.channel):
            label = channel if self._options.channels == "split" else None
            for person, *span in spans(list(own), people, self._windows):
                turns += [
                    Turn(start=start, end=end, speaker=f"#{person}", channel=label)
                    for start, end in self._clipped(*span)
                ]
        return sorted(turns, key=lambda turn: turn.start)

    def label(self, transcript: Transcript) -> Transcript:
        """Give the speakers to the `transcript` of all that was heard."""
        return with_speakers(transcript, self.turns(), self._options.speaker_range[0])

    def _within_clips(self, planes: np.ndarray) -> np.ndarray:
        """Silence stands for what was not asked for, and costs nothing."""
        kept = np.zeros_like(planes)
        for start, end in self._clips:
            part = slice(*(int(min(max(edge - self._length, 0), planes.shape[1])) for edge in (start, end)))
            kept[:, part] = planes[:, part]
        return kept

    def _clipped(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        for first, last in self._clips:
            part = max(start, first / SAMPLE_RATE), min(end, min(last, self._length) / SAMPLE_RATE)
            if part[0] < part[1]:
                yield part

    def _work(self, count: int) -> None:
        """Find the speakers of the next `count` windows of each channel. The last may reach past the end."""
        planes = np.concatenate(self._held, axis=1)

        def work(place: tuple[int, int]) -> list[LocalSpeaker]:
            channel, index = place
            samples = planes[channel, index * _STEP :][:WINDOW]
            padded = np.pad(samples, (0, WINDOW - len(samples)))
            return local_speakers(self._models, channel, self._windows + index, padded)

        with ThreadPoolExecutor(self._threads(), "shardwright-speakers") as pool:
            found = list(pool.map(work, itertools.product(range(len(planes)), range(count))))
        self._speakers += itertools.chain.from_iterable(found)
        self._windows += count
        self._held = [planes[:, count * _STEP :].copy()]
