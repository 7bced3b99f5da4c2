"""Between the event loop and the one thread that runs the model.

Each thread that runs torch gets a pool of OpenMP threads of its own, and the pools slow each other. So the thread that
loaded the model takes every step, and whatever else needs torch is sent to it.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, BinaryIO, TypeVar

from shardwright.speech.engine.engine import WhisperEngine
from shardwright.speech.engine.live import Stream
from shardwright.speech.engine.recording import Recording
from shardwright.speech.engine.scheduler import Client, Request
from shardwright.speech.server.limits import Limits
from shardwright.speech.transcript.transcript import Segment, Transcript

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Decoding:
    """What a client asks of the model: a language, a prompt of any length, and other keywords of `transcribe`."""

    language: str | None
    prompt: str
    options: dict[str, Any]


class Worker:
    """`run` is for the model's thread, and the coroutines are for the event loop."""

    def __init__(self, engine: WhisperEngine, limits: Limits) -> None:
        self._engine = engine
        self._scheduler = engine._scheduler
        self._limits = limits
        self._stopping = False
        self._scheduler.prepare(engine._rules({}), self._scheduler.batch_size)

    def run(self) -> None:
        """Take steps until `stop`."""
        while not self._stopping:
            try:
                self._scheduler.wait(lambda: self._stopping)
            except Exception as error:  # The scheduler has failed that step's requests, and starts afresh.
                logger.warning("The requests in flight were dropped: %r", error)

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._stopping = True
        self._scheduler.wake()

    async def transcribe(self, audio: BinaryIO, decoding: Decoding) -> AsyncGenerator[Segment | Transcript, None]:
        """Each segment as soon as it is known, and then the transcript. Closing it frees its slot."""
        language = self._engine._assets.language(decoding.language)
        rules = await self._call(lambda: self._engine._rules(self._options(decoding)))
        changed = _Signal()
        recording = Recording(self._scheduler, Client(), rules, audio, language, changed.set_from_thread)
        self._scheduler.add(recording)
        told = 0
        done = False
        try:
            while not done:
                await changed.wait()
                changed.clear()
                done = recording.done  # Read first: the model's thread may be taking a step.
                self._limits.check_audio(recording.transcript.duration if recording.transcript else recording.seconds)
                for segment in recording.segments[told:]:
                    told += 1
                    yield segment
        finally:
            self._scheduler.cancel(recording)
        if recording.error:
            raise recording.error
        assert recording.transcript is not None
        yield recording.transcript

    async def stream(self, decoding: Decoding) -> Stream:
        """A new live stream."""
        return await self._call(lambda: self._engine.stream(decoding.language, **self._options(decoding)))

    def _options(self, decoding: Decoding) -> dict[str, Any]:
        """Programs pass all their earlier text as the prompt, since OpenAI's server reads only its end."""
        if not (prompt := decoding.prompt.strip()):
            return decoding.options
        plain = self._engine._rules(decoding.options)
        room = max(plain.max_context - len(plain.standing_prompt), 1)
        while len(tokens := plain.vocabulary.encode(" " + prompt)) > room:
            prompt = prompt[max(len(plain.vocabulary.decode(tokens[:-room])) - 1, 1) :].lstrip()
        return decoding.options | {"initial_prompt": prompt}

    async def _call(self, function: Callable[[], T]) -> T:
        """What `function` gives, when the model's thread calls it."""
        results: list[T] = []
        done = _Signal()
        call = _Call(lambda: results.append(function()), done.set_from_thread)
        self._scheduler.add(call)
        await done.wait()
        if call.error:
            raise call.error
        return results[0]


class _Signal(asyncio.Event):
    def __init__(self) -> None:
        super().__init__()
        self._home = asyncio.get_running_loop()

    def set_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            self._home.call_soon_threadsafe(self.set)


class _Call(Request[None]):
    """A request with no audio, which runs a function within the next step."""

    def __init__(self, function: Callable[[], None], on_done: Callable[[], None]) -> None:
        super().__init__()
        self._function = function
        self._on_done = on_done

    def poll(self, wanted: int) -> Sequence[None]:
        return [None]

    def receive(self, news: None) -> None:
        self._function()
        self.finish()

    def finish(self, error: Exception | None = None) -> None:
        super().finish(error)
        self._on_done()
