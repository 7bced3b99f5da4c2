"""Samples that are already in memory, whole or arriving in pieces."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from shardwright.errors import AudioError, OptionError
from shardwright.speech.audio.source import SAMPLE_RATE, UNSCALED, AudioBlock, ReadOptions

if TYPE_CHECKING:
    import av
    import torch

_MAX_CHANNELS = 64
_MIN_RATE = 4_000
_MAX_RATE = 768_000


class Resampler:
    """Turns audio that arrives in pieces into float32 mono at 16 kHz, the same however it was cut.

    A piece is [samples] or [channels, samples], of any length. It may be [samples, channels] if the first piece has
    over 8 samples, and more samples than channels. Channels are averaged.
    """

    def __init__(self, sample_rate: int) -> None:
        self._rate = checked_rate(sample_rate)
        self._converter = _RateConverter(self._rate)
        self._width = _Int32Width()
        self._channel_axis = 0
        self._channels = 0
        self._finished = False

    def feed(self, array: np.ndarray | torch.Tensor) -> np.ndarray:
        """The samples that `array` completes, which may be none. A piece that is refused changes nothing."""
        if self._finished:
            raise AudioError("The audio has been finished, and takes no more samples.")
        piece = _as_array(array)
        if piece.size == 0:
            return np.zeros(0, np.float32)
        _check_floats(piece)
        planes = self._planes(piece)
        self._width.add(piece)
        if self._width.sounding >= self._rate // 2:  # Less may be the quiet start of true 32-bit sound.
            self._width.check()
        # Added plane by plane: numpy's own sum picks its order, and so its rounding, by the array's shape.
        total = sum(_as_floats(planes[1:]), _as_floats(planes[0]))
        return self._converter.convert(total * self._width.gain / np.float32(len(planes)))

    def finish(self) -> np.ndarray:
        """The last few milliseconds, which the filter held back."""
        if self._finished:
            return np.zeros(0, np.float32)
        self._finished = True
        self._width.check()
        return self._converter.flush()

    def _planes(self, piece: np.ndarray) -> np.ndarray:
        if piece.ndim == 1:
            return piece[None]
        axis = self._channel_axis if self._channels else int(piece.shape[0] > max(8, piece.shape[1]))
        channels = piece.shape[axis]
        if channels > _MAX_CHANNELS:
            raise AudioError(f"The array has shape {piece.shape}. Use [samples] or [channels, samples].")
        if self._channels not in (0, channels):
            raise AudioError(
                f"The array has shape {piece.shape}, but earlier ones had {self._channels} channels on axis {axis}."
            )
        self._channel_axis = axis
        self._channels = channels
        return piece.T if axis else piece


def read_array(source: object, options: ReadOptions, sample_rate: int) -> Generator[AudioBlock, None, None]:
    """The blocks of a whole array, whose shorter axis is its channels."""
    rate = checked_rate(sample_rate)
    array = _as_array(source)
    if options.track not in (None, 0):
        raise AudioError(f"The array has no sound track {options.track}: an array is one track, numbered 0.")
    if array.size == 0:
        return
    _check_floats(array)
    width = _Int32Width()
    width.add(array)
    width.check()
    samples = array[:, None] if array.ndim == 1 else array
    if array.ndim == 2 and array.shape[0] < array.shape[1]:
        samples = array.T
    skip = round(options.offset * SAMPLE_RATE)
    if rate == SAMPLE_RATE:
        for start in range(skip, len(samples), options.block_samples):
            yield AudioBlock(_as_floats(samples[start : start + options.block_samples]) * width.gain)
        return
    for converted in _convert_channels(samples, rate):
        for start in range(max(skip, 0), len(converted), options.block_samples):
            yield AudioBlock(converted[start : start + options.block_samples] * width.gain)
        skip -= len(converted)


def at_rate(samples: np.ndarray, rate: int) -> np.ndarray:
    """Convert float32 mono from 16 kHz to `rate`."""
    if rate == SAMPLE_RATE:
        return samples
    converter = _RateConverter(SAMPLE_RATE, rate)
    return np.concatenate([converter.convert(samples), converter.flush()])


def _convert_channels(samples: np.ndarray, rate: int) -> Iterator[np.ndarray]:
    converters = [_RateConverter(rate) for _ in range(samples.shape[1])]
    for start in range(0, len(samples), rate):
        planes = _as_floats(samples[start : start + rate]).T
        yield np.stack([converter.convert(plane) for converter, plane in zip(converters, planes, strict=True)], axis=1)
    yield np.stack([converter.flush() for converter in converters], axis=1)


class _RateConverter:
    """Passes one channel through FFmpeg's resampler, which files go through too."""

    def __init__(self, rate: int, target: int = SAMPLE_RATE) -> None:
        import av

        self._rate = rate
        self._target = target
        self._resampler = av.AudioResampler("flt", "mono", target)

    def convert(self, samples: np.ndarray) -> np.ndarray:
        import av

        if self._rate == self._target:
            return samples
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format="flt", layout="mono")
        frame.sample_rate = self._rate
        return self._resample(frame)

    def flush(self) -> np.ndarray:
        return self._resample(None)

    def _resample(self, frame: av.AudioFrame | None) -> np.ndarray:
        outputs = [output.to_ndarray()[0] for output in self._resampler.resample(frame)]
        return np.concatenate([np.zeros(0, np.float32), *outputs])


