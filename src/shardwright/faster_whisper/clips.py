"""faster-whisper's two forms of `clip_timestamps`, and the engine's: seconds at which parts start and end, in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from shardwright.errors import OptionError
from shardwright.faster_whisper.vad import Span
from shardwright.speech.audio import SAMPLE_RATE

_LATEST = 1e9  # Seconds. The engine takes no later time, and programs give infinity for the end.


def edges_of(clips: str | Sequence[float]) -> list[float]:
    """The seconds in a list, or in text such as "0,10,20". Empty if they stand for the whole recording."""
    try:
        edges = [float(edge) for edge in (clips.split(",") if isinstance(clips, str) and clips else clips)]
    except (TypeError, ValueError):
        raise OptionError(f"clip_timestamps must be seconds, such as '30,90' or [30, 90], not {clips!r}.") from None
    edges = [min(max(edge, 0), _LATEST) for edge in edges]
    return [] if edges == [0] else edges


def as_clips(edges: Sequence[float]) -> list[dict[str, float]]:
    """The parts that start and end at `edges`, in turn. The last may lack its end."""
    pairs = zip(edges[::2], [*edges[1::2], math.inf], strict=False)
    return [{"start": start, "end": end} for start, end in pairs if start < end]


def spans_of(clips: Sequence[Mapping[str, float]], length: int) -> list[Span]:
    """What a recording of `length` samples has of each clip. They may overlap, and come in any order."""
    try:
        pairs = [(float(clip["start"]), float(clip["end"])) for clip in clips]
    except (TypeError, ValueError, LookupError):
        raise OptionError(
            f"In batches, clip_timestamps must be like [{{'start': 30, 'end': 45}}], not {clips!r}."
        ) from None
    spans = []
    for start, end in pairs:
        if not 0 <= start <= end:
            raise OptionError(f"clip_timestamps has a clip from {start} to {end}. Use 0 <= start <= end.")
        spans.append(Span(start=round(min(start * SAMPLE_RATE, length)), end=round(min(end * SAMPLE_RATE, length))))
    return [span for span in spans if span["end"] > span["start"]]


def edges_between(pieces: Sequence[Sequence[Span]]) -> list[float]:
    """Where each piece starts and ends once all their spans are end to end. Empty if there is only one."""
    lengths = (sum(span["end"] - span["start"] for span in piece) for piece in pieces)
    pairs = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [sample / SAMPLE_RATE for pair in pairs for sample in pair] if len(pieces) > 1 else []
