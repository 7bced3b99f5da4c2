"""Loading a row's sound, and checking every row of a manifest before any work starts."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shardwright.common.limits import usable_cores
from shardwright.common.processes import Group
from shardwright.errors import AudioError, DataError, OptionError
from shardwright.speech.audio import SAMPLE_RATE, AudioSource, audio_seconds, load_audio, stream_audio
from shardwright.tuning.data import subtitles
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.labels import quoted
from shardwright.tuning.data.rows import Listing, Problem, Row
from shardwright.tuning.data.texts import Text

logger = logging.getLogger(__name__)

# Called with the work done so far and the work in all.
OnProgress = Callable[[int, int], None]

_LISTED = 100
_REPEATS = 3
_CHUNK = 256
# Durations in manifests are rounded, and lossy codecs pad.
_SLICE_SLACK_SECONDS = 0.25


def load_clip(clip: Clip) -> np.ndarray:
    """The samples of a row's recording, or of its slice. An error names the row."""
    try:
        clip = _located(clip)
        return load_audio(source_of(clip), offset=clip.offset, duration=clip.duration)
    except (AudioError, DataError) as error:
        raise AudioError(str(Problem(clip.listed_in, clip.row, str(error)))) from None


def source_of(clip: Clip) -> AudioSource:
    """A row's whole recording."""
    content = clip.embedded.read() if clip.embedded else None
    if content is None:
        return clip.path
    file = io.BytesIO(content)
    file.name = clip.path
    return file


def _located(clip: Clip) -> Clip:
    """A file that lasts just as long as its slice, and so cannot hold it, is that slice already."""
    if not clip.maybe_cut or clip.duration is None or clip.offset <= 2 * _SLICE_SLACK_SECONDS:
        return clip
    seconds = _seconds_heard(source_of(clip), 0, clip.duration + 2 * _SLICE_SLACK_SECONDS)
    return clip._replace(offset=0.0, duration=None) if abs(seconds - clip.duration) <= _SLICE_SLACK_SECONDS else clip


def _seconds_heard(source: AudioSource, offset: float, most: float) -> float:
    samples = 0
    with contextlib.closing(stream_audio(source, offset=offset)) as blocks:
        for block in blocks:
            samples += len(block)
            if samples >= most * SAMPLE_RATE:
                return most
    return samples / SAMPLE_RATE


def class_of(clip: Clip | Text, classes: Mapping[str, int]) -> int:
    """The number of a row's label."""
    if not clip.label:
        raise DataError("it has no label.")
    if clip.label not in classes:
        known = quoted(list(classes))
        raise DataError(f"its label {clip.label!r} is not one that the model is trained on: {known}.")
    return classes[clip.label]


def find_problems(
    clips: Sequence[Clip],
    check_target: Callable[[Clip], object],
    window: float | None,
    on_progress: OnProgress | None = None,
    world: Group | None = None,
    check_length: Callable[[Clip, int], object] | None = None,
) -> list[Problem]:
    """What is wrong with each row: `check_target` raises it, or the audio is unreadable or over `window` seconds.

    `check_length` is given each row that is otherwise sound, and the number of its samples.
    Recordings are decoded, since a sound header says nothing of the rest. The ranks of `world` share the work.
    """

    def problems_of(clip: Clip) -> list[Problem]:
        found: list[Problem] = []

        def check_sound(clip: Clip) -> None:
            seconds = _check_audio(clip, window)
            if check_length and not found:
                check_length(clip, round(seconds * SAMPLE_RATE))

        for check in (check_target, check_sound):
            try:
                check(clip)
            except (DataError, OptionError) as error:
                found.append(Problem(clip.listed_in, clip.row, str(error)))
        return found

    world = world or Group()
    ours = clips[world.rank :: world.size]
    problems = []
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for start in range(0, len(ours), _CHUNK):
            problems += [problem for found in pool.map(problems_of, ours[start : start + _CHUNK]) for problem in found]
            if on_progress:
                on_progress(min((start + _CHUNK) * world.size, len(clips)), len(clips))
    return [problem for found in world.all_gather_object(problems) for problem in found]


