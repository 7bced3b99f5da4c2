"""The scheduler's clients behind `transcribe` and `detect_language`. They run in the caller's thread."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from shardwright.faster_whisper.results import Segment
from shardwright.faster_whisper.splice import Splice
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.engine.recording import Recording
from shardwright.speech.engine.scheduler import Client, Request, Scheduler
from shardwright.speech.whisper.decoding.search import Probabilities, Rules, likeliest
from shardwright.speech.whisper.longform.language import detections


def detect(scheduler: Scheduler, rules: Rules, samples: np.ndarray, windows: int, threshold: float) -> Probabilities:
    """Those of the first of `windows` windows that passes `threshold`, else of the majority's surest window."""
    votes = defaultdict[str, list[Probabilities]](list)
    samples = samples if len(samples) else np.zeros(SAMPLE_RATE, np.float32)
    for start in range(0, len(samples), rules.window_size)[:windows]:
        found = _detect_window(scheduler, rules, samples[start : start + rules.window_size])
        if max(found.values()) > threshold:
            return found
        votes[likeliest(found)].append(found)
    majority = max(votes.values(), key=len)
    return max(majority, key=lambda found: max(found.values()))


def _detect_window(scheduler: Scheduler, rules: Rules, samples: np.ndarray) -> Probabilities:
    request = Request[None]()
    found: Probabilities = {}

    def note(results: list[Probabilities]) -> None:
        found.update(results[0])
        request.finish()

    request.waiting += detections(rules, [samples], note)
    with _scheduled(scheduler, request):
        scheduler.wait(lambda: request.done)
    if request.error is not None:
        raise request.error
    return found


def transcribe(
    scheduler: Scheduler, rules: Rules, splice: Splice, language: str | None, log_progress: bool
) -> tuple[Generator[Segment, None, None], Probabilities | None]:
    """The lazy segments. With no `language`, the first window is begun now, and its probabilities come too."""

    def run() -> Generator[Segment | Probabilities | None, None, None]:
        if not len(splice.samples):
            return
        recording = Recording(scheduler, Client(), rules, splice.samples, language, lambda: None)
        with _scheduled(scheduler, recording):
            if language is None:
                scheduler.wait(lambda: recording.done or recording.probabilities is not None)
                if recording.error is not None:
                    raise recording.error
                yield recording.probabilities
            yield from _follow(scheduler, recording, splice, log_progress)

    # The generator that detects is the one that the caller gets, so dropping it unread cancels the request too.
    segments = run()
    probabilities = next(segments) if language is None else None
    return cast(Generator[Segment, None, None], segments), cast(Probabilities | None, probabilities)


def _follow(scheduler: Scheduler, recording: Recording, splice: Splice, log_progress: bool) -> Iterator[Segment]:
    total = len(splice.samples) / SAMPLE_RATE
    told = 0
    reached = 0.0
    done = False

    def has_news() -> bool:
        return recording.done or len(recording.segments) > told or recording.seconds > reached

    with tqdm(total=total, unit="s", unit_scale=True, disable=not log_progress) as bar:
        while not done:
            scheduler.wait(has_news)
            done = recording.done  # Read first: another thread may be taking a step.
            reached = recording.seconds
            bar.update((total if recording.transcript else min(reached, total)) - bar.n)
            for segment in recording.segments[told:]:
                told += 1
                yield splice.restore(segment)
    if recording.error is not None:
        raise recording.error


@contextlib.contextmanager
def _scheduled(scheduler: Scheduler, request: Request[Any]) -> Iterator[None]:
    scheduler.add(request)
    try:
        yield
    finally:
        scheduler.cancel(request)
