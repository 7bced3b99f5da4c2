"""One loop for all of an engine's work: requests offer jobs, and jobs take slots as those come free."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright.errors import JobError
from shardwright.speech.engine.request import Client, Request
from shardwright.speech.model import Job, SpeechModel

_HEARTBEAT_SECONDS = 1.0  # Other ranks wait for rank 0 inside a collective, which has a time limit.


@dataclass
class _Plan:
    """Rank 0's decisions for one step, by the requests' numbers."""

    added: int = 0
    ended: dict[int, Exception] = field(default_factory=dict)
    events: dict[int, Sequence[Any]] = field(default_factory=dict)


class Scheduler:
    """Runs up to `batch_size` jobs at once. Any thread may add and cancel, and `wait` lends one to `step`.

    Under tensor parallelism every rank must add the same requests in the same order. Rank 0 reads the audio and
    decides what is admitted and cancelled, so that all ranks build one batch.
    """

    def __init__(self, model: SpeechModel, batch_size: int) -> None:
        self.model = model
        self.batch_size = batch_size
        self._leads = model.ranks.rank == 0
        self._added: deque[Request[Any]] = deque()
        self._cancelled: deque[Request[Any]] = deque()
        self._requests: dict[int, Request[Any]] = {}
        self._running: dict[Job, Request[Any]] = {}
        self._numbers = itertools.count()
        self._turns = itertools.count()
        # Not an Event, whose lock the collector could want while it is held: a dropped generator cancels its requests.
        self._changed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters = threading.Condition()
        self._awaited: list[Callable[[], bool]] = []
        self._stepping = False

    def add(self, request: Request[Any]) -> None:
        """Work on `request` from the next step on."""
        request.begin(self)
        if not request.done:
            self._added.append(request)
            self.wake()

    def cancel(self, request: Request[Any]) -> None:
        """Stop reading its audio now. Its slots are free at the next step."""
        if not request.done:
            request.stop_reading()
            if self._leads:
                self._cancelled.append(request)
                self.wake()

    def wake(self) -> None:
        """Say that a request may have events."""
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
                if self._leads and not self._running and not any(r.waiting for r in self._requests.values()):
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
        """Take the events, fill free slots, and advance every running job. It is for one thread at a time."""
        try:
            self._follow(self.model.ranks.broadcast_object(self._plan() if self._leads else None))
            self._sweep()
            self._admit()
            for job, outcome in self.model.step():
                self._conclude(job, outcome)
            self._sweep()
        except BaseException as error:  # Such as Ctrl-C, or a full GPU. No cache or request can be trusted after it.
            self._abandon(error)
            raise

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
                    plan.events[number] = request.poll(wanted)
                    queued[request.client] += len(plan.events[number])
                except Exception as error:
                    plan.ended[number] = error
        return plan

    def _enrol(self, count: int) -> None:
        for _ in range(count):
            self._requests[next(self._numbers)] = self._added.popleft()

    def _follow(self, plan: _Plan) -> None:
        if not self._leads:
            self._enrol(plan.added)
        for number, error in plan.ended.items():
            self._requests[number].finish(error=error)
        for number, events in plan.events.items():
            try:
                for event in events:
                    self._requests[number].receive(event)
                    self.wake()
            except Exception as error:
                self._requests[number].finish(error=error)

    def _admit(self) -> None:
        free = self.batch_size - len(self._running)
        chosen: list[Job] = []
        for _ in range(free if self.model.admits_together else min(free, 1)):
            if not (candidates := [request for request in self._requests.values() if request.waiting]):
                break
            shares = Counter(request.client for request in self._running.values())
            request = min(candidates, key=lambda request: (shares[request.client], request.client.last_turn))
            request.client.last_turn = next(self._turns)
            chosen.append(request.waiting.popleft())
            self._running[chosen[-1]] = request
        if chosen:
            self.model.admit(chosen)
            self.wake()

    def _conclude(self, job: Job, outcome: Any) -> None:
        request = self._running.pop(job)
        if not request.done:
            try:
                request.deliver(job, outcome)
            except Exception as error:
                request.finish(error=error)
        self.model.release(job)
        self.wake()

    def _sweep(self) -> None:
        """Forget the requests that are done, and free their slots."""
        if any(request.done for request in self._requests.values()):
            self._requests = {number: request for number, request in self._requests.items() if not request.done}
            for job in [job for job, request in self._running.items() if request.done]:
                self._conclude(job, None)
            self.wake()

    def _abandon(self, cause: BaseException) -> None:
        error = cause if isinstance(cause, Exception) else JobError("The engine was interrupted in mid-step.")
        self.model.reset()
        self._running.clear()
        for request in self._requests.values():
            if not request.done:
                request.finish(error=error)
        self._requests = {}
