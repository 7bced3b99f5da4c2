"""Recordings of any container, rate and channel count, read as 16 kHz mono."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from shardwright.errors import AudioError, OptionError

if TYPE_CHECKING:
    import av
    import torch

logger = logging.getLogger(__name__)

SAMPLE_RATE = 16_000

AudioSource: TypeAlias = "str | os.PathLike[str] | BinaryIO | np.ndarray | torch.Tensor"

_MAX_CHANNELS = 64
_UNSCALED = 100  # Floats this large are integers that were cast without scaling.
# Encoders and tag editors leave a bad packet or two in many good files. Past this much, speech is being lost.
_TOLERATED_LOSS_SECONDS = 1.0
# Other containers only estimate their length, from the bit rate or from their longest track.
_EXACT_LENGTH_FORMATS = {"flac", "aiff", "mp4"}
# A decoder needs some packets before a seek target to produce the right samples at it.
_SEEK_MARGIN_SECONDS = 2.0


def source_name(source: AudioSource) -> str:
    """What messages call `source`."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if hasattr(source, "read"):
        name = getattr(source, "name", None)
        return name if isinstance(name, str) else "the file object"
    return "the array"


def stream_audio(source: AudioSource, *, offset: float = 0.0) -> Generator[np.ndarray, None, None]:
    """Yield `source` from `offset` seconds on, in float32 blocks of about a second.

    Raises:
        AudioError: It is missing, empty or damaged. Damage is found when the reading reaches it.
    """
    name = source_name(source)
    is_file = isinstance(source, str | os.PathLike) or hasattr(source, "read")
    empty = True
    for channels in _decode(source, offset) if is_file else _slice_array(source, offset):
        if not np.isfinite(channels).all():
            raise AudioError(f"{name} has samples that are NaN or infinite.")
        if len(channels):
            empty = False
            yield _mix(channels)
    if empty:
        raise AudioError(f"{name} holds no sound" + (f" after {offset:g} s." if offset else "."))


def load_audio(source: AudioSource, *, offset: float = 0.0, duration: float | None = None) -> np.ndarray:
    """Read a path, a binary file object or an array of 16 kHz samples as float32 mono at 16 kHz.

    `offset` and `duration`, in seconds, select a slice.

    Raises:
        AudioError: The recording is missing, empty or damaged.
    """
    if not 0 <= offset < math.inf or not (duration is None or 0 < duration < math.inf):
        raise OptionError(f"offset must be 0 or more and duration above 0 seconds, not {offset} and {duration}.")
    wanted = None if duration is None else round(duration * SAMPLE_RATE)
    blocks, count = [], 0
    with contextlib.closing(stream_audio(source, offset=offset)) as stream:
        for block in stream:
            blocks.append(block)
            count += len(block)
            if wanted is not None and count >= wanted:
                break
    return np.concatenate(blocks)[:wanted]


def audio_seconds(path: str | os.PathLike[str]) -> float:
    """The length of a recording: from its header, or by decoding it where the header has none.

    Raises:
        AudioError: The recording is missing or empty, or its header is damaged.
    """
    with _open(path) as (container, stream):
        seconds = _track_seconds(stream) or (container.duration or 0) / 1e6
    return seconds if seconds > 0 else sum(map(len, stream_audio(path))) / SAMPLE_RATE


def _track_seconds(stream: av.AudioStream) -> float:
    return float((stream.duration or 0) * (stream.time_base or 0))


