"""One loop for all of an engine's work: requests offer windows, and windows take slots as those come free."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from shardwright.errors import JobError
from shardwright.speech.whisper.decoding.batch import Batch
from shardwright.speech.whisper.decoding.search import Rules, Search
from shardwright.speech.whisper.model import Runtime
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary

News = TypeVar("News")

_IDLE_BATCHES = 2  # Kept for their buffers and graphs: typically the beams', and that of their retries.
_HEARTBEAT_SECONDS = 1.0  # Other ranks wait for rank 0 inside a collective, which has a time limit.


@dataclass(eq=False)
class Client:
    """One caller. Callers share the slots evenly, and one caller's requests are served in their order."""

    last_turn: int = -1


class Request(Generic[News]):
    """Audio that may still be growing, and what to do with it.

    What depends on timing happens in `poll`, on rank 0 alone. Everything else follows from the news, on every rank.

    Attributes:
        waiting: Its windows that are ready for a slot, in order.
        done: It has finished, failed or been cancelled.
        error: Why it failed.
    """

    def __init__(self, client: Client | None = None) -> None:
        self.client = client or Client()
        self.waiting: deque[Search] = deque()
        self.done = False
        self.error: Exception | None = None

    def poll(self, wanted: int) -> Sequence[News]:
        """What has happened to its audio, up to about `wanted` new windows. It must not wait."""
        return ()

    def receive(self, news: News) -> None:
        """Act on one item that `poll` gave."""

    def stop_reading(self) -> None:
        """Make no more news. Any thread may call it, more than once."""

    def finish(self, error: Exception | None = None) -> None:
        """Be done, and let go of the audio."""
        self.stop_reading()
        self.waiting.clear()
        self.error = error
        self.done = True


@dataclass
class _Plan:
    """Rank 0's decisions for one step, by the requests' numbers."""

    added: int = 0
    ended: dict[int, Exception | None] = field(default_factory=dict)
    news: dict[int, Sequence[Any]] = field(default_factory=dict)


