"""Many recordings as one caller's requests: opened as they are needed, and finished in their order."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator

from shardwright.speech.audio import AudioSource, source_name
from shardwright.speech.engine.recording import Progress, Recording
from shardwright.speech.engine.request import Client
from shardwright.speech.model import DecodeContext

# Results come in order, so short recordings that finish behind a long one wait. This many for each open one may.
_WAITING = 32


def array_seconds(source: AudioSource, context: DecodeContext) -> float | None:
    """The length of a source that is an array. A file's is not known until it has been read."""
    shape = getattr(source, "shape", None)
    return max(shape) / context.options.sample_rate if shape else None


def transcribe_all(
    submit: Callable[[Recording], Recording],
    context: DecodeContext,
    inputs: Iterator[tuple[AudioSource, str | None]],
    most_open: int,
    on_progress: Callable[[int, str, Progress], None],
) -> Generator[Recording, None, None]:
    """Yield the recording of each source and language when it is done.

    `on_progress` is given an input's number and name.
    """
    client = Client()
    numbered = enumerate(inputs)
    held: deque[tuple[int, Recording]] = deque()
    unfinished: dict[int, Recording] = {}
    names: dict[int, str] = {}
    changed: deque[int] = deque()
    try:
        while True:
            while len(unfinished) < most_open and len(held) < _WAITING * most_open and (item := next(numbered, None)):
                number, (source, language) = item
                names[number] = source_name(source)
                if (seconds := array_seconds(source, context)) is not None:
                    client.seconds = (client.seconds or 0) + seconds
                on_change = functools.partial(changed.append, number)
                unfinished[number] = submit(Recording(source, context, language, client, on_change))
                held.append((number, unfinished[number]))
            if not held:
                return
            held[0][1].wait(lambda: bool(changed))
            while changed:
                if (number := changed.popleft()) in unfinished:
                    progress = unfinished[number].take()
                    on_progress(number, names[number], progress)
                    if progress.done:
                        del unfinished[number], names[number]
            while held and held[0][0] not in unfinished:
                yield held.popleft()[1]
    finally:
        for recording in unfinished.values():
            recording.cancel()
