"""Finding speech that a recording's subtitles leave out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from shardwright.common.limits import usable_cores
from shardwright.common.processes import Group
from shardwright.errors import AudioError
from shardwright.speech.audio import SAMPLE_RATE, load_audio
from shardwright.speech.vad.regions import MARGIN, find_stretches
from shardwright.tuning.data.clips import Clip

# The place of each cue that speech with no cue comes before, and the second by which that speech is over.
Uncued: TypeAlias = Sequence[tuple[int, float]]

_OVERHANG = 0.4  # Subtitles are timed loosely, so a cue's own words may reach this far beyond it.
_SHORTEST = 0.1
_CONTEXT = 1.0
_LONGEST_GAP = 31.0  # No window reaches further back from a cue.


def find_uncued(recordings: Sequence[Clip], world: Group | None = None) -> list[Uncued]:
    """Listen between the cues of each subtitled recording. The ranks of `world` share the work."""
    world = world or Group()
    gaps = [(number, *gap) for number, recording in enumerate(recordings) for gap in _gaps(recording)]
    ours = gaps[world.rank :: world.size]
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        ends = pool.map(lambda gap: _end_of_speech(recordings[gap[0]].path, gap[2], gap[3]), ours)
        heard = [(gap[0], gap[1], end) for gap, end in zip(ours, ends, strict=True) if end is not None]
    found: list[list[tuple[int, float]]] = [[] for _ in recordings]
    for number, place, end in sorted(itertools.chain(*world.all_gather_object(heard))):
        found[number].append((place, end))
    return list(found)


def _gaps(recording: Clip) -> list[tuple[int, float | None, float]]:
    """The place of each cue that follows a gap, where the cues before it end, if it has any, and its own start."""
    assert recording.timing is not None
    cues = recording.timing.cues
    reached = [None, *itertools.accumulate((cue.end for cue in cues), max)]
    return [(at, reached[at], cue.start) for at, cue in enumerate(cues) if cue.start - (reached[at] or 0) > _SHORTEST]


def _end_of_speech(path: str, after: float | None, before: float) -> float | None:
    """When the last speech between two cues is over, unless it is all their own."""
    offset = max((after or 0) - _CONTEXT, before - _LONGEST_GAP, 0)
    try:
        samples = load_audio(path, offset=offset, duration=before + _CONTEXT - offset)
    except AudioError:  # The check of the windows reports it.
        return None
    for stretch in reversed(find_stretches(samples)):
        start = offset + stretch.start / SAMPLE_RATE
        end = offset + stretch.end / SAMPLE_RATE
        if after is not None and start < after:
            start = after + _OVERHANG
        if (before - _OVERHANG if end > before else end) - start >= _SHORTEST:
            return round(min(end + MARGIN / SAMPLE_RATE, before), 3)
    return None
