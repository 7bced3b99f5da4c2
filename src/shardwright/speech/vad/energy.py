"""Where a recording is silent, and where it pauses.

Silence is what is both faint and steady. Speech is never steady, so it passes at any volume.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwright.speech.audio import SAMPLE_RATE

FRAME = 320  # 20 ms, which is also the step of Whisper's timestamps.

_PER_SECOND = SAMPLE_RATE // FRAME
_SMOOTHING = 11  # Frames. Over this many, steady noise of any colour varies by under 5 dB in each band.
_BANDS = [4, 16, 48, 140]  # Edges in bins of 50 Hz: 200 Hz, 800 Hz, 2.4 kHz and 7 kHz.
_RISE = 10 ** (6 / 10)
_LOUD = 10 ** (-35 / 10)
_DITHER = 10 ** (-85 / 10)
_NOTHING = 10 ** (-140 / 10)
_LOW_BLOCK = 32  # The means of so many samples keep what lies under about 200 Hz.
_DROWNED = 10 ** (-15 / 10)  # A deep voice or a bass line leaves more than this in the band.
_VOICE_FROM = (180, 260)  # In hertz: nothing passes below the first, and all above the second.


def _frames(samples: np.ndarray) -> np.ndarray:
    return np.pad(samples, (0, -len(samples) % FRAME), mode="edge").reshape(-1, FRAME)


def _power(frames: np.ndarray) -> np.ndarray:
    centred = frames - frames.mean(axis=1, keepdims=True)
    return np.einsum("ij,ij->i", centred, centred) / FRAME


def _around(values: np.ndarray, width: int) -> np.ndarray:
    """For [..., frames], the `width` values around each frame, as [..., width, frames]."""
    padding = [(0, 0)] * (values.ndim - 1) + [(width // 2, width // 2)]
    return sliding_window_view(np.pad(values, padding, mode="reflect"), values.shape[-1], axis=-1)


def voice_band(samples: np.ndarray) -> np.ndarray:
    """`samples` without rumble or hum, if that is nearly all of their power."""
    blocks = samples[: len(samples) // _LOW_BLOCK * _LOW_BLOCK].reshape(-1, _LOW_BLOCK)
    seconds = np.arange(0, len(blocks), SAMPLE_RATE // _LOW_BLOCK)
    if not len(blocks):
        return samples
    low = np.add.reduceat(np.square(blocks.mean(1)), seconds)
    whole = np.add.reduceat(np.einsum("ij,ij->i", blocks, blocks), seconds) / _LOW_BLOCK
    if not ((low > 0.7 * whole) & (whole > np.median(whole) / 2)).mean() > 0.25:
        return samples
    fade = SAMPLE_RATE // 50  # A hum that stopped at once would click.
    padded = np.pad(samples, fade, mode="reflect", reflect_type="odd")
    padded = padded * np.interp(np.arange(len(padded)), [0, fade, len(padded) - fade, len(padded)], [0, 1, 1, 0])
    size = 1 << (len(padded) - 1).bit_length()
    gains = np.interp(np.fft.rfftfreq(size, 1 / SAMPLE_RATE), _VOICE_FROM, (0, 1))
    band = np.fft.irfft(np.fft.rfft(padded, size) * gains, size)[fade:][: len(samples)].astype(np.float32)
    return band if band.var() < _DROWNED * samples.var() else samples


def loud(samples: np.ndarray) -> np.ndarray:
    """For each frame, whether it is above -35 dBFS: the part of `sounding` that costs almost nothing."""
    return _power(_frames(samples)) > _LOUD


def sounding(samples: np.ndarray) -> np.ndarray:
    """For each frame, whether it may hold speech.

    It may if it is above -35 dBFS, or if one of three bands is 6 dB above its lowest level within a second either
    way. Digital silence is left out of that comparison, so that noise does not stand out against it.
    """
    frames = _frames(samples)
    power = _power(frames)
    present = power > _NOTHING
    if present.sum() < _PER_SECOND:  # One short word can be steady too.
        return power > _DITHER
    spectrum = np.fft.rfft(frames[present] * np.hanning(FRAME).astype(np.float32))[:, : _BANDS[-1]]
    bands = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, _BANDS[:-1], axis=1).T
    levels = np.stack([np.convolve(band, np.ones(_SMOOTHING), mode="valid") for band in bands])
    rises = levels > _RISE * _around(levels, 2 * _PER_SECOND + 1).min(axis=-2)
    result = power > _LOUD
    result[present] |= np.pad(rises.any(axis=0), _SMOOTHING // 2, mode="edge")
    return result


def audible(samples: np.ndarray) -> np.ndarray:
    """For each frame, whether it is loud, or else unsteady and within 20 dB of the loudest."""
    power = _power(_frames(samples))
    return (power > _LOUD) | (sounding(samples) & (power > power.max() / 100))


def silences(sound: np.ndarray) -> list[tuple[int, int]]:
    """The start and end, in samples, of each run of frames that is false in `sound`."""
    edges = np.flatnonzero(np.diff(sound, prepend=True, append=True)) * FRAME
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def quietest(samples: np.ndarray) -> int:
    """The middle of the quietest 0.1 s of `samples`."""
    return int(_around(_power(_frames(voice_band(samples))), 5).mean(axis=-2).argmin()) * FRAME


def last_pause(samples: np.ndarray) -> int:
    """Where to cut: the middle of the quietest 0.3 s in the last third of `samples`, preferring a late one."""
    levels = _around(_power(_frames(voice_band(samples))), 15).mean(axis=-2)
    first = len(levels) * 2 // 3
    decibels = 10 * np.log10(levels[first:] + _NOTHING)
    # Half a decibel a second: among like pauses the last wins, which makes fewer pieces.
    return (first + int(np.argmin(decibels - 0.5 * np.arange(len(decibels)) / _PER_SECOND))) * FRAME
