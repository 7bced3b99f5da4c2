"""An uploaded recording, as a file to read."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE, stream_audio
from shardwright.speech.audio.container import open_track
from shardwright.speech.audio.packets import NextLinkError, demux
from shardwright.speech.audio.source import ReadOptions
from shardwright.speech.notice import Notice
from shardwright.speech.server.limits import Limits
from shardwright.speech.vad.turns import TurnOptions, find_turns

_PADDING_SECONDS = 1.0  # Packets also hold an encoder's padding, which the decoder drops.


class Upload(io.RawIOBase):
    """A form's temporary file, which has no path. Its client's name for it is never used.

    It seems to end once it is closed. A thread may still be reading for a client that left, and PyAV would print the
    error of a closed file.
    """

    name = "The upload"

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with self._lock:
            return b"" if self._file.closed else self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            return 0 if self._file.closed else self._file.seek(offset, whence)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def check_length(upload: BinaryIO, track_number: int | None, limits: Limits) -> float:
    """The seconds that its packets last, with none decoded, unless that is too long. A header may be false."""
    seconds = 0.0
    with (
        open_track(upload, ReadOptions(track=track_number, allow_damage=True)) as track,
        contextlib.suppress(NextLinkError),
    ):
        tick = float(track.tick)
        for packet in demux(track):
            seconds += (packet.duration or 0) * tick
            limits.check_audio(seconds - _PADDING_SECONDS)
    upload.seek(0)
    return seconds


class Chunks(NamedTuple):
    """A recording's turns as `clip_timestamps`, and what only a reading of all of it shows."""

    clips: list[float]
    duration: float
    notices: list[Notice]


def find_chunks(upload: BinaryIO, turns: TurnOptions, options: Mapping[str, Any], limits: Limits) -> Chunks:
    """Read the recording once, as the keywords of `transcribe` say, to find its turns."""
    notices: list[Notice] = []
    reading = {name: options[name] for name in ("track", "allow_damage") if name in options}

    def blocks() -> Iterator[np.ndarray]:
        length = 0
        for block in stream_audio(upload, block_seconds=10, on_notice=notices.append, **reading):
            length += len(block)
            limits.check_audio(length / SAMPLE_RATE)
            yield block

    clips, duration = find_turns(blocks(), turns)
    upload.seek(0)
    return Chunks(clips or [0, 0], duration, notices)
