"""Subtitled recordings as windows that the model can hear at once. No cue is ever cut."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from shardwright.tuning.data.clips import Clip, Manifest, Timing
from shardwright.tuning.data.rows import Problem
from shardwright.tuning.data.subtitles import Cue

# Whether the decoder has room for these cues of a recording.
Fits = Callable[[Clip, Sequence[Cue]], bool]

_EDGE = 0.5  # Subtitles are timed loosely, so the ends of a pause may hold speech.
_SHORTEST_PAUSE = 2.0
_ROUNDING = 1e-6


def in_windows(manifest: Manifest, seconds: float, fits: Fits = lambda *_: True) -> Manifest:
    """Cut each subtitled recording into windows of up to `seconds`. A window's row is its first cue's."""
    if not any(clip.whole for clip in manifest.clips):
        return manifest
    clips: list[Clip] = []
    problems = list(manifest.problems)
    for clip in manifest.clips:
        if clip.whole:
            packer = _Packer(clip, seconds, fits)
            clips += packer.windows()
            problems += packer.problems
        else:
            clips.append(clip)
    return Manifest(manifest.path, clips, problems)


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
    def __init__(self, recording: Clip, seconds: float, fits: Fits) -> None:
        assert recording.timing is not None
        self._recording = recording
        self._cues = recording.timing.cues
        self._seconds = seconds + _ROUNDING
        self._fits = fits
        self._reached = list(itertools.accumulate((cue.end for cue in self._cues), max))
        self.problems: list[Problem] = []

    def windows(self) -> Iterator[Clip]:
        """Each window starts where the one before ended, as in sequential decoding, if its first cues allow."""
        cues = self._cues
        first = 0
        before: tuple[Cue, ...] = ()
        while first < len(cues):
            if cause := self._objection(cues[first]):
                self.problems.append(Problem(self._recording.listed_in, cues[first].number, cause))
                first = first + 1
                before = ()
                continue
            start = cues[first].start
            if not first or not self._objection(cues[first - 1]):
                start = min(start, self._reached[first - 1] if first else 0.0)
            stop = self._stop(first, start)
            if stop == first or self._overlap(stop):
                late = max(start, cues[first].start - _EDGE, cues[first].end - self._seconds + _ROUNDING)
                if stop == first or not self._overlap(self._stop(first, late)):
                    start = late
                    stop = self._stop(first, late)
            window = self._window(first, stop, start, before)
            yield window
            assert window.timing is not None
            first = stop
            before = window.timing.cues

    def _objection(self, cue: Cue) -> str | None:
        if cue.end <= cue.start:
            return f"the cue at {cue.start:g} s ends at {cue.end:g} s, which is not after its start."
        if cue.end - cue.start > self._seconds:
            length = f"{cue.end - cue.start:g} s, and the model hears {self._seconds - _ROUNDING:g} s"
            return f"the cue at {cue.start:g} s lasts {length}. Split it."
        return None

    def _stop(self, first: int, start: float) -> int:
        """The cue after the fullest window from `start`. It is one that none before it overlaps, if there is one."""
        stop = first
        for cue in itertools.islice(self._cues, first, None):
            if cue.end - start > self._seconds or self._objection(cue):
                break
            stop += 1
        while stop > first + 1 and not self._fits(self._recording, self._cues[first:stop]):
            stop -= 1
        return min(range(stop, first, -1), key=self._overlap, default=first)

    def _overlap(self, index: int) -> float:
        """The seconds for which a cue is spoken over those before it."""
        return max(self._reached[index - 1] - self._cues[index].start, 0) if 0 < index < len(self._cues) else 0

    def _window(self, first: int, stop: int, start: float, before: tuple[Cue, ...]) -> Clip:
        cues = self._cues[first:stop]
        end = max(cue.end for cue in cues)
        after = self._cues[stop] if stop < len(self._cues) else None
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