@contextlib.contextmanager
def _open(source: Any) -> Iterator[tuple[av.container.InputContainer, av.AudioStream]]:
    import av

    name, hint = source_name(source), ""
    try:
        with contextlib.ExitStack() as stack:
            file = source
            if not hasattr(source, "read"):
                if "://" in name and not os.path.exists(source):
                    raise AudioError(f"{name} is a URL. Download it, and give the file's path.")
                file = stack.enter_context(open(source, "rb"))
                if not file.peek(1):
                    raise AudioError(f"{name} is empty.")
            elif not isinstance(source.read(0), bytes):
                raise AudioError(f"{name} is open as text. Open it with mode 'rb'.")
            if not getattr(file, "seekable", bool)():
                hint = " Most MP4 and M4A files cannot be read from a pipe: give the file's path."
            # FFmpeg gets bytes and no protocol to fetch more with, so a playlist cannot make it open a file or a URL.
            container = stack.enter_context(
                av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
            )
            if not container.streams.audio:
                raise AudioError(f"{name} has no sound track.")
            yield container, container.streams.audio[0]
    except av.FFmpegError as error:
        raise AudioError(f"{name} is damaged, or is not a recording: {error.strerror}.{hint}") from None
    except (OSError, ValueError) as error:
        raise AudioError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _decode(source: Any, offset: float) -> Iterator[np.ndarray]:
    """Blocks of [samples, channels] at 16 kHz."""
    import av

    name = source_name(source)
    with _open(source) as (container, stream):
        start, tick, formats = stream.start_time or 0, stream.time_base, set(container.format.name.split(","))
        seeking = offset > _SEEK_MARGIN_SECONDS and isinstance(source, str | os.PathLike)
        if seeking and tick:
            with contextlib.suppress(av.FFmpegError):  # Then the samples before the offset are decoded and dropped.
                container.seek(start + int((offset - _SEEK_MARGIN_SECONDS) / tick), stream=stream)
        skip, seconds = round(offset * SAMPLE_RATE), 0.0
        resampler, setup = av.AudioResampler(), None

        def resample(frame: av.AudioFrame | None) -> Iterator[np.ndarray]:
            nonlocal skip
            for output in resampler.resample(frame):
                yield output.to_ndarray().reshape(output.samples, -1)[max(skip, 0) :]
                skip -= output.samples

        for frame in _frames(container, stream, name):
            # A whole MP4 may have gaps between its packets, so its clock says how far it goes, and not their sum.
            if tick and frame.pts is not None and ("mp4" in formats or (seeking and setup is None)):
                seconds = float((frame.pts - start) * tick)
                skip -= round(seconds * SAMPLE_RATE) if seeking and setup is None else 0
            seconds += frame.samples / frame.sample_rate
            # Joined files and broadcasts change their rate or channels midway.
            if setup != (current := (frame.sample_rate, frame.format.name, frame.layout.name)):
                yield from resample(None)
                resampler, setup = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE), current
            frame.pts = None
            yield from resample(frame)
        yield from resample(None)

        promised = _track_seconds(stream)
        if formats & _EXACT_LENGTH_FORMATS and setup is not None and promised - seconds > _TOLERATED_LOSS_SECONDS:
            raise AudioError(
                f"{name} is cut short: it holds {seconds:.1f} s of its {promised:.1f} s. "
                "Copy it again, or convert it to WAV to use what is left."
            )


def _frames(container: av.container.InputContainer, stream: av.AudioStream, name: str) -> Iterator[av.AudioFrame]:
    import av

    lost = 0.0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            lost += float((packet.duration or 0) * (stream.time_base or 0)) or 0.02
            if lost > _TOLERATED_LOSS_SECONDS:
                raise AudioError(
                    f"{name} is damaged: over {_TOLERATED_LOSS_SECONDS:g} s of it cannot be decoded. "
                    "Copy it again, or convert it to WAV to use what is left."
                ) from None
    if lost:
        logger.warning("%s is slightly damaged: %.2f s of it cannot be decoded and is left out.", name, lost)


def _slice_array(source: Any, offset: float) -> Iterator[np.ndarray]:
    """Blocks of [samples, channels]. Integers are PCM, scaled by their type's range."""
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    if not isinstance(source, np.ndarray):
        raise AudioError(
            f"Audio must be a path, a binary file object or an array of 16 kHz samples, not a {type(source).__name__}."
        )
    if source.dtype.kind != "f" and source.dtype not in (np.int16, np.int32):
        raise AudioError(f"The array holds {source.dtype}. Use floats from -1 to 1, int16 or int32.")
    if source.ndim not in (1, 2) or (source.ndim == 2 and min(source.shape) > _MAX_CHANNELS):
        raise AudioError(f"The array has shape {source.shape}. Use [samples] or [channels, samples], at 16 kHz.")
    if source.size == 0:
        return
    if source.dtype.kind == "f" and _UNSCALED < source.max() < math.inf:
        raise AudioError(
            f"The array reaches {source.max():g}, but floats run from -1 to 1. Divide 16-bit values by 32768."
        )
    samples = source[:, None] if source.ndim == 1 else source.T if source.shape[0] < source.shape[1] else source
    scale = 1.0 if source.dtype.kind == "f" else 1 / (np.iinfo(source.dtype).max + 1)
    for start in range(round(offset * SAMPLE_RATE), len(samples), SAMPLE_RATE):
        yield samples[start : start + SAMPLE_RATE].astype(np.float32) * np.float32(scale)


def _mix(channels: np.ndarray) -> np.ndarray:
    """The mean of [samples, channels], or the loudest channel where they cancel, as a miswired microphone's do."""
    count = channels.shape[1]
    if count == 1:
        return channels[:, 0]
    planes = np.ascontiguousarray(channels.T)
    mixed = planes.mean(axis=0)
    energy = np.square(planes).sum(axis=1)
    # Unrelated channels keep 1 / count of their mean energy. A tenth of that is cancellation.
    if np.square(mixed).sum() < 0.1 * energy.mean() / count:
        return planes[np.argmax(energy >= 0.9 * energy.max())]  # The first of near equals, so blocks keep one polarity.
    return mixed
