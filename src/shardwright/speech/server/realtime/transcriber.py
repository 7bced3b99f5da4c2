"""A session's turns go through one live stream in their order, so that each has the language and text of the last."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.engine.live import Stream
from shardwright.speech.server.answers import as_refusal, error_body, languages_field, logprobs_field
from shardwright.speech.server.decoding import Decoding
from shardwright.speech.server.worker import Worker
from shardwright.speech.transcript.segment import Word

_BACKLOG = 30 * SAMPLE_RATE  # Past it nothing is read, so TCP holds the sender back.
_MOST_WAITING = 100  # The same for commits, however little audio they have.
_EVENT = "conversation.item.input_audio_transcription."


@dataclass(eq=False)
class Item:
    """One turn.

    Attributes:
        decoding: That of the audio that comes next.
        samples: How many it has had.
        spoken: The letters of its words, by language.
        dropped: It was cleared, or has failed, so nothing more is said of it.
    """

    id: str
    decoding: Decoding
    samples: int = 0
    words: list[Word] = field(default_factory=list)
    spoken: Counter[str | None] = field(default_factory=Counter)
    dropped: bool = False


@dataclass
class _Work:
    item: Item
    decoding: Decoding
    pieces: list[np.ndarray] = field(default_factory=list)
    ends_item: bool = False


class Transcriber:
    """It works beside the session's reading. What has come meanwhile is heard in one larger step.

    Attributes:
        has_words: Some audio has given words.
    """

    def __init__(self, worker: Worker, tell: Callable[..., Awaitable[None]]) -> None:
        self.has_words = False
        self._worker = worker
        self._tell = tell
        self._waiting: deque[_Work] = deque()
        self._backlog = 0
        self._arrived = asyncio.Event()
        self._taken = asyncio.Event()
        self._ended = False
        self._stream: Stream | None = None
        self._last: _Work | None = None

    async def add(self, item: Item, samples: np.ndarray, ends_item: bool = False) -> None:
        """Queue the next of an item's samples, and wait if too many are queued."""
        last = self._waiting[-1] if self._waiting else None
        if last is None or last.item is not item or last.decoding != item.decoding:
            self._waiting.append(last := _Work(item, item.decoding))
        last.pieces.append(samples)
        last.ends_item = ends_item
        item.samples += len(samples)
        self._backlog += len(samples)
        self._arrived.set()
        while self._backlog >= _BACKLOG or len(self._waiting) >= _MOST_WAITING:
            self._taken.clear()
            await self._taken.wait()

    def end(self) -> None:
        """Make `run` return once all that is queued has been answered."""
        self._ended = True
        self._arrived.set()

    async def run(self) -> None:
        """Send each item's deltas, and then its transcript."""
        try:
            while self._waiting or not self._ended:
                if not self._waiting:
                    self._arrived.clear()
                    await self._arrived.wait()
                    continue
                work = self._waiting.popleft()
                self._backlog -= sum(map(len, work.pieces))
                self._taken.set()
                if not work.item.dropped:
                    await self._answer(work)
        finally:
            self._close_stream()

    async def _answer(self, work: _Work) -> None:
        item = work.item
        about = {"item_id": item.id, "content_index": 0}
        try:
            words = await self._hear(work)
        except Exception as error:
            item.dropped = True
            return await self._tell(_EVENT + "failed", **about, error=error_body(as_refusal(error))["error"])
        if words and not item.dropped:
            self.has_words = True
            opens = not item.words
            item.words += words
            await self._tell(_EVENT + "delta", **about, delta=_text(words, opens), **_scores(work, words, opens))
        if work.ends_item:
            await self._tell(
                _EVENT + "completed",
                **about,
                transcript=_text(item.words, True),
                usage={"type": "duration", "seconds": item.samples / SAMPLE_RATE},
                **languages_field(item.spoken),
                **_scores(work, item.words, True),
            )

    async def _hear(self, work: _Work) -> list[Word]:
        last, self._last = self._last, work
        words: list[Word] = []
        if last is not None and (last.item.dropped or last.decoding != work.decoding):
            if last.item is work.item:
                words += await self._feed(work.item, np.zeros(0, np.float32), flush=True)
            self._close_stream()
        if self._stream is None:
            self._stream = await self._worker.stream(work.decoding)
        return words + await self._feed(work.item, np.concatenate(work.pieces), work.ends_item)

    async def _feed(self, item: Item, samples: np.ndarray, flush: bool) -> list[Word]:
        stream = self._stream
        assert stream is not None
        update = await self._worker.in_thread(stream.flush if flush else stream.feed, samples)
        item.spoken[stream.language] += sum(len(word.word) for word in update.words)
        return list(update.words)

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None


def _text(words: Sequence[Word], opens: bool) -> str:
    text = "".join(word.word for word in words)
    return text.lstrip() if opens else text


def _scores(work: _Work, words: Sequence[Word], opens: bool) -> dict[str, object]:
    return logprobs_field(words, opens) if work.decoding.scores_tokens else {}
