"""The scheduler's clients for recordings and for ready-made features. They run in the caller's thread."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shardwright.speech.audio import AudioSource
from shardwright.speech.engine.recording import Recording
from shardwright.speech.engine.scheduler import Client, Request, Scheduler
from shardwright.speech.transcript.transcript import Segment, Transcript
from shardwright.speech.whisper.decoding.search import OnResult, Reread, Result, Rules, Search

# Results come in order, so short recordings that finish behind a long one wait. This many batches of them may.
_WAITING_BATCHES = 64
_OPEN_BATCHES = 2  # The next batch's files are read while the model works on this one.


class Spoken(NamedTuple):
    """A segment of the input with this number."""

    number: int
    segment: Segment


class Progress(NamedTuple):
    """How much of the input with this number is done."""

    number: int
    seconds: float


class Finished(NamedTuple):
    """The next input's transcript, or its error and its source."""

    source: AudioSource | None
    outcome: Transcript | Exception


@dataclass
class _Input:
    """A recording, and how much of it the caller has been told."""

    recording: Recording
    told: int = 0
    over: bool = False


def transcribe_all(
    scheduler: Scheduler, rules: Rules, inputs: Iterator[tuple[AudioSource, str | None]], one_at_a_time: bool = False
) -> Generator[Spoken | Progress | Finished, None, None]:
    """Transcribe each source in its language. Inputs are opened as they are needed, and finish in their order."""
    client = Client()
    numbered = enumerate(inputs)
    held: dict[int, _Input] = {}
    changed: deque[int] = deque()
    unfinished = 0
    most_open = 1 if one_at_a_time else _OPEN_BATCHES * scheduler.batch_size
    try:
        while True:
            while unfinished < most_open:
                if len(held) >= _WAITING_BATCHES * scheduler.batch_size or (item := next(numbered, None)) is None:
                    break
                number, (source, language) = item
                on_change = functools.partial(changed.append, number)
                held[number] = _Input(Recording(scheduler, client, rules, source, language, on_change))
                scheduler.add(held[number].recording)
                unfinished += 1
            if not held:
                return
            scheduler.wait(lambda: bool(changed))
            while changed:
                if (entry := held.get(number := changed.popleft())) is None or entry.over:
                    continue
                entry.over = entry.recording.done  # Read first: another thread may be taking a step.
                for segment in entry.recording.segments[entry.told :]:
                    entry.told += 1
                    yield Spoken(number, segment)
                yield Progress(number, entry.recording.seconds)
                unfinished -= entry.over
            while held and held[first := next(iter(held))].over:
                recording = held.pop(first).recording
                outcome = recording.error or recording.transcript
                assert outcome is not None
                yield Finished(recording.source, outcome)
    finally:
        for entry in held.values():
            scheduler.cancel(entry.recording)


def generate_tokens(
    scheduler: Scheduler, rules: Rules, windows: Sequence[tuple[Tensor, str | None]]
) -> list[list[int]]:
    """The tokens of each log-mel window in its language."""
    found: dict[int, list[int]] = {}

    def note(number: int, search: Search, result: Result, reread: Reread) -> None:
        found[number] = result.tokens

    searches = [
        Search(
            rules=rules,
            features=functools.partial(features.detach().to, rules.runtime.encoder_device),
            on_result=functools.partial(note, number),
            language=language,
            context=rules.standing_prompt + rules.opening_prompt,
        )
        for number, (features, language) in enumerate(windows)
    ]
    run_searches(scheduler, searches, Client())
    return [found[number] for number in range(len(windows))]


def run_searches(scheduler: Scheduler, searches: Sequence[Search], client: Client) -> None:
    """Return once each of `searches` has had its result."""
    request = Request[None](client)
    left = len(searches)

    def count(on_result: OnResult, search: Search, result: Result, reread: Reread) -> None:
        nonlocal left
        on_result(search, result, reread)
        if not (left := left - 1):
            request.finish()

    for search in searches:
        search.on_result = functools.partial(count, search.on_result)
    request.waiting += searches
    if searches:
        scheduler.add(request)
        try:
            scheduler.wait(lambda: request.done)
        finally:
            scheduler.cancel(request)
    if request.error is not None:
        raise request.error
