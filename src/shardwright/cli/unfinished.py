"""What is known of a recording so far, kept on disk so that a job that was stopped can go on from there."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from shardwright.cli.flags import Given
from shardwright.cli.origin import Source, digest
from shardwright.common.files import write_whole
from shardwright.errors import StorageError
from shardwright.speech.notice import Notice
from shardwright.speech.text import graphemes
from shardwright.speech.transcript.edits import with_leading_space
from shardwright.speech.transcript.transcript import Segment, Transcript, Word

_VERSION = 1
_KEPT_DAYS = 30
_LEAD_IN_SECONDS = 20
_ROUNDING_SECONDS = 0.02
_SHORTEST_WORD_SECONDS = 0.15
_WINDOW_SECONDS = 30

Hear = Callable[[Sequence[float]], Transcript]
"""Transcribes some clips of the recording once more."""


class Unfinished:
    """The segments and notices of one recording as they come, after those that an earlier run saved.

    The new run hears the last of the saved speech again, and so goes on in its language and after its words. That is
    a clip of its own, and no window spans two clips, so the text before the cut is told exactly from that after it.

    Split channels seldom pause together, so one may be known to a time after the cut. Its windows that start before
    that time are left out, and the gap up to its next window is heard on its own. Times within a window are too rough
    to cut the text by.

    Args:
        folder: Where the progress of this recording is saved, in a file for each set of settings.
        source: The recording.
        settings: The model and the options, with the `clip_timestamps` that were asked for.

    Attributes:
        seconds: How far the work has got.
        start: Where this run takes over. It is 0 unless `load` found some progress.
    """

    def __init__(self, folder: Path, source: Source, settings: Given) -> None:
        self.segments: list[Segment] = []
        self.notices: list[Notice] = []
        self.seconds = 0.0
        self.start = 0.0
        self._file = folder / digest(settings)[:32]
        self._source = source
        self._asked = settings.get("clip_timestamps", [0])
        self._saved_seconds = 0.0
        self._earlier: list[Segment] = []
        self._earlier_notices: list[Notice] = []
        self._last: dict[int | None, Segment] = {}  # Of the earlier segments, by channel.
        self._gaps: dict[int | None, float] = {}  # Where each starts, by channel.
        self._taken = 0

    def load(self) -> None:
        """Take over what was saved, if that is whole, and is of the same sound and settings."""
        try:
            saved = json.loads(self._file.read_bytes())
            if saved["version"] != _VERSION or saved["content"] != self._source.content:
                return
            segments = list(map(_segment, saved["segments"]))
            notices = [Notice(**fields) for fields in saved["notices"]]
            seconds = float(saved["seconds"])
        except (OSError, ValueError, TypeError, KeyError):
            return
        self._earlier = sorted(segments, key=lambda segment: segment.start)
        self._last = {segment.channel: segment for segment in self._earlier}
        self.start = round(max(seconds, self._known_to(None)), 3)
        self._gaps = {
            channel: last.end for channel, last in self._last.items() if last.end > self.start + _ROUNDING_SECONDS
        }
        self._earlier_notices = [notice for notice in notices if notice.start < self._known_to(notice.channel)]
        self.segments = list(self._earlier)
        self.notices = list(self._earlier_notices)
        self.seconds = self._saved_seconds = self.start

    @property
    def whole_seconds(self) -> float:
        """All segments that start before this are known."""
        return min([self.seconds, *self._gaps.values()])

    @property
    def unsaved(self) -> bool:
        """Whether there is progress to save. It reads the recording once, for the digest that `save` needs."""
        return self.whole_seconds > self._saved_seconds and self._source.content is not None

    def save(self) -> None:
        """Save what is known, whole or not at all, and for this user's eyes alone."""
        known = {"seconds": self.whole_seconds, "segments": self.segments, "notices": self.notices}
        saved = {"version": _VERSION, "content": self._source.content, **known}
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot write in {self._file.parent}: {error.strerror}.") from None
        write_whole(self._file, json.dumps(saved, default=vars))
        self._saved_seconds = self.whole_seconds

    @property
    def is_saved(self) -> bool:
        """Whether another run would find something to go on from."""
        return self._saved_seconds > 0

    def discard(self) -> None:
        """Delete the recording's saved progress, under any settings."""
        _delete(self._file.parent, math.inf)

    def clips(self, start: float, end: float = math.inf) -> list[float]:
        """The `clip_timestamps` for a lead-in, and then for what was asked for between `start` and `end`."""
        spans = [(start, end)]
        if before := [segment for segment in self._earlier if segment.start < start]:
            last = before[-1]
            stop = min(last.end, start)
            recent = (
                each for each in before if each.start > stop - _LEAD_IN_SECONDS and each.language == last.language
            )
            spans.insert(0, (next(recent, last).start, stop))
        parts = list(itertools.zip_longest(self._asked[::2], self._asked[1::2], fillvalue=math.inf))
        shared = [(max(span[0], part[0]), min(span[1], part[1])) for span in spans for part in parts]
        edges = [edge for low, high in shared if low < high for edge in (low, high) if edge < math.inf]
        return edges or [start, start]

    def add(self, segment: Segment, hear: Hear) -> None:
        """Take a segment of this run, unless its sound is accounted for."""
        if segment.channel in self._gaps:
            window_start = segment.start if segment.seek is None else segment.seek / 100
            if window_start < self._gaps[segment.channel] - _ROUNDING_SECONDS:
                return
            self._fill(segment.channel, window_start, hear)
        self._keep(segment)

    def fill_gaps(self, hear: Hear, done: bool) -> None:
        """Fill the gaps that no window can follow closely any more."""
        for channel, start in list(self._gaps.items()):
            if done or self.seconds >= start + _WINDOW_SECONDS:
                self._fill(channel, self.seconds, hear)

    def take(self) -> list[Segment]:
        """The segments since the last call, in order. They wait while a gap may yet give earlier ones."""
        new = [] if self._gaps else self.segments[self._taken :]
        self._taken += len(new)
        return sorted(new, key=lambda segment: segment.start) if self.start else new

    def _fill(self, channel: int | None, end: float, hear: Hear) -> None:
        start = self._gaps[channel]
        if end - start >= _SHORTEST_WORD_SECONDS:
            for segment in hear(self.clips(start, min(end, start + _WINDOW_SECONDS))).segments:
                if segment.channel == channel:
                    self._keep(segment)
        del self._gaps[channel]

    def _keep(self, segment: Segment) -> None:
        known = self._known_to(segment.channel)
        if not self.start or (segment.start >= known - _ROUNDING_SECONDS and segment.end > known):
            self.segments.append(self._with_language(segment))

    def _with_language(self, segment: Segment) -> Segment:
        """Segments name no language until their run hears a second, and this run began in that of the lead-in."""
        if segment.language or not self._earlier:
            return segment
        return dataclasses.replace(segment, language=self._last.get(segment.channel, self._earlier[-1]).language)

    def note(self, notice: Notice) -> None:
        """Take a notice of this run, unless it is of sound that the earlier run has accounted for."""
        if self.start and notice.kind != "lost" and notice.end <= self._known_to(notice.channel):
            return
        if notice not in self._earlier_notices:  # The file is read from its start again, and shows the same losses.
            self.notices.append(notice)

    def whole(self, transcript: Transcript, hear: Hear) -> Transcript:
        """The transcript of all of the recording, given that of this run."""
        ordered = sorted(self.segments, key=lambda segment: segment.start)
        segments = [dataclasses.replace(segment, id=number) for number, segment in enumerate(ordered)]
        segments[1:] = [_spaced(*pair) for pair in itertools.pairwise(segments)]
        unnamed = transcript.language
        opening = list(itertools.takewhile(lambda segment: not segment.language, segments))
        if 0 < len(opening) < len(segments):  # The opening's language need not be one that this run has heard.
            start = opening[0].start
            unnamed = hear(self.clips(start, min(start + _LEAD_IN_SECONDS, opening[-1].end))).language or unnamed
        spoken = Counter[str | None]()
        for segment in segments:
            spoken[segment.language or unnamed] += round(1000 * (segment.end - segment.start))
        language = max(spoken, key=spoken.__getitem__, default=transcript.language)
        return Transcript(
            text="".join(segment.text for segment in segments).strip(),
            segments=tuple(segments),
            language=language,
            language_probability=transcript.language_probability if language == transcript.language else None,
            duration=max(transcript.duration, self.start),
            notices=tuple(sorted(self.notices, key=lambda notice: notice.start)),
        )

    def _known_to(self, channel: int | None) -> float:
        return max(self.start, self._last[channel].end) if channel in self._last else self.start


def state_folder() -> Path:
    """Where progress is saved if the text is printed, and so has no folder of its own."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "shardwright")


def forget_old_progress() -> None:
    """Delete the progress in `state_folder` that nobody came back for."""
    for folder in state_folder().glob("*.progress"):
        _delete(folder, time.time() - _KEPT_DAYS * 86400)


def _delete(folder: Path, before: float) -> None:
    with contextlib.suppress(OSError):
        for file in folder.iterdir():
            if file.stat().st_mtime < before:
                file.unlink()
        folder.rmdir()


def _segment(fields: Given) -> Segment:
    words = fields["words"] and tuple(Word(**word) for word in fields["words"])
    return dataclasses.replace(Segment(**fields), tokens=tuple(fields["tokens"]), words=words)


def _spaced(last: Segment, segment: Segment) -> Segment:
    """Many tuned models start their text with no space, which the engine adds only after a segment of the same run."""
    meeting = last.text[-1:] + segment.text[:1]
    if last.seek == segment.seek or meeting != meeting.strip() or graphemes.is_unspaced(last.text + segment.text):
        return segment
    return with_leading_space(segment)
