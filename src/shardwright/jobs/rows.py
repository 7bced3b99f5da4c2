"""Checking every row of a manifest before any work starts."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwright.comm.mesh import Group
from shardwright.errors import AudioError, DataError, OptionError
from shardwright.speech.audio import SAMPLE_RATE, audio_seconds, load_audio, stream_audio
from shardwright.speech.manifest import Clip, Manifest, Problem

logger = logging.getLogger(__name__)

# Called with the work done so far and the work in all.
OnProgress = Callable[[int, int], None]

_LISTED = 100
_CHUNK = 256
# Durations in manifests are rounded, and lossy codecs pad.
_SLICE_SLACK_SECONDS = 0.25


def load_clip(clip: Clip) -> np.ndarray:
    """The samples of a row's recording, or of its slice. An error names the row."""
    try:
        return load_audio(clip.path, offset=clip.offset, duration=clip.duration)
    except AudioError as error:
        raise AudioError(str(Problem(clip.listed_in, clip.row, str(error)))) from None


def find_problems(
    clips: Sequence[Clip],
    check_target: Callable[[Clip], object],
    window: float | None,
    on_progress: OnProgress | None = None,
    world: Group | None = None,
) -> list[Problem]:
    """What is wrong with each row: `check_target` raises it, or the audio is unreadable or over `window` seconds.

    Recordings are decoded, since a sound header says nothing of the rest. The ranks of `world` share the work.
    """

    def problems_of(clip: Clip) -> list[Problem]:
        found = []
        for check in (check_target, lambda clip: _check_audio(clip, window)):
            try:
                check(clip)
            except (DataError, OptionError) as error:
                found.append(Problem(clip.listed_in, clip.row, str(error)))
        return found

    world = world or Group()
    ours, problems = clips[world.rank :: world.size], []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for start in range(0, len(ours), _CHUNK):
            problems += [problem for found in pool.map(problems_of, ours[start : start + _CHUNK]) for problem in found]
            if on_progress:
                on_progress(min((start + _CHUNK) * world.size, len(clips)), len(clips))
    return [problem for found in world.gather_objects(problems) for problem in found]


def _check_audio(clip: Clip, window: float | None) -> None:
    wanted = min(clip.duration or np.inf, window + 1 if window else np.inf) * SAMPLE_RATE
    samples = 0
    for block in stream_audio(clip.path, offset=clip.offset):
        samples += len(block)
        if samples >= wanted:
            break
    if clip.duration is not None:
        samples = min(samples, round(clip.duration * SAMPLE_RATE))
    if window and samples > window * SAMPLE_RATE:
        seconds = clip.duration or audio_seconds(clip.path) - clip.offset
        raise AudioError(
            f"{clip.path} lasts {seconds:.2f} s, and the model hears {window:g} s. "
            "Cut it into shorter clips, or give it rows with an offset and a duration."
        )
    if clip.duration is not None and samples / SAMPLE_RATE < clip.duration - _SLICE_SLACK_SECONDS:
        raise AudioError(
            f"{clip.path} ends at {clip.offset + samples / SAMPLE_RATE:.2f} s, "
            f"before the end of the slice at {clip.offset + clip.duration:g} s."
        )


def refuse_or_skip(problems: Sequence[Problem], skip: bool) -> int:
    """Report all `problems` together, as an error or, with `skip`, as a warning. Returns the number of bad rows."""
    count = len({problem[:2] for problem in problems})
    if not count:
        return 0
    lines = [f"  {problem}" for problem in sorted(problems)[:_LISTED]]
    if len(problems) > _LISTED:
        lines.append(f"  and {len(problems) - _LISTED:,} more problems.")
    rows, listing = f"{count:,} row{'s' * (count != 1)}", "\n".join(lines)
    if not skip:
        raise DataError(f"{rows} cannot be used:\n{listing}\nMend them, or leave them out with --skip-bad-rows.")
    logger.warning("skipping %s that cannot be used:\n%s", rows, listing)
    return count


def usable_clips(manifest: Manifest, problems: Sequence[Problem]) -> list[Clip]:
    """The clips of `manifest` that have none of `problems`."""
    bad = {problem[:2] for problem in problems}
    clips = [clip for clip in manifest.clips if (clip.listed_in, clip.row) not in bad]
    if not clips:
        raise DataError(f"No row of {manifest.path} can be used.")
    return clips