class Scheduler:
    """Runs up to `batch_size` searches at once. Any thread may add and cancel, and `wait` lends one to `step`.

    Under tensor parallelism every rank must add the same requests in the same order. Rank 0 reads the audio and
    decides what is admitted and cancelled, so that all ranks build one batch.
    """

    def __init__(self, runtime: Runtime, vocabulary: WhisperVocabulary, batch_size: int) -> None:
        self.batch_size = batch_size
        self.reads_audio = runtime.ranks.rank == 0
        self._runtime = runtime
        self._vocabulary = vocabulary
        self._added: deque[Request[Any]] = deque()
        self._cancelled: deque[Request[Any]] = deque()
        self._requests: dict[int, Request[Any]] = {}
        self._running: dict[Search, Request[Any]] = {}
        self._batches: dict[tuple[int, bool], Batch] = {}
        self._reserved: dict[tuple[int, bool], int] = {}
        self._unprepared: deque[tuple[tuple[int, bool], int]] = deque()
        self._numbers = itertools.count()
        self._turns = itertools.count()
        # Not an Event, whose lock the collector could want while it is held: a dropped generator cancels its requests.
        self._changed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters = threading.Condition()
        self._awaited: list[Callable[[], bool]] = []
        self._stepping = False

    def add(self, request: Request[Any]) -> None:
        """Work on `request` from the next step on."""
        self._added.append(request)
        self.wake()

    def cancel(self, request: Request[Any]) -> None:
        """Stop reading its audio now. Its slots are free at the next step."""
        if not request.done:
            request.stop_reading()
            if self.reads_audio:
                self._cancelled.append(request)
                self.wake()

    def prepare(self, rules: Rules, windows: int) -> None:
        """Capture now every CUDA graph that up to `windows` searches under `rules` need, and not in their midst."""
        if self._runtime.graphed:
            windows = min(windows, self.batch_size)
            for kind in rules.batch_kinds:
                if windows > self._reserved.get(kind, 0):
                    self._unprepared.append((kind, windows))
                    self.wake()
                    self.wait(lambda: not self._unprepared)

    def wake(self) -> None:
        """Say that a request may have news."""
        if self._changed.empty():
            self._changed.put(None)

    def wait(self, ready: Callable[[], bool]) -> None:
        """Return once `ready()`. Until then take steps, for all callers, unless another thread is doing so."""
        with self._waiters:
            self._awaited.append(ready)
            try:
                self._waiters.wait_for(lambda: ready() or not self._stepping)
            finally:
                self._awaited.remove(ready)
            if ready():
                return
            self._stepping = True
        try:
            while not ready():
                if self.reads_audio and not self._running and not any(r.waiting for r in self._requests.values()):
                    with contextlib.suppress(queue.Empty):
                        self._changed.put(self._changed.get(timeout=_HEARTBEAT_SECONDS))
                self.step()
                with self._waiters:  # Waking a thread takes a core from the kernels, so none is woken in vain.
                    if any(awaited() for awaited in self._awaited):
                        self._waiters.notify_all()
        finally:
            with self._waiters:
                self._stepping = False
                self._waiters.notify_all()

    @torch.inference_mode()
    def step(self) -> None:
        """Take the news, fill free slots, and decode a token for every running search. For one thread at a time."""
        try:
            self._prepare()
            self._follow(self._runtime.ranks.broadcast_object(self._plan() if self.reads_audio else None))
            self._sweep()
            self._admit()
            for batch in self._batches.values():
                for slot in batch.step() if batch.searches else ():
                    self._conclude(batch, slot)
            self._sweep()
        except BaseException as error:  # Such as Ctrl-C, or a full GPU. No cache or request can be trusted after it.
            self._abandon(error)
            raise

    def _prepare(self) -> None:
        while self._unprepared:
            kind, windows = self._unprepared[0]
            try:
                self._batch(kind).prepare(windows)
                self._reserved[kind] = max(windows, self._reserved.get(kind, 0))
            finally:
                self._unprepared.popleft()

    def _batch(self, kind: tuple[int, bool]) -> Batch:
        """It becomes the last that was used."""
        if (batch := self._batches.pop(kind, None)) is None:
            batch = Batch(self._runtime, self._vocabulary, *kind)
            batch.prepare(self._reserved.get(kind, 0))
        self._batches[kind] = batch
        return batch

    def _plan(self) -> _Plan:
        if self._changed.empty():
            return _Plan()
        for _ in range(self._changed.qsize()):
            self._changed.get()
        cancelled = {self._cancelled.popleft() for _ in range(len(self._cancelled))}
        plan = _Plan(added=len(self._added))
        self._enrol(plan.added)
        queued = Counter[Client]()
        for number, request in self._requests.items():
            queued[request.client] += len(request.waiting)
            if request in cancelled:
                plan.ended[number] = JobError("The request was cancelled.")
            elif (wanted := self.batch_size - queued[request.client]) > 0:
                try:
                    plan.news[number] = request.poll(wanted)
                    queued[request.client] += len(plan.news[number])
                except Exception as error:
                    plan.ended[number] = error
        return plan

    def _enrol(self, count: int) -> None:
        for _ in range(count):
            self._requests[next(self._numbers)] = self._added.popleft()

    def _follow(self, plan: _Plan) -> None:
        if not self.reads_audio:
            self._enrol(plan.added)
        for number, error in plan.ended.items():
            self._requests[number].finish(error)
        for number, items in plan.news.items():
            try:
                for news in items:
                    self._requests[number].receive(news)
                    self.wake()
            except Exception as error:
                self._requests[number].finish(error)

    def _admit(self) -> None:
        # On a CPU the encoder takes one window at a time anyway, so running searches get a token between two.
        free = self.batch_size - len(self._running)
        chosen: defaultdict[tuple[int, bool], list[Search]] = defaultdict(list)
        for _ in range(min(free, 1) if self._runtime.encoder_device.type == "cpu" else free):
            if not (candidates := [request for request in self._requests.values() if request.waiting]):
                break
            shares = Counter(request.client for request in self._running.values())
            request = min(candidates, key=lambda request: (shares[request.client], request.client.last_turn))
            request.client.last_turn = next(self._turns)
            search = request.waiting.popleft()
            self._running[search] = request
            chosen[search.width, search.uses_beams].append(search)
        for kind, searches in chosen.items():
            self._batch(kind).admit(searches)
            self.wake()

    def _conclude(self, batch: Batch, slot: int) -> None:
        search = batch.searches[slot]
        request = self._running.pop(search)
        if not request.done:
            try:
                result = batch.result(slot)
                if search.falls_back(result):
                    search.attempt += 1
                    request.waiting.appendleft(search)
                else:
                    search.on_result(search, result, functools.partial(batch.reread, slot))
            except Exception as error:
                request.finish(error)
        batch.free(slot)
        self.wake()

    def _sweep(self) -> None:
        """Forget the requests that are done, and free their slots."""
        if not any(request.done for request in self._requests.values()):
            return
        self._requests = {number: request for number, request in self._requests.items() if not request.done}
        for batch in self._batches.values():
            for slot, search in reversed(list(enumerate(batch.searches))):
                if self._running[search].done:
                    self._conclude(batch, slot)
        idle = [kind for kind, batch in self._batches.items() if not batch.searches and kind not in self._reserved]
        for kind in idle[:-_IDLE_BATCHES]:
            del self._batches[kind]
        self.wake()

    def _abandon(self, cause: BaseException) -> None:
        error = cause if isinstance(cause, Exception) else JobError("The engine was interrupted in mid-step.")
        for batch in self._batches.values():  # The error's traceback would keep their caches on the device.
            batch.release()
        self._batches.clear()
        self._running.clear()
        for request in self._requests.values():
            if not request.done:
                request.finish(error)
        self._requests = {}
