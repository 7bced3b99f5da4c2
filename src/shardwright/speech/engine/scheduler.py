"""One loop for all of an engine's work: requests offer jobs, and jobs take slots as those come free."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright.errors import JobError
from shardwright.speech.engine.pools import Pools
from shardwright.speech.engine.process import after_fork, signals_deferred
from shardwright.speech.engine.request import Client, Request
from shardwright.speech.model import SpeechModel

_HEARTBEAT_SECONDS = 1.0  # Other ranks wait for rank 0 inside a collective, which has a time limit.
_READING_SECONDS = 0.2  # Long work waits so long for a short request's audio: an encoder pass cannot be called back.
_GLANCE_SECONDS = 0.02
_MOST_HELD = 512  # Steps in a row for which long work may wait. A minute of speech takes fewer.
_HELD_FOR_EACH = 16  # And the steps that it may wait for each that it is given.


@dataclass
class _Plan:
    """Rank 0's decisions for one step, by the requests' numbers.

    Attributes:
        paused: Those that no thread waits for.
        held: Long work waits in this step.
    """

    added: int = 0
    ended: dict[int, Exception] = field(default_factory=dict)
    events: dict[int, Sequence[Any]] = field(default_factory=dict)
    paused: set[int] = field(default_factory=set)
    held: bool = False


class Scheduler:
    """Runs up to `batch_size` jobs at once. Any thread may add and cancel, and `wait` lends one to `step`.

    Live and short work is urgent. While there is any, long work is neither read, started nor stepped, but for one step
    in seventeen once it has waited for `_MOST_HELD`. Work that no thread waits for is paused.

    Under tensor parallelism every rank must add the same requests in the same order. Rank 0 reads the audio and
    decides what is held and cancelled, so that all ranks build one batch.
    """

    def __init__(self, model: SpeechModel, batch_size: int) -> None:
        self.model = model
        self.pools = Pools(model, batch_size)
        self._leads = model.ranks.rank == 0
        self._added: deque[Request[Any]] = deque()
        self._cancelled: deque[Request[Any]] = deque()
        self._requests: dict[int, Request[Any]] = {}
        self._numbers = itertools.count()
        self._patience = _MOST_HELD
        self._owes_poll = False
        self._nap: float | None = None
        self._unusable: str | None = None
        self._forget_threads()
        after_fork(self._forked)

    def _forget_threads(self) -> None:
        # Not an Event, whose lock the collector could want while it is held: a dropped generator cancels its requests.
        self._changed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters = threading.Condition()
        self._awaited: list[tuple[Callable[[], bool], Client | None]] = []
        self._stepper: object = None

    def add(self, request: Request[Any]) -> None:
        """Work on `request` from the next step on."""
        self._require_usable()
        if self.model.ranks.size > 1:  # Only rank 0 need have the real audio.
            request.client.seconds = None
        request.begin(self)
        if not request.done:
            request.submitted = time.monotonic()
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

    def wait(self, ready: Callable[[], bool], client: Client | None = None) -> None:
        """Return once `ready()`. Until then take steps, for all who wait, unless another thread is doing so.

        It waits for the work of `client`, or for everyone's if that is None.
        """
        self._require_usable()
        waiter = (ready, client)
        try:
            with self._waiters:
                self._awaited.append(waiter)
                self.wake()
                self._waiters.wait_for(lambda: ready() or self._stepper is None)
                if ready():
                    return
                self._stepper = waiter
            while not ready():
                if self._leads and self._nap is not None:
                    with contextlib.suppress(queue.Empty):
                        self._changed.put(self._changed.get(timeout=self._nap))
                shared = any(request.client is not client for request in self._all_requests())
                with signals_deferred() if shared else contextlib.nullcontext():
                    self.step()
                with self._waiters:  # Waking a thread takes a core from the kernels, so none is woken in vain.
                    if any(other is not waiter and other[0]() for other in self._awaited):
                        self._waiters.notify_all()
        finally:
            with self._waiters:
                self._awaited = [other for other in self._awaited if other is not waiter]
                if self._stepper is waiter:
                    self._stepper = None
                    self._waiters.notify_all()

    @torch.inference_mode()
    def step(self) -> None:
        """Take the events, fill free slots, and advance the running jobs. It is for one thread at a time."""
        self._nap = None
        try:
            plan = self.model.ranks.broadcast_object(self._plan() if self._leads else None)
            self._follow(plan)
            self._sweep()
        except BaseException as error:  # Events may have been lost, so no request can be trusted after it.
            self._abandon(error)
            raise
        attended = [request for number, request in self._requests.items() if number not in plan.paused]
        served = [request for request in attended if request.client.urgent or not plan.held]
        for request in served:
            request.client.holds_others = plan.held
        try:
            if not self.pools.advance(served, attended, self.wake):
                self._nap = _GLANCE_SECONDS if plan.held else _HEARTBEAT_SECONDS
            self._sweep()
        except BaseException as error:
            if self.model.ranks.size > 1:  # The other ranks may not have failed, and would not go back with this one.
                self._abandon(error)
                raise
            self.wake()
            self.pools.recover(error)
            self._sweep()
        self._count_wait(plan.held, [request for request in attended if not request.client.urgent])

    def _count_wait(self, held: bool, long: list[Request[Any]]) -> None:
        if not long:
            self._patience = _MOST_HELD
        elif held:
            self._patience -= 1
        elif self.pools.runs_any(long) or not any(request.waiting for request in long):
            self._patience = min(self._patience + _HELD_FOR_EACH, _MOST_HELD)

    def _plan(self) -> _Plan:
        changed = not self._changed.empty()
        for _ in range(self._changed.qsize()):
            self._changed.get()
        cancelled = {self._cancelled.popleft() for _ in range(len(self._cancelled))}
        plan = _Plan(added=len(self._added))
        self._enrol(plan.added)
        awaited = {client for _, client in tuple(self._awaited)}
        urgent: list[int] = []
        long: list[int] = []
        for number, request in self._requests.items():
            if request in cancelled:
                plan.ended[number] = JobError("The request was cancelled.")
            elif awaited and None not in awaited and request.client not in awaited:
                plan.paused.add(number)
            else:
                (urgent if request.client.urgent else long).append(number)
        if changed:
            self._owes_poll = True
            self._poll(urgent, plan, until=lambda: False)
        plan.held = bool(long) and self._patience > 0 and any(self._is_busy(number, plan) for number in urgent)
        if self._owes_poll and not plan.held:
            self._owes_poll = not self._poll(long, plan, until=self._must_give_way)
        plan.held |= bool(long) and self._must_give_way()
        return plan

    def _is_busy(self, number: int, plan: _Plan) -> bool:
        """Whether a request has work for the model, or is about to."""
        request = self._requests[number]
        if plan.events.get(number) or request.waiting or self.pools.runs_any([request]):
            return True
        return time.monotonic() < request.submitted + _READING_SECONDS

    def _must_give_way(self) -> bool:
        """Whether urgent work has come since this step began."""
        return self._patience > 0 and any(request.client.urgent for request in tuple(self._added))

    def _poll(self, numbers: list[int], plan: _Plan, until: Callable[[], bool]) -> bool:
        """Ask each request for its events, which may cost a window's voice detection. False if `until` cut it short."""
        queued: dict[Client, int] = {}
        for number in numbers:
            if until():
                return False
            request = self._requests[number]
            queued[request.client] = queued.get(request.client, 0) + len(request.waiting)
            if (wanted := self.pools.batch_size - queued[request.client]) > 0:
                try:
                    plan.events[number] = request.poll(wanted if self.model.admits_together else 1)
                    queued[request.client] += len(plan.events[number])
                except Exception as error:
                    plan.ended[number] = error
        return True

    def _enrol(self, count: int) -> None:
        for _ in range(count):
            request = self._added.popleft()
            self._requests[next(self._numbers)] = request
            self.pools.enrol(request.client)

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

    def _sweep(self) -> None:
        """Forget the requests that are done, and free their slots."""
        if any(request.done for request in self._requests.values()):
            self._requests = {number: request for number, request in self._requests.items() if not request.done}
            self.pools.sweep()
            self.wake()

    def _all_requests(self) -> list[Request[Any]]:
        return [*self._requests.values(), *tuple(self._added)]

    def _abandon(self, cause: BaseException) -> None:
        error = cause if isinstance(cause, Exception) else JobError("The engine was interrupted in mid-step.")
        self.pools.reset()
        for request in self._requests.values():
            if not request.done:
                request.finish(error=error)
        self._requests = {}

    def _require_usable(self) -> None:
        """Refuse work in a child process that could not do it."""
        if self._unusable is not None:
            raise JobError(
                f"This engine cannot be used after a fork, as {self._unusable}. "
                "Load the model in the child process, or start that with the 'spawn' method."
            )

    def _forked(self) -> None:
        """In a child process: the parent's other threads are gone, and with them the readers of its requests."""
        if self.model.device.type != "cpu":
            self._unusable = "its GPU belongs to the parent"
        elif self.model.ranks.size > 1:
            self._unusable = "its ranks belong to the parent"
        elif self._stepper is not None:
            self._unusable = "the parent was running it at that moment"
        self._forget_threads()
        if self._unusable is None and self._all_requests():
            self._enrol(len(self._added))
            self._abandon(JobError("This call was begun before a fork, and cannot go on in the child process."))
