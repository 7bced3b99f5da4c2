"""From the windows' speakers to turns: the two windows that hear a moment vote on who speaks in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.speakers.models import FRAME, LEAD
from shardwright.speech.speakers.windows import HOP, LocalSpeaker

_PAUSE_FRAMES = 30  # A turn goes on over a pause of under half a second.
_SHORTEST_FRAMES = 6


def spans(
    speakers: Sequence[LocalSpeaker], people: Mapping[LocalSpeaker, int], windows: int
) -> Iterator[tuple[int, float, float]]:
    """Each person's number, with the start and the end of a turn, in a channel that has so many `windows`."""
    halves = defaultdict[int, list[tuple[int | None, np.ndarray]]](list)
    for speaker in speakers:
        for block, activity in enumerate(speaker.activity.reshape(2, HOP), speaker.window):
            halves[block].append((people.get(speaker), activity))
    runs = defaultdict[int, list[list[int]]](list)
    for block in sorted(halves):
        for person, speaking in _vote(halves[block], 2 if 0 < block < windows else 1):
            edges = block * HOP + np.flatnonzero(np.diff(speaking, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2).tolist():
                if runs[person] and start - runs[person][-1][1] < _PAUSE_FRAMES:
                    runs[person][-1][1] = end
                else:
                    runs[person].append([start, end])
    for person, own in runs.items():
        yield from ((person, _seconds(start), _seconds(end)) for start, end in own if end - start >= _SHORTEST_FRAMES)


def _vote(halves: Sequence[tuple[int | None, np.ndarray]], voters: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each person's frames in a block. The windows say how many speak in a frame, and the likeliest are taken."""
    count = np.rint(np.sum([activity for _, activity in halves], axis=0, dtype=np.float32) / voters)
    people = sorted({person for person, _ in halves if person is not None})
    votes = np.zeros((len(people), HOP), np.float32)
    for person, activity in halves:
        if person is not None:
            votes[people.index(person)] += activity
    ranks = (-votes).argsort(0).argsort(0)
    return zip(people, (ranks < count) & (votes > 0), strict=True)


def _seconds(frame: int) -> float:
    return round((LEAD + frame * FRAME) / SAMPLE_RATE, 3) if frame else 0.0
