"""Downmixing several channels to mono."""

from __future__ import annotations

import functools

import numpy as np

from shardwright.speech.audio.source import SAMPLE_RATE, AudioBlock


def downmix(block: AudioBlock) -> np.ndarray:
    """The channels' mean, or FFmpeg's downmix of surround sound. Where that loses the sound, the loudest channel."""
    count = block.samples.shape[1]
    if count == 1:
        return block.samples[:, 0]
    planes = np.ascontiguousarray(block.samples.T)
    energy = np.square(planes).sum(axis=1)
    weights = _downmix_weights(block.layout) if count > 2 and block.layout else None
    if weights is None:
        mixed = planes.mean(axis=0)
        # Unrelated channels keep 1 / count of their mean energy. A tenth of that is a miswired microphone's cancelling.
        floor = 0.1 * energy.mean() / count
    else:
        mixed = (planes * weights[:, None]).sum(axis=0)
        # The downmix drops the bass channel, where a multitrack recorder may have put its only live microphone.
        floor = 1e-6 * energy.max()
    if np.square(mixed).sum() < floor:
        return planes[np.argmax(energy >= 0.9 * energy.max())]  # The first of near equals, so blocks keep one polarity.
    return mixed


@functools.lru_cache(maxsize=64)
def _downmix_weights(layout: str) -> np.ndarray | None:
    """Each channel's share of FFmpeg's mono downmix, or None if the channels are not placed around a listener."""
    import av

    channels = av.AudioLayout(layout).channels
    if not {"FL", "FR"} <= {channel.name for channel in channels}:
        return None
    impulses = np.eye(len(channels), dtype=np.float32).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(impulses, format="flt", layout=layout)
    frame.sample_rate = SAMPLE_RATE
    try:
        weights = av.AudioResampler("flt", "mono").resample(frame)[0].to_ndarray()[0]
    except av.FFmpegError:  # It has no downmix for a lopsided layout.
        return None
    return weights / np.abs(weights).sum()  # As FFmpeg scales them for integer output, so that nothing clips.
