"""Which of all the windows' speakers are the same person: average linkage on their embeddings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform

from shardwright.speech.speakers.windows import LocalSpeaker

# Similarities are cosines, corrected for the noise in an embedding of little speech, so that one voice is near 1 at any
# length. In an embedding of this many seconds, the noise is as large as the voice.
_NOISY_SECONDS = 2.0
_SAME = 0.7
_SURELY_SAME = 0.9  # Not even a user's count splits a cluster that is this alike.
_SHARED_WINDOW = 0.3  # Taken off for two whom the segmenter has told apart.
_OTHER_CHANNEL = 100.0
_SHORTEST_SECONDS = 1.0  # An embedding of less speech cannot start a cluster.
# Every long recording has laughs and coughs that are like nobody. A speaker needs this share, or else these seconds.
_LEAST_SHARE = 0.02
_ENOUGH_SECONDS = 2 * 8.0  # Speech is heard in two windows.
_MOST_CLUSTERED = 4000  # About three hours. The memory grows with the square.


class _Cut(NamedTuple):
    """Clusters of indices, the longest first, and their seconds. `alike` is that of the two which would part next."""

    clusters: list[list[int]]
    seconds: list[float]
    alike: float


def identify(speakers: Sequence[LocalSpeaker], fewest: int, most: int) -> dict[LocalSpeaker, int]:
    """The number of the person that each speaker is, for those that have an embedding. They come window by window."""
    embedded = [speaker for speaker in speakers if speaker.embedding is not None]
    if not embedded:
        return {}
    clusters = _clusters(embedded, fewest, most)
    centres = np.stack([_centre(cluster) for cluster in clusters])
    channels = [{speaker.channel for speaker in cluster} for cluster in clusters]
    people: dict[LocalSpeaker, int] = {}
    for (channel, _), group in itertools.groupby(embedded, lambda speaker: (speaker.channel, speaker.window)):
        together = list(group)
        own = [number for number, heard in enumerate(channels) if channel in heard] or list(range(len(clusters)))
        people |= {speaker: own[index] for speaker, index in zip(together, _match(together, centres[own]), strict=True)}
    return people


def _clusters(speakers: Sequence[LocalSpeaker], fewest: int, most: int) -> list[list[LocalSpeaker]]:
    """The clusters that the threshold gives. If their number is out of range, the tree is cut higher or lower."""
    clear = _thinned([each for each in speakers if each.seconds >= _SHORTEST_SECONDS])
    clear = clear or [max(speakers, key=lambda speaker: speaker.seconds)]
    least = min(_LEAST_SHARE * sum(speaker.seconds for speaker in clear), _ENOUGH_SECONDS)
    for cut in _cuts(clear):
        large = [cluster for cluster, seconds in zip(cut.clusters, cut.seconds, strict=True) if seconds >= least]
        if len(large) >= most or cut.alike >= (_SAME if len(large) >= fewest else _SURELY_SAME):
            break
    clusters = [[clear[index] for index in cluster] for cluster in large or cut.clusters[:1]]
    heard = {speaker.channel for cluster in clusters for speaker in cluster}
    # Whoever is alone on a channel is somebody, however little they say.
    by_length = sorted(speakers, key=lambda speaker: speaker.seconds)
    clusters += {each.channel: [each] for each in by_length if each.channel not in heard}.values()
    return _with_outliers(clusters[:most], speakers, fewest)


def _with_outliers(
    clusters: list[list[LocalSpeaker]], speakers: Sequence[LocalSpeaker], fewest: int
) -> list[list[LocalSpeaker]]:
    """People who are known to be missing say very little. Each is taken to be the voice least like any other."""
    corrected = _corrected(speakers)
    while len(clusters) < min(fewest, len(speakers)):
        nearest = (corrected @ np.stack([_centre(cluster) for cluster in clusters]).T).max(1)
        clusters = [*clusters, [speakers[nearest.argmin()]]]
    return clusters


def _thinned(speakers: Sequence[LocalSpeaker]) -> Sequence[LocalSpeaker]:
    kept = np.linspace(0, len(speakers) - 1, min(len(speakers), _MOST_CLUSTERED)).round().astype(int)
    return [speakers[index] for index in kept]


def _cuts(speakers: Sequence[LocalSpeaker]) -> Iterator[_Cut]:
    """The cuts of the tree, from one cluster to one for each speaker."""
    count = len(speakers)
    members = [[index] for index in range(count)]
    seconds = [speaker.seconds for speaker in speakers]
    merges = _merges(speakers) if count > 1 else []
    for first, second, _ in merges:
        members.append(members[first] + members[second])
        seconds.append(seconds[first] + seconds[second])
    nodes = {len(members) - 1}
    for node in range(len(members) - 1, count - 2, -1):
        first, second, alike = merges[node - count] if node >= count else (0, 0, np.inf)
        ordered = sorted(nodes, key=lambda each: -seconds[each])
        yield _Cut([members[each] for each in ordered], [seconds[each] for each in ordered], alike)
        nodes = nodes - {node} | {first, second}


def _merges(speakers: Sequence[LocalSpeaker]) -> list[tuple[int, int, float]]:
    """The two nodes of each merge, and their similarity, which falls from one merge to the next."""
    corrected = _corrected(speakers)
    similarities = corrected @ corrected.T
    channels = np.array([speaker.channel for speaker in speakers])
    windows = np.array([speaker.window for speaker in speakers])
    similarities[windows[:, None] == windows] -= _SHARED_WINDOW
    similarities[channels[:, None] != channels] -= _OTHER_CHANNEL
    pairs = squareform(similarities, checks=False)
    top = float(pairs.max())
    return [(int(first), int(second), top - distance) for first, second, distance, _ in linkage(top - pairs, "average")]


def _corrected(speakers: Sequence[LocalSpeaker]) -> np.ndarray:
    seconds = np.maximum([speaker.embedded_seconds for speaker in speakers], _SHORTEST_SECONDS / 2)
    scales = np.sqrt(1 + _NOISY_SECONDS / seconds).astype(np.float32)
    corrected: np.ndarray = np.array([speaker.embedding for speaker in speakers]) * scales[:, None]
    return corrected


def _centre(cluster: Sequence[LocalSpeaker]) -> np.ndarray:
    weights = [max(speaker.embedded_seconds, _SHORTEST_SECONDS / 2) for speaker in cluster]
    total: np.ndarray = np.average(np.array([speaker.embedding for speaker in cluster]), axis=0, weights=weights)
    return total / (np.linalg.norm(total) or 1)


def _match(speakers: Sequence[LocalSpeaker], centres: np.ndarray) -> list[int]:
    """A centre for each speaker of one window. They get different ones, unless a voice is plain or none is left."""
    similarities = _corrected(speakers) @ centres.T
    clean = np.array([speaker.seconds > 0 for speaker in speakers])
    chosen = similarities.argmax(1)
    rows, columns = linear_sum_assignment(similarities * np.where(clean, 1, 0.5)[:, None], maximize=True)
    for row, column in zip(rows, columns, strict=True):
        if speakers[row].seconds < _SHORTEST_SECONDS or similarities[row].max() < _SAME:
            chosen[row] = column
    return list(chosen)
