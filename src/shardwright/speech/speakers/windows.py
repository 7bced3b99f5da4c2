"""What one window of sound shows of its speakers, before it is known who they are."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.speakers.models import FRAME, FRAMES, LEAD, SpeakerModels

HOP = FRAMES // 2
"""The frames from one window to the next. Each moment is in two of them."""

_FEWEST_FRAMES = 18  # An embedding of under 0.3 s says nothing.
_MOST_FRAMES = 240  # One of over 4 s says little more, and the embedder takes most of the time.


@dataclass(frozen=True, eq=False)
class LocalSpeaker:
    """One of the up to three speakers of a window.

    Attributes:
        channel: The window's channel.
        window: Its number in that channel.
        activity: For `2 * HOP` frames, the probability that this speaker speaks.
        embedding: Their voice, if there is enough of it.
        seconds: How long they speak alone. If that is too little it is 0, and the embedding is of overlapped speech.
    """

    channel: int
    window: int
    activity: np.ndarray
    embedding: np.ndarray | None
    seconds: float

    @property
    def embedded_seconds(self) -> float:
        """How much clean speech the embedding is made from."""
        return min(self.seconds, _MOST_FRAMES * FRAME / SAMPLE_RATE)


def local_speakers(models: SpeakerModels, channel: int, window: int, samples: np.ndarray) -> list[LocalSpeaker]:
    """Segment a window, and embed each speaker from the frames in which they speak alone."""
    if not samples.any():
        return []
    activities = models.segment(samples)
    speaking = activities > 0.5
    alone = speaking & (speaking.sum(1, keepdims=True) == 1)
    frames = samples[LEAD : LEAD + FRAMES * FRAME].reshape(FRAMES, FRAME)
    speakers = []
    for index in np.flatnonzero(speaking.any(0)):
        is_clean = alone[:, index].sum() >= _FEWEST_FRAMES
        own = frames[(alone if is_clean else speaking)[:, index]]
        middle = own[max(len(own) - _MOST_FRAMES, 0) // 2 :][:_MOST_FRAMES]
        embedding = models.embed(middle.ravel()) if len(own) >= _FEWEST_FRAMES else None
        activity = activities[: 2 * HOP, index].astype(np.float16)
        speakers.append(LocalSpeaker(channel, window, activity, embedding, own.size / SAMPLE_RATE if is_clean else 0))
    return speakers
