"""Whole recordings as arrays. Unlike faster-whisper, it refuses one that has lost over a second."""

from __future__ import annotations

from typing import Literal, overload

import numpy as np

from shardwright.errors import AudioError, OptionError
from shardwright.speech.audio import SAMPLE_RATE, AudioSource, load_audio, source_name, stream_channels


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
    """A recording as float32 mono at 16 kHz, or with `split_stereo` as its left and right channels."""
    if sampling_rate != SAMPLE_RATE:
        raise OptionError(
            f"sampling_rate={sampling_rate!r} is not supported: recordings are read at Whisper's {SAMPLE_RATE} Hz. "
            "Leave sampling_rate out."
        )
    if not split_stereo:
        if isinstance(input_file, np.ndarray) and not input_file.size:  # Programs that listen pass empty buffers.
            return np.zeros(0, np.float32)
        return load_audio(input_file)
    planes = np.concatenate(list(stream_channels(input_file)), axis=1)
    if len(planes) > 2:
        raise AudioError(
            f"split_stereo needs one or two channels, and {source_name(input_file)} has {len(planes)}. "
            "WhisperEngine.transcribe takes any number with channels='split'."
        )
    if len(planes) == 1:  # Each side gets half of the power, as FFmpeg spreads mono.
        planes = planes.repeat(2, axis=0) * np.float32(0.5**0.5)
    return planes[0], planes[1]
