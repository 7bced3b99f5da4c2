"""Whole recordings as arrays. Unlike faster-whisper, it refuses one that has lost over a second."""

from __future__ import annotations

from typing import Literal, overload

import numpy as np

from shardwright.errors import AudioError
from shardwright.speech.audio import SAMPLE_RATE, AudioSource, load_audio, source_name, stream_channels
from shardwright.speech.audio.arrays import at_rate, checked_rate


@overload
def decode_audio(
    input_file: AudioSource, sampling_rate: int = ..., split_stereo: Literal[False] = ...
) -> np.ndarray: ...


@overload
def decode_audio(
    input_file: AudioSource, sampling_rate: int = ..., *, split_stereo: Literal[True]
) -> tuple[np.ndarray, np.ndarray]: ...


def decode_audio(
    input_file: AudioSource, sampling_rate: int = SAMPLE_RATE, split_stereo: bool = False
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """A recording as float32 mono, or with `split_stereo` as its left and right channels.

    It is read at 16 kHz and then converted, so a higher `sampling_rate` has no sound above 8 kHz.
    """
    rate = checked_rate(sampling_rate)
    if not split_stereo:
        if isinstance(input_file, np.ndarray) and not input_file.size:  # Programs that listen pass empty buffers.
            return np.zeros(0, np.float32)
        return at_rate(load_audio(input_file), rate)
    planes = np.concatenate(list(stream_channels(input_file)), axis=1)
    if len(planes) > 2:
        raise AudioError(
            f"split_stereo needs one or two channels, and {source_name(input_file)} has {len(planes)}. "
            "WhisperEngine.transcribe takes any number with channels='split'."
        )
    if len(planes) == 1:  # Each side gets half of the power, as FFmpeg spreads mono.
        planes = planes.repeat(2, axis=0) * np.float32(0.5**0.5)
    return at_rate(planes[0], rate), at_rate(planes[1], rate)


def pad_or_trim(array: np.ndarray, length: int = 3000, *, axis: int = -1) -> np.ndarray:
    """`array` cut to `length` along `axis`, or filled up to it with zeros."""
    kept = np.moveaxis(array, axis, 0)[:length]
    padding = np.zeros((length - len(kept), *kept.shape[1:]), array.dtype)
    return np.moveaxis(np.concatenate([kept, padding]), 0, axis)
