"""Live transcription as users call it: samples in, final words out."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardwright.errors import JobError
from shardwright.speech.audio import SAMPLE_RATE, Resampler
from shardwright.speech.engine.request import Client, Task
from shardwright.speech.model import DecodeContext, SpeechModel
from shardwright.speech.transcript.transcript import Word

logger = logging.getLogger(__name__)

_STEP_SECONDS = 0.5
_SHARED_STEP_SECONDS = 1.25  # While long recordings wait for each pass.
_TOLERATED_LAG = 1.5  # Seconds. A first pass or a busy moment costs less, and changes nothing.


@dataclass(frozen=True)
class Update:
    """What a piece of audio added.

    Attributes:
        words: Those that have become final, in order. They never change, and are not given again.
        pending: The present guess at what follows them.
    """

    words: tuple[Word, ...]
    pending: str


class Stream:
    """One live source, made by `SpeechEngine.stream`. One thread at a time feeds it, and any may close it.

    Attributes:
        context: Its options, as they apply to the model.
    """

    def __init__(
        self,
        submit: Callable[[Task[list[Word]]], Task[list[Word]]],
        model: SpeechModel,
        context: DecodeContext,
        language: str | None,
    ) -> None:
        self.context = context
        self._submit = submit
        self._client = Client(live=True)
        self._resampler = Resampler(context.options.sample_rate)
        self._listener = model.listener(context, language)
        self._alone = model.ranks.size == 1  # Ranks must make the same passes, whatever their clocks say.
        self._pass: Task[list[Word]] | None = None
        self._unheard: list[np.ndarray] = []
        self._waiting = 0
        self._lag = 0.0
        self._closed = False

    @property
    def language(self) -> str | None:
        """The code of the language that was given or last detected."""
        return self._listener.language

    @property
    def closed(self) -> bool:
        """Whether it takes no more audio."""
        return self._closed

    def feed(self, samples: np.ndarray | Tensor) -> Update:
        """Take the next samples, any number of them. It returns at once, unless a pass of the model is due.

        Raises:
            AudioError: They are not audio. The stream goes on as if they had not been given.
        """
        self._require_open()
        self._hold(self._resampler.feed(samples))
        if self._waiting < self._step_seconds() * SAMPLE_RATE:
            return Update((), self._listener.pending)
        began = time.perf_counter()
        seconds = self._waiting / SAMPLE_RATE
        update = self._listen(last=False)
        self._lag = max(self._lag + time.perf_counter() - began - seconds, 0)
        return update

    def flush(self, samples: np.ndarray | Tensor | None = None) -> Update:
        """Say that the speaker stops after these `samples`, and get all words so far. The stream goes on."""
        self._require_open()
        if samples is not None:
            self._hold(self._resampler.feed(samples))
        self._hold(self._resampler.finish())
        self._resampler = Resampler(self.context.options.sample_rate)
        return self._listen(last=True)

    def finish(self) -> Update:
        """Say that the audio is over, and get the last words. The stream is then closed."""
        update = self.flush()
        self.close()
        return update

    def close(self) -> None:
        """Take no more audio. Words that are not final yet are dropped."""
        self._closed = True
        if self._pass is not None:
            self._pass.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        """Close it. Words that this would lose are quoted in an error, or logged if another is on its way."""
        if kind is not None and not self._closed and (pending := self._listener.pending.strip()):
            logger.warning("A stream was interrupted before these words were final: %r", pending)
        if kind is None and not self._closed and (words := self.finish().words):
            text = "".join(word.word for word in words).strip()
            raise JobError(
                f"The stream was left before its last words were taken: {text!r}. "
                "Call stream.finish() to get them, or stream.close() to drop them."
            )
        self.close()

    def _step_seconds(self) -> float:
        """The audio that makes a pass due."""
        if not self._alone:
            return _STEP_SECONDS
        step = _SHARED_STEP_SECONDS if self._client.holds_others else _STEP_SECONDS
        return step + (self._lag if self._lag > _TOLERATED_LAG else 0)

    def _hold(self, samples: np.ndarray) -> None:
        if len(samples):
            self._unheard.append(samples)
            self._waiting += len(samples)

    def _listen(self, last: bool) -> Update:
        samples = np.concatenate([np.zeros(0, np.float32), *self._unheard])
        self._unheard = []
        self._waiting = 0
        try:
            self._pass = self._submit(Task(self._listener.hear(samples, last), client=self._client))
            (words,) = self._pass.result()
            return Update(tuple(words), self._listener.pending)
        except BaseException:
            self.close()  # Some of the audio went unheard, so later times and words could not be trusted.
            raise

    def _require_open(self) -> None:
        if self._closed:
            raise JobError("This stream was finished, closed or interrupted. Open another with engine.stream().")