class _Int32Width:
    """Finds narrower samples that were cast to int32 without scaling, and would be read as near silence."""

    def __init__(self) -> None:
        self.sounding = 0
        self._peak = 0
        self._bits = 0

    def add(self, array: np.ndarray) -> None:
        if array.dtype == np.int32:
            self.sounding += int(np.count_nonzero(array))
            self._peak = max(self._peak, int(array.max()), -int(array.min()))
            self._bits |= int(np.bitwise_or.reduce(array, axis=None))

    def check(self) -> None:
        if not self._bits & 0xFF:  # Samples that were shifted up to full scale leave the lowest byte empty.
            return
        if self._peak <= 2**15:
            raise AudioError(
                f"The array is int32, but its values reach only {self._peak}, as 16-bit samples do, so it would be "
                "read as silence. Convert it to int16."
            )

    @property
    def gain(self) -> np.float32:
        """What lifts 24-bit samples to full scale. True 32-bit sound that is as faint is only made louder."""
        return np.float32(256 if self._bits & 0xFF and self._peak <= 2**23 else 1)


def checked_rate(rate: object) -> int:
    """`rate` as an int, if it is one that a recording may have."""
    if not isinstance(rate, Real) or rate < _MIN_RATE or not rate <= _MAX_RATE or float(rate) % 1:
        raise OptionError(f"sample_rate must be a whole number from {_MIN_RATE:,} to {_MAX_RATE:,} Hz, not {rate!r}.")
    return int(float(rate))


def _as_array(source: object) -> np.ndarray:
    if hasattr(source, "detach"):
        tensor = source.detach().cpu()
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if not isinstance(source, np.ndarray):
        raise AudioError(
            f"Audio must be a path, a binary file object or an array of samples, not a {type(source).__name__}."
        )
    if source.dtype.kind != "f" and source.dtype not in (np.int16, np.int32):
        raise AudioError(f"The array holds {source.dtype}. Use floats from -1 to 1, int16 or int32.")
    if source.ndim not in (1, 2) or (source.ndim == 2 and min(source.shape) > _MAX_CHANNELS):
        raise AudioError(f"The array has shape {source.shape}. Use [samples] or [channels, samples].")
    return source


def _check_floats(array: np.ndarray) -> None:
    if array.dtype.kind != "f":
        return
    peak = max(float(array.max()), -float(array.min()))
    if not math.isfinite(peak):
        raise AudioError("The array has samples that are NaN or infinite.")
    if peak > UNSCALED:
        raise AudioError(f"The array reaches {peak:g}, but floats run from -1 to 1. Divide 16-bit values by 32768.")


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Copy `array` as float32. Integers are PCM, scaled by their type's range."""
    scale = 1.0 if array.dtype.kind == "f" else 1 / (np.iinfo(array.dtype).max + 1)
    return array.astype(np.float32) * np.float32(scale)
