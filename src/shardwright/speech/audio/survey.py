"""What only a file's decoded sound can tell, and must be known before the reading starts."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from shardwright.errors import AudioError
from shardwright.speech.audio.container import Track, open_track
from shardwright.speech.audio.frames import decode_track
from shardwright.speech.audio.probe import file_version
from shardwright.speech.audio.source import AudioFile, ReadOptions

if TYPE_CHECKING:
    import av

SILENCE = 1e-3  # A track that never passes -60 dB holds no speech.
_FIXED_CHANNELS = ("pcm_", "adpcm_", "alac", "wma")


def can_survey(source: AudioFile) -> bool:
    """Whether `source` can be read twice."""
    if isinstance(source, str | os.PathLike):
        return os.path.isfile(source)
    with contextlib.suppress(ValueError):  # It is closed, which the reading reports.
        return bool(getattr(source, "seekable", bool)())
    return False


def sounding_track(source: AudioFile, default: int, count: int) -> int:
    """`default`, or if that is silent throughout, the first of the file's `count` tracks that is not."""
    if isinstance(source, str | os.PathLike):  # Fine-tuning reads many slices of one file.
        return _kept_sounding_track(os.fspath(source), default, count, file_version(source))
    return _sounding_track(source, default, count)


@functools.lru_cache(maxsize=1 << 16)
def _kept_sounding_track(path: str, default: int, count: int, _version: tuple[int, ...]) -> int:
    return _sounding_track(path, default, count)


def _sounding_track(source: AudioFile, default: int, count: int) -> int:
    for number in dict.fromkeys([default, *range(count)]):
        with contextlib.suppress(AudioError), rewinding(source), open_track(source, ReadOptions(track=number)) as track:
            if any(item.frame is not None and _peak(item.frame) > SILENCE for item in decode_track(track)):
                return number
    return default


def most_channels(track: Track) -> int:
    """The most channels that `track` has anywhere, or 0 if that cannot change. A broadcast may gain some midway."""
    if track.codec.startswith(_FIXED_CHANNELS):
        return 0
    return max((len(item.frame.layout.channels) for item in decode_track(track) if item.frame), default=0)


def _peak(frame: av.AudioFrame) -> float:
    samples = frame.to_ndarray()
    if samples.dtype.kind == "f":
        return float(np.abs(samples).max(initial=0))
    return (int(samples.max()) - int(samples.min())) / 2.0 ** (8 * samples.itemsize)


@contextlib.contextmanager
def rewinding(source: AudioFile) -> Iterator[None]:
    """Put a file object back where it stood."""
    with contextlib.ExitStack() as stack:
        if not isinstance(source, str | os.PathLike):
            stack.callback(source.seek, source.tell())
        yield
