"""Recordings of any container, rate and channel count, read at 16 kHz on their own clock."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Generator
from numbers import Integral

import numpy as np

from shardwright.errors import AudioError, OptionError
from shardwright.speech.audio.arrays import Resampler, checked_rate, read_array
from shardwright.speech.audio.damage import DamageLog
from shardwright.speech.audio.downmix import downmix
from shardwright.speech.audio.file_reader import file_channels, file_seconds, read_file
from shardwright.speech.audio.source import SAMPLE_RATE, AudioBlock, AudioSource, ReadOptions, is_file, source_name
from shardwright.speech.notice import Notice

__all__ = [
    "SAMPLE_RATE",
    "AudioSource",
    "Resampler",
    "audio_seconds",
    "load_audio",
    "source_name",
    "stream_audio",
    "stream_channels",
]


def stream_audio(
    source: AudioSource,
    *,
    offset: float = 0.0,
    track: int | None = None,
    sample_rate: int = SAMPLE_RATE,
    allow_damage: bool = False,
    block_seconds: float = 1.0,
    raw: bool = False,
    on_notice: Callable[[Notice], None] | None = None,
) -> Generator[np.ndarray, None, None]:
    """Yield `source` from `offset` seconds on, as float32 mono at 16 kHz, in blocks of at most `block_seconds`.

    Blocks of under a second also keep the wait for a pipe short. With `raw`, a file that has no WAV or AIFF header is
    16-bit little-endian mono samples at `sample_rate`. The other keywords are those of `load_audio`.

    Raises:
        AudioError: It is missing, empty or damaged. Damage is found when the reading reaches it.
    """
    options = _stream_options(offset, track, allow_damage, block_seconds, checked_rate(sample_rate) if raw else None)
    options = options._replace(on_notice=on_notice)
    with contextlib.closing(_blocks(source, options, sample_rate)) as blocks:
        yield from map(downmix, blocks)


def stream_channels(
    source: AudioSource,
    *,
    offset: float = 0.0,
    track: int | None = None,
    sample_rate: int = SAMPLE_RATE,
    allow_damage: bool = False,
    block_seconds: float = 1.0,
    raw: bool = False,
    on_notice: Callable[[Notice], None] | None = None,
) -> Generator[np.ndarray, None, None]:
    """Yield `source` as `stream_audio` does, but unmixed, in blocks of [channels, samples].

    Every block has the most channels that the recording has anywhere, and those that a stretch lacks are silent. A pipe
    keeps as many as it starts with, and any more are added to the last.
    """
    options = _stream_options(offset, track, allow_damage, block_seconds, checked_rate(sample_rate) if raw else None)
    options = options._replace(on_notice=on_notice)
    damage = DamageLog(source_name(source), options)
    count = file_channels(source, options) if is_file(source) else 0
    now = offset
    with contextlib.closing(_blocks(source, options, sample_rate)) as blocks:
        for channels, stretch in itertools.groupby(blocks, lambda block: block.samples.shape[1]):
            count = count or channels
            start = now
            for block in stretch:
                planes = np.zeros((count, len(block.samples)), np.float32)
                planes[:channels] = block.samples.T[:count]
                planes[-1] += block.samples[:, count:].sum(axis=1)
                now += len(block.samples) / SAMPLE_RATE
                yield planes
            if channels != count:
                fault = (
                    f"has {channels} and not {count} channels from {start:.1f} s to {now:.1f} s, "
                    "so speakers may share a channel there"
                )
                damage.note("doubted", fault, start, now)


def load_audio(
    source: AudioSource,
    *,
    offset: float = 0.0,
    duration: float | None = None,
    track: int | None = None,
    sample_rate: int = SAMPLE_RATE,
    allow_damage: bool = False,
    on_notice: Callable[[Notice], None] | None = None,
) -> np.ndarray:
    """Read a path, a binary file object or an array as float32 mono at 16 kHz.

    Args:
        source: The recording.
        offset: Where the slice to read starts, in seconds.
        duration: How long the slice is, in seconds.
        track: Which of a file's sound tracks, from 0. By default the one flagged as default, else the first.
        sample_rate: The rate of an array. A file has its own.
        allow_damage: Go on past any damage, with a notice.
        on_notice: Is told of each loss and doubt, in the thread that reads. By default they are logged.

    Raises:
        AudioError: The recording is missing, empty or damaged.
    """
    if not 0 <= offset < math.inf or not (duration is None or 0 < duration < math.inf):
        raise OptionError(f"offset must be 0 or more and duration above 0 seconds, not {offset} and {duration}.")
    wanted = None if duration is None else round(duration * SAMPLE_RATE)
    options = ReadOptions(
        offset, _checked_track(track), allow_damage, end=offset + (duration or math.inf), on_notice=on_notice
    )
    blocks = []
    count = 0
    with contextlib.closing(_blocks(source, options, sample_rate)) as stream:
        for block in stream:
            blocks.append(downmix(block))
            count += len(block.samples)
            if wanted is not None and count >= wanted:
                break
    return np.concatenate(blocks)[:wanted]


def audio_seconds(path: str | os.PathLike[str], *, track: int | None = None) -> float:
    """Where a recording's sound ends on its clock. It logs nothing: that is left to the reading.

    Raises:
        AudioError: The recording is missing or empty, its header is damaged, or it has no such track.
    """
    seconds = file_seconds(path, _checked_track(track))
    if seconds <= 0:
        raise AudioError(f"{source_name(path)} holds no sound.")
    return seconds


def _stream_options(
    offset: float, track: int | None, allow_damage: bool, block_seconds: float, raw_rate: int | None
) -> ReadOptions:
    if not 0 <= offset < math.inf:
        raise OptionError(f"offset must be 0 or more seconds, not {offset}.")
    if not 0.01 <= block_seconds <= 60:
        raise OptionError(f"block_seconds must be from 0.01 to 60, not {block_seconds}.")
    return ReadOptions(
        offset, _checked_track(track), allow_damage, round(block_seconds * SAMPLE_RATE), raw_rate=raw_rate
    )


def _checked_track(track: object) -> int | None:
    if track is None:
        return None
    if isinstance(track, bool) or not isinstance(track, Integral):
        raise OptionError(f"track must be a whole number, counted from 0, not {track!r}.")
    return int(track)


def _blocks(source: AudioSource, options: ReadOptions, sample_rate: int) -> Generator[AudioBlock, None, None]:
    blocks = read_file(source, options) if is_file(source) else read_array(source, options, sample_rate)
    empty = True
    with contextlib.closing(blocks):
        for block in blocks:
            if len(block.samples):
                empty = False
                yield block
    if empty:
        after = f" after {options.offset:g} s" if options.offset else ""
        raise AudioError(f"{source_name(source)} holds no sound{after}.")
