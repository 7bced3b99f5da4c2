"""Between the event loop and the one thread that runs the model.

Each thread that runs torch gets a pool of OpenMP threads of its own, and the pools slow each other. So the thread that
loaded the model takes every step, and does nothing else. The other threads run torch on one core, which needs no pool.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from shardwright.errors import AudioError, ModelError, OptionError
from shardwright.speech.audio import SAMPLE_RATE, AudioSource
from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.engine.live import Stream
from shardwright.speech.engine.recording import Recording
from shardwright.speech.engine.request import Client, InStep
from shardwright.speech.model import DecodeContext
from shardwright.speech.server.decoding import Decoding, Defaults
from shardwright.speech.server.limits import Limits, Refusal
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.transcript.transcript import Segment, Transcript

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PROMPT_CHARACTERS = 8000  # Far more than a model reads, and quick to tokenise.
_FIELDS = {
    "hotwords": "keywords",
    "initial_prompt": "prompt",
    "temperature": "temperature",
    "word_timestamps": "timestamp_granularities",
}
_OPTION = re.compile(rf"\b(?:{'|'.join(_FIELDS)})\b")


class Worker:
    """`run` is for the model's thread, and the coroutines are for the event loop.

    Raises:
        OptionError: The model cannot honour one of the `defaults`.
    """

    def __init__(
        self, engine: SpeechEngine, limits: Limits, speaker_model: str | None = None, defaults: Defaults | None = None
    ) -> None:
        self.defaults = defaults = defaults or Defaults()
        self._engine = engine
        self._speaker_model = speaker_model
        self._limits = limits
        if defaults.language is not None:
            engine.model.language(defaults.language)
        timed = {"word_timestamps": True} if CueLimits(**defaults.cues).need_words else {}
        engine.reserve(engine.model.context({**defaults.options, **timed}))
        # No client is to wait behind another's long file or pass, and a session reads while it makes its own.
        clients = limits.max_requests + 2 * limits.max_streams
        self._threads = ThreadPoolExecutor(clients + 1, "shardwright-client", torch.set_num_threads, (1,))
        self._stopping = False
        self._in_doubt = False
        self._language: str | None = None  # The last that the model took. Some cannot be tried without one.
        self._trial: asyncio.Future[bool] | None = None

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

    async def in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        """What `function` gives, when it is called away from both the event loop and the model's thread."""
        with self._watching():
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def transcribe(
        self, audio: AudioSource, decoding: Decoding, seconds: float | None = None
    ) -> AsyncGenerator[Segment | Transcript, None]:
        """Each segment of a recording of about `seconds`, and then the transcript. Closing it frees its slot."""
        model = self._engine.model
        with _as_sent():
            given, possible = self._languages(decoding)
            language = model.language(given)
            context = await self.in_thread(lambda: model.context(self._options(decoding)))
        _extend(context, decoding, possible)
        changed = _Signal()
        with _speaker_models_at_hand():  # The first request for speakers loads their models.
            recording = await self.in_thread(
                Recording, audio, context, language, Client(seconds), changed.set_from_thread
            )
        with self._watching(), self._engine.submit(recording):
            done = False
            while not done:
                await changed.wait()
                changed.clear()
                progress = recording.take()
                done = progress.done
                self._limits.check_audio(progress.seconds)
                for segment in progress.segments:
                    yield segment
            transcript = recording.result()
        yield transcript

    async def stream(self, decoding: Decoding) -> Stream:
        """A new live stream."""
        with _as_sent():
            given, possible = self._languages(decoding)
            stream = await self.in_thread(lambda: self._engine.stream(given, **self._options(decoding)))
        _extend(stream.context, decoding, possible)
        return stream

    async def works(self) -> bool:
        """Whether the model can transcribe. After a failure it is tried, as some errors stay with a GPU for good."""
        if not self._in_doubt:
            return True
        if self._trial is None or self._trial.done():
            self._trial = asyncio.ensure_future(self._try_model())
        return await asyncio.shield(self._trial)

    async def _try_model(self) -> bool:
        tone = np.sin(np.arange(SAMPLE_RATE, dtype=np.float32) / 10) / 10
        options = {"vad_filter": False, "energy_gate": False, "temperature": 0.0}
        languages = [self._language] if self._language else []
        try:
            async for _ in self.transcribe(tone, Decoding(languages=languages, options=options), 1.0):
                pass
        except Exception as error:
            logger.warning("The model fails on a test tone, so the server needs a restart: %r", error)
            return False
        self._in_doubt = False
        return True

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (AudioError, OptionError, Refusal):  # The client's own.
            raise
        except Exception:
            self._in_doubt = True
            raise

    def _languages(self, decoding: Decoding) -> tuple[str | None, list[str]]:
        """The `language` for the engine and, if that is to be detected among a few, their codes."""
        model = self._engine.model
        names: list[str | None] = [*decoding.languages] or [None]
        codes = list(dict.fromkeys(map(model.language, names)))
        self._language = codes[0]
        if len(codes) == 1:
            return names[0], []
        return "auto", [] if None in codes else list(map(str, codes))

    def _options(self, decoding: Decoding) -> dict[str, Any]:
        """Programs pass all their earlier text as the prompt, since OpenAI's server reads only its end."""
        options = decoding.options | ({"speaker_model": self._speaker_model} if "diarize" in decoding.options else {})
        if not (prompt := decoding.prompt.strip()[-_PROMPT_CHARACTERS:].lstrip()):
            return options
        unprompted = self._engine.model.context(options | {"carry_initial_prompt": False})
        return options | {"initial_prompt": unprompted.prompt_tail(prompt)}


def _extend(context: DecodeContext, decoding: Decoding, languages: list[str]) -> None:
    """Give a new context what OpenAI's API asks for beyond the keywords of `transcribe`."""
    context.languages = languages
    context.scores_tokens = decoding.scores_tokens


@contextlib.contextmanager
def _as_sent() -> Iterator[None]:
    """Refuse an option under the name of the field that it came from."""
    try:
        yield
    except OptionError as error:
        if (found := _OPTION.match(str(error))) is None:
            raise
        message = _OPTION.sub(lambda option: _FIELDS[option[0]], str(error))
        raise Refusal(400, message, param=_FIELDS[found[0]]) from None


@contextlib.contextmanager
def _speaker_models_at_hand() -> Iterator[None]:
    try:
        yield
    except ModelError as error:  # It may name paths.
        logger.warning("%s", error)
        raise Refusal(503, "This server cannot load its speaker models. Its log has the cause.") from None


class _Signal(asyncio.Event):
    def __init__(self) -> None:
        super().__init__()
        self._home = asyncio.get_running_loop()

    def set_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            self._home.call_soon_threadsafe(self.set)
