"""Between the event loop and the one thread that runs the model.

Each thread that runs torch gets a pool of OpenMP threads of its own, and the pools slow each other. So the thread that
loaded the model takes every step, and whatever else needs torch is sent to it.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any, BinaryIO, TypeVar

from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.engine.live import Stream
from shardwright.speech.engine.recording import Recording
from shardwright.speech.engine.request import InStep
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

    def __init__(self, engine: SpeechEngine, limits: Limits) -> None:
        self._engine = engine
        self._limits = limits
        engine.reserve(engine.model.context({}))
        self._stopping = False

    def run(self) -> None:
        """Take steps until `stop`."""
        while not self._stopping:
            try:
                self._engine.run_until(lambda: self._stopping)
            except Exception as error:  # The scheduler has failed that step's requests, and starts afresh.
                logger.warning("The requests in flight were dropped: %r", error)

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._stopping = True
        self._engine.submit(InStep(lambda: None))  # An idle engine sleeps until it has work.

    async def transcribe(self, audio: BinaryIO, decoding: Decoding) -> AsyncGenerator[Segment | Transcript, None]:
        """Each segment as soon as it is known, and then the transcript. Closing it frees its slot."""
        model = self._engine.model
        language = model.language(decoding.language)
        context = await self._in_step(lambda: model.context(self._options(decoding)))
        changed = _Signal()
        with self._engine.submit(Recording(audio, context, language, on_change=changed.set_from_thread)) as recording:
            done = False
            while not done:
                await changed.wait()
                changed.clear()
                segments, _, seconds, done = recording.take()
                self._limits.check_audio(seconds)
                for segment in segments:
                    yield segment
        yield recording.result()

    async def stream(self, decoding: Decoding) -> Stream:
        """A new live stream."""
        return await self._in_step(lambda: self._engine.stream(decoding.language, **self._options(decoding)))

    def _options(self, decoding: Decoding) -> dict[str, Any]:
        """Programs pass all their earlier text as the prompt, since OpenAI's server reads only its end."""
        if not (prompt := decoding.prompt.strip()):
            return decoding.options
        return decoding.options | {"initial_prompt": self._engine.model.context(decoding.options).prompt_tail(prompt)}

    async def _in_step(self, function: Callable[[], T]) -> T:
        """What `function` gives, when the model's thread calls it."""
        done = _Signal()
        call = self._engine.submit(InStep(function, done.set_from_thread))
        await done.wait()
        return call.result()


class _Signal(asyncio.Event):
    def __init__(self) -> None:
        super().__init__()
        self._home = asyncio.get_running_loop()

    def set_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            self._home.call_soon_threadsafe(self.set)
