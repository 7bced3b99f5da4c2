"""Decoded frames, and the silence between them, as blocks at 16 kHz."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from shardwright.speech.audio.clock import Clock
from shardwright.speech.audio.packets import DecodedFrame
from shardwright.speech.audio.source import SAMPLE_RATE, AudioBlock

if TYPE_CHECKING:
    import av


class _Stretch:
    """Unbroken frames of one rate, sample format and layout."""

    def __init__(self, first: av.AudioFrame, size: int) -> None:
        import av

        self.channels = len(first.layout.channels)
        self.layout = first.layout.name
        self._setup = (first.sample_rate, first.format.name, self.layout)
        self._resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=size)
        # A call to the resampler costs as much as decoding a frame, so it gets a quarter of a block at a time.
        self._queue = av.AudioFifo()
        self._samples_per_call = size * first.sample_rate // (4 * SAMPLE_RATE)

    def takes(self, frame: av.AudioFrame) -> bool:
        return self._setup == (frame.sample_rate, frame.format.name, frame.layout.name)

    def add(self, frame: av.AudioFrame) -> list[AudioBlock]:
        frame.pts = None
        self._queue.write(frame)
        return self._drain() if self._queue.samples >= self._samples_per_call else []

    def finish(self) -> list[AudioBlock]:
        return self._drain() + self._convert(None)

    def _drain(self) -> list[AudioBlock]:
        frame = self._queue.read()
        if frame is None:
            return []
        frame.pts = None
        return self._convert(frame)

    def _convert(self, frame: av.AudioFrame | None) -> list[AudioBlock]:
        outputs = self._resampler.resample(frame)
        return [AudioBlock(output.to_ndarray().reshape(output.samples, -1), self.layout) for output in outputs]


def resample(clock: Clock, decoded: Iterator[DecodedFrame], size: int) -> Iterator[AudioBlock]:
    """Blocks of at most `size` samples, from where `clock` stands."""
    stretch = None
    position = round(clock.now * SAMPLE_RATE)
    for silence, frame in clock.place(decoded):
        # Joined files and broadcasts change their rate or channels midway.
        if frame is not None and (stretch is None or silence or not stretch.takes(frame)):
            ended = stretch
            stretch = _Stretch(frame, size)
        else:
            ended = stretch if frame is None else None
        if ended:
            for block in ended.finish():
                position += len(block.samples)
                yield block
        if silence and stretch:
            # Up to the clock, and not by `silence`, so that rounding does not add up over many gaps.
            end = round((clock.now - (0 if frame is None else frame.samples / frame.sample_rate)) * SAMPLE_RATE)
            for start in range(position, end, size):
                yield AudioBlock(np.zeros((min(size, end - start), stretch.channels), np.float32), stretch.layout)
            position = max(position, end)
        if frame is None or stretch is None:
            stretch = None
            continue
        for block in stretch.add(frame):
            position += len(block.samples)
            yield block
    if stretch:
        yield from stretch.finish()
