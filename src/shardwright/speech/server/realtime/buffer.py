"""A session's input audio buffer: from a client's bytes to the samples of each turn."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE, Resampler
from shardwright.speech.server.realtime.settings import PCM, Settings
from shardwright.speech.server.samples import SampleCheck
from shardwright.speech.vad.turns import MILLISECOND, TurnDetector

_G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
_KEPT = 30 * SAMPLE_RATE  # Of the audio outside any turn, for the next one's padding or for a commit.


class Edge(NamedTuple):
    """The start or the end of a turn, in milliseconds of the session's audio."""

    starts: bool
    milliseconds: int


class InputBuffer:
    """It holds back only what may lie outside a turn. One thread at a time may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decoder = _Decoder(settings)
        self._held = np.zeros(0, np.float32)
        self._start = 0
        self._detector: TurnDetector | None = None

    def configure(self, settings: Settings) -> None:
        """Apply `settings` to the audio that follows."""
        if (settings.format, settings.rate) != (self._settings.format, self._settings.rate):
            self._decoder = _Decoder(settings)
        if settings.turns is None:
            self._detector = None
        elif self._detector is not None:
            self._detector.options = settings.turns
        self._settings = settings

    def append(self, data: bytes, in_doubt: bool) -> list[np.ndarray | Edge]:
        """The edges that `data` reveals, and between them the samples that belong to a turn.

        Raises:
            Refusal: It is `in_doubt` whether the client sends what it says, and it plainly does not.
        """
        samples = self._decoder.feed(data, in_doubt)
        if self._detector is None and self._settings.turns is not None:
            self._detector = TurnDetector(self._settings.turns, self._end)
        self._held = np.concatenate([self._held, samples])
        if (detector := self._detector) is None:
            return [self._take(self._end)]
        pieces: list[np.ndarray | Edge] = []
        speaking = detector.speaking
        for edge in detector.feed(samples):
            before = self._take(edge)
            if speaking:
                pieces.append(before)
            speaking = not speaking
            pieces.append(Edge(speaking, edge // MILLISECOND))
        if speaking:
            return [*pieces, self._take(detector.position)]
        self._take(self._end - _KEPT)
        return pieces

    def drain(self) -> np.ndarray:
        """All that it still holds. A turn that was open has ended."""
        self._held = np.concatenate([self._held, self._decoder.flush()])
        self._detector = None
        return self._take(self._end)

    @property
    def _end(self) -> int:
        return self._start + len(self._held)

    def _take(self, until: int) -> np.ndarray:
        taken, self._held = np.split(self._held, [max(until - self._start, 0)])
        self._start += len(taken)
        return taken


class _Decoder:
    """Turns bytes of one format into samples at 16 kHz."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resampler = Resampler(settings.rate)
        self._check = SampleCheck(settings.rate)
        self._odd_byte = b""

    def feed(self, data: bytes, in_doubt: bool) -> np.ndarray:
        if self._settings.format != PCM:
            return self._resampler.feed(_g711(self._settings.format)[np.frombuffer(data, np.uint8)])
        if in_doubt:
            self._check.feed(data)
        data = self._odd_byte + data
        count = len(data) // 2
        self._odd_byte = data[2 * count :]
        return self._resampler.feed(np.frombuffer(data, "<i2", count))

    def flush(self) -> np.ndarray:
        resampler, self._resampler = self._resampler, Resampler(self._settings.rate)
        return resampler.finish()


@functools.cache
def _g711(format: str) -> np.ndarray:
    """The 16-bit sample that each byte stands for."""
    import av

    codec = av.CodecContext.create(_G711_CODECS[format], "r")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate = 8000
    codec.layout = "mono"
    (frame,) = codec.decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray()[0].copy()
