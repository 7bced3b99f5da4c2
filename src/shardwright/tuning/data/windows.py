"""Subtitled recordings as windows that the model can hear at once. No cue is ever cut.

A window holds no speech that its text lacks: neither speech between cues, nor a part of an overlapping cue.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

from shardwright.tuning.data.clips import Clip, Manifest, Timing
from shardwright.tuning.data.rows import Problem
from shardwright.tuning.data.subtitles import Cue
from shardwright.tuning.data.uncued import Uncued, find_uncued

logger = logging.getLogger(__name__)

# Whether the decoder has room for these cues of a recording.
Fits = Callable[[Clip, Sequence[Cue]], bool]

_EDGE = 0.5  # Subtitles are timed loosely, so the ends of a pause may hold speech.
_SHORTEST_PAUSE = 2.0
_ROUNDING = 1e-6


def in_windows(
    manifest: Manifest, seconds: float, fits: Fits = lambda *_: True, uncued: Iterator[Uncued] | None = None
) -> Manifest:
    """Cut each subtitled recording into windows of up to `seconds`. A window's row is its first cue's.

    `uncued` gives each such recording's speech without cues in turn, if that has been found already.
    """
    if not any(clip.whole for clip in manifest.clips):
        return manifest
    uncued = uncued or iter(find_uncued([clip for clip in manifest.clips if clip.whole]))
    clips: list[Clip] = []
    problems = list(manifest.problems)
    crosstalk: list[Problem] = []
    for clip in manifest.clips:
        if clip.whole:
            packer = _Packer(clip, seconds, fits, next(uncued))
            clips += packer.windows()
            problems += packer.problems
            # Meetings have some such talk, and nothing can mend it. If it is most of a file, its times may be wrong.
            if clip.timing and 2 * len(packer.crosstalk) > len(clip.timing.cues):
                problems += packer.crosstalk
            else:
                crosstalk += packer.crosstalk
        else:
            clips.append(clip)
    if crosstalk:
        logger.warning("leaving out %d cues in which people talk at once, such as %s", len(crosstalk), crosstalk[0])
    return Manifest(manifest.path, clips, problems, manifest.doubts)


def in_turn(cues: Sequence[Cue]) -> list[Cue]:
    """Trim or join `cues` as Whisper writes them, so that none starts before the last has ended."""
    turns: list[Cue] = []
    for cue in cues:
        if turns and cue.start < turns[-1].end:
            last = turns.pop()
            cue = cue._replace(end=max(cue.end, last.end))
            if cue.start - last.start < 0.02:  # A timestamp's step.
                cue = last._replace(end=cue.end, text=f"{last.text} {cue.text}")
            else:
                turns.append(last._replace(end=cue.start))
        turns.append(cue)
    return turns


class _Packer:
    def __init__(self, recording: Clip, seconds: float, fits: Fits, uncued: Uncued) -> None:
        assert recording.timing is not None
        self._recording = recording
        self._cues = recording.timing.cues
        self._seconds = seconds + _ROUNDING
        self._fits = fits
        self._reached = list(itertools.accumulate((cue.end for cue in self._cues), max))
        self._uncued = dict(uncued)
        # A window can end only before a cue that no earlier one overlaps.
        ends = (at for at, cue in enumerate(self._cues) if not at or cue.start >= self._reached[at - 1])
        self._turn_after = dict(itertools.pairwise([*ends, len(self._cues)]))
        self.problems: list[Problem] = []
        self.crosstalk: list[Problem] = []

    def windows(self) -> Iterator[Clip]:
        """Each window starts where the one before ended, as in sequential decoding, if its first cues allow."""
        cues = self._cues
        first = 0
        before: tuple[Cue, ...] = ()
        earliest: float | None = 0.0
        while first < len(cues):
            turn = cues[first : self._turn_after[first]]
            if problems := self._objections(first):
                (self.problems if any(map(self._objection, turn)) else self.crosstalk).extend(problems)
                first += len(turn)
                before = ()
                earliest = None
                continue
            start = turn[0].start if earliest is None else min(earliest, turn[0].start)
            if first in self._uncued:
                start = min(max(start, self._uncued[first]), turn[0].start)
                before = ()
            end = max(cue.end for cue in turn)
            if end - start > self._seconds:
                start = min(max(start, turn[0].start - _EDGE, end - self._seconds + _ROUNDING), turn[0].start)
            stop = self._stop(first, start)
            window = self._window(first, stop, start, before)
            yield window
            assert window.timing is not None
            first = stop
            before = window.timing.cues
            earliest = self._reached[stop - 1]

    def _objections(self, first: int) -> list[Problem]:
        """Why the cue at `first`, and those that overlap it one after another, can be in no window."""
        turn = self._cues[first : self._turn_after[first]]
        causes = [self._objection(cue) for cue in turn]
        start = turn[0].start
        end = max(cue.end for cue in turn)
        if not any(causes) and end - start <= self._seconds:
            return []
        if any(causes):
            shared = f"it overlaps a cue between {start:g} s and {end:g} s that cannot be used."
        else:
            shared = f"the cues from {start:g} s to {end:g} s overlap with no break, so no window holds them all."
        listed_in = self._recording.listed_in
        return [Problem(listed_in, cue.number, cause or shared) for cue, cause in zip(turn, causes, strict=True)]

    def _objection(self, cue: Cue) -> str | None:
        if cue.end <= cue.start:
            return f"the cue at {cue.start:g} s ends at {cue.end:g} s, which is not after its start."
        if cue.end - cue.start > self._seconds:
            length = f"{cue.end - cue.start:g} s, and the model hears {self._seconds - _ROUNDING:g} s"
            return f"the cue at {cue.start:g} s lasts {length}. Split it."
        return None

    def _stop(self, first: int, start: float) -> int:
        """The cue after the fullest window from `start`."""
        stops = [self._turn_after[first]]
        while (stop := stops[-1]) < len(self._cues) and stop not in self._uncued and not self._objections(stop):
            if self._reached[self._turn_after[stop] - 1] - start > self._seconds:
                break
            stops.append(self._turn_after[stop])
        while len(stops) > 1 and not self._fits(self._recording, self._cues[first : stops[-1]]):
            stops.pop()
        return stops[-1]

    def _window(self, first: int, stop: int, start: float, before: tuple[Cue, ...]) -> Clip:
        cues = self._cues[first:stop]
        end = max(cue.end for cue in cues)
        after = self._cues[stop] if stop < len(self._cues) and stop not in self._uncued else None
        cut = after is not None and end <= after.start < start + self._seconds - _EDGE < after.end - _EDGE
        timing = Timing(
            tuple(Cue(round(cue.start - start, 6), round(cue.end - start, 6), cue.text) for cue in cues),
            before,
            round(after.start - start, 6) if after and cut else None,
            self._longest_pause(first, stop),
        )
        return self._recording._replace(
            text=" ".join(cue.text for cue in cues),
            offset=start,
            duration=round(end - start, 6),
            row=cues[0].number,
            timing=timing,
            whole=False,
        )

    def _longest_pause(self, first: int, stop: int) -> tuple[float, float] | None:
        """The offset and the duration of the longest pause before one of these cues."""
        ends = [self._reached[index - 1] if index else -_EDGE for index in range(first, stop)]
        length, end = max((cue.start - end, end) for cue, end in zip(self._cues[first:stop], ends, strict=True))
        length -= 2 * _EDGE
        return (end + _EDGE, min(length, self._seconds - _ROUNDING)) if length >= _SHORTEST_PAUSE else None