def _check_audio(clip: Clip, window: float | None) -> float:
    """Raise what is wrong with a row's sound, or return its seconds."""
    clip = _located(clip)
    seconds = _seconds_heard(
        source_of(clip), clip.offset, min(clip.duration or np.inf, window + 1 if window else np.inf)
    )
    if window and round(seconds * SAMPLE_RATE) > window * SAMPLE_RATE:
        raise AudioError(_too_long(clip, window))
    needed = (clip.duration or 0) - _SLICE_SLACK_SECONDS
    if clip.timing and clip.timing.cues:  # The last cue may stay on the screen after the sound has ended.
        needed = (clip.timing.cues[-1].start + clip.timing.cues[-1].end) / 2
    if seconds < needed:
        end = max(clip.duration or 0, clip.timing.cues[-1].end if clip.timing and clip.timing.cues else 0)
        raise AudioError(
            f"{clip.path} ends at {clip.offset + seconds:.2f} s, "
            f"before the end of the {'cues' if clip.timing else 'slice'} at {clip.offset + end:g} s."
        )
    if window and clip.timing and clip.timing.following is not None:
        _seconds_heard(source_of(clip), clip.offset + seconds, window - seconds)
    return seconds


def _too_long(clip: Clip, window: float) -> str:
    if clip.duration or clip.embedded:
        seconds = clip.duration or _seconds_heard(source_of(clip), clip.offset, np.inf)
    else:
        seconds = audio_seconds(clip.path) - clip.offset
    beside = [file for suffix in subtitles.SUFFIXES if (file := Path(clip.path).with_suffix(suffix)).exists()]
    return f"{clip.path} lasts {seconds:.2f} s, and the model hears {window:g} s. " + (
        f"To train on its subtitles, name {beside[0]} in place of the index."
        if beside
        else "Cut it into shorter clips, or give it rows with an offset and a duration."
    )


def refuse_doubts(doubts: Sequence[str]) -> None:
    """Refuse data that may not be read as the user meant, with all the reasons together."""
    if len(doubts) == 1:
        raise DataError(doubts[0])
    if doubts:
        raise DataError("The data is unclear:" + "".join(f"\n  {doubt}" for doubt in doubts[:_LISTED]))


def refuse_or_skip(listings: Sequence[Listing], problems: Sequence[Problem], skip: bool) -> int:
    """Report all `problems` together, as an error or, with `skip`, as a warning. Returns the number of bad rows."""
    bad = {problem[:2] for problem in problems}
    if not bad:
        return 0
    for listing in listings:
        if all((row.listed_in, row.row) in bad for row in listing.rows):
            files = {each.listed_in for each in (*listing.rows, *listing.problems)}
            own = [problem for problem in problems if problem.listed_in in files]
            raise DataError(f"No row of {listing.path} can be used:\n{_listed(own)}")
    rows = "1 row" if len(bad) == 1 else f"{len(bad):,} rows"
    if not skip:
        raise DataError(
            f"{rows} cannot be used:\n{_listed(problems)}\nMend them, or leave them out with --skip-bad-rows."
        )
    logger.warning("skipping %s that cannot be used:\n%s", rows, _listed(problems))
    return len(bad)


def _listed(problems: Sequence[Problem]) -> str:
    """A line for each problem, but only one for a cause that many rows of a file share."""
    alike = collections.defaultdict(list)
    for problem in sorted(problems):
        alike[problem.listed_in, problem.cause].append(problem)
    entries = []
    for first, *others in alike.values():
        if len(others) < _REPEATS:
            entries += [(problem, "") for problem in (first, *others)]
        else:
            rows = ", ".join(str(problem.row) for problem in others[:10])
            entries.append((first, f" The same goes for {len(others):,} more rows, such as {rows}."))
    lines = [f"  {problem}{more}" for problem, more in sorted(entries)[:_LISTED]]
    if len(entries) > _LISTED:
        lines.append(f"  and {len(entries) - _LISTED:,} more problems.")
    return "\n".join(lines)


def usable_rows(listing: Listing[Row], problems: Sequence[Problem]) -> list[Row]:
    """The rows of `listing` that have none of `problems`."""
    bad = {problem[:2] for problem in problems}
    return [row for row in listing.rows if (row.listed_in, row.row) not in bad]


def require_rows(listings: Sequence[Listing]) -> None:
    """Refuse a data set none of whose rows could be read, and say what is wrong with them."""
    for listing in listings:
        if not listing.rows:
            refuse_or_skip([listing], listing.problems, skip=False)


def set_names(paths: Sequence[Path]) -> list[str]:
    """A short name for each data set, wherever it is named from: as much of its path's end as tells it apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    if len(set(parts)) < len(parts):
        twice = next(path for path, own in zip(paths, parts, strict=True) if parts.count(own) > 1)
        raise OptionError(f"{twice} is named twice. Name each data set once; --weights shows one more often.")
    kept = next(n for n in itertools.count(1) if len({own[-n:] for own in parts}) == len(parts))
    return [Path(*own[-kept:]).as_posix() for own in parts]
