"""Which job has which slot: the model's batch, and a few spare slots in which urgent jobs overtake long ones."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright.errors import JobError
from shardwright.speech.engine.request import Client, Request
from shardwright.speech.model import Job, SpeechModel

logger = logging.getLogger(__name__)

_SLOTS_FOR_A_SPARE = 4
_LIVE_LEAD = 64  # A live pass goes before any job that has waited for fewer turns than this.


@dataclass(eq=False)
class _Pool:
    """Jobs that take their steps together, in the order of their admission."""

    model: SpeechModel
    jobs: dict[Job, Request[Any]] = field(default_factory=dict)


class Pools:
    """It decides by counting alone, so all ranks decide alike.

    Attributes:
        spare: The model that runs the spare slots.
    """

    def __init__(self, model: SpeechModel, batch_size: int) -> None:
        self.batch_size = batch_size
        self.spare = model.spare()
        self._main = _Pool(model)
        self._spare = _Pool(self.spare)
        self._pools = (self._spare, self._main)
        self._turns = itertools.count()
        self._suspects: dict[Job, Request[Any]] = {}  # They were running when a step failed.
        self._evicted: dict[Job, Request[Any]] = {}

    @property
    def spare_size(self) -> int:
        """The number of spare slots."""
        return max(self.batch_size // _SLOTS_FOR_A_SPARE, 1)

    def enrol(self, client: Client) -> None:
        """Put a new caller at the end of the queue."""
        if client.last_turn is None:
            client.last_turn = next(self._turns)

    def runs_any(self, requests: Collection[Request[Any]]) -> bool:
        """Whether any of `requests` has a slot."""
        return any(request in requests for _, request in self._running())

    def advance(
        self, served: Sequence[Request[Any]], attended: Collection[Request[Any]], on_change: Callable[[], None]
    ) -> bool:
        """Give slots to the jobs of `served`, and step the pools that they are in. False if there was nothing to do.

        The jobs of requests that are not `attended` may lose their slots.
        """
        served = self._on_trial(served)
        for pool, jobs in self._choose(served, attended).items():
            pool.model.admit(jobs)
            on_change()
        pools = [pool for pool in self._pools if any(request in served for request in pool.jobs.values())]
        if not pools and any(request.waiting for request in served):  # Others must end, to make room.
            pools = [pool for pool in self._pools if pool.jobs]
        for pool in pools:
            for job, outcome in pool.model.step():
                self._conclude(job, outcome)
                on_change()
        return bool(pools)

    def _choose(self, served: Sequence[Request[Any]], attended: Collection[Request[Any]]) -> dict[_Pool, list[Job]]:
        chosen: dict[_Pool, list[Job]] = {}
        while found := self._next(served, attended):
            request, pool = found
            request.client.last_turn = next(self._turns)
            job = request.waiting.popleft()
            pool.jobs[job] = request
            chosen.setdefault(pool, []).append(job)
            if not pool.model.admits_together:
                break
        return chosen

    def _next(
        self, served: Sequence[Request[Any]], attended: Collection[Request[Any]]
    ) -> tuple[Request[Any], _Pool] | None:
        """The request whose turn it is, of those that there is a slot for, and the slot's pool."""
        if not (candidates := [request for request in served if request.waiting]):
            return None
        shares = Counter(request.client for _, request in self._running())

        def place_in_queue(request: Request[Any]) -> tuple[int, int]:
            client = request.client
            return shares[client], (client.last_turn or 0) - (_LIVE_LEAD if client.live else 0)

        behind_long = any(not request.client.urgent for request in self._main.jobs.values())
        urgent = [request for request in candidates if request.client.urgent]
        if behind_long and urgent and self._has_room(self._spare, self.spare_size, attended):
            return min(urgent, key=place_in_queue), self._spare
        if self._has_room(self._main, self.batch_size, attended):
            return min(candidates, key=place_in_queue), self._main
        return None

    def _has_room(self, pool: _Pool, size: int, attended: Collection[Request[Any]]) -> bool:
        """Whether it can take a job. If all that it has is paused, that gives way, but no job does so twice."""
        if not any(request in attended for request in pool.jobs.values()):
            for job in [job for job in reversed(pool.jobs) if job not in self._evicted]:
                self._evicted[job] = pool.jobs.pop(job)
                self._evicted[job].waiting.appendleft(job)
                pool.model.release(job)
        return len(pool.jobs) < size

    def _conclude(self, job: Job, outcome: Any) -> None:
        pool = self._main if job in self._main.jobs else self._spare
        request = pool.jobs.pop(job)
        self._suspects.pop(job, None)
        self._evicted.pop(job, None)
        if not request.done:
            try:
                request.deliver(job, outcome)
            except Exception as error:
                request.finish(error=error)
            except BaseException:
                request.finish(error=JobError("The engine was interrupted in mid-step."))
                raise
        pool.model.release(job)

    def sweep(self) -> None:
        """Free the slots of the requests that are done."""
        for job in [job for job, request in self._running() if request.done]:
            self._conclude(job, None)
        self._suspects = {job: request for job, request in self._suspects.items() if not request.done}
        self._evicted = {job: request for job, request in self._evicted.items() if not request.done}

    def reset(self) -> None:
        """Forget all jobs and caches."""
        for pool in self._pools:
            pool.jobs.clear()
            pool.model.reset()
        self._suspects.clear()
        self._evicted.clear()

    def recover(self, error: BaseException) -> None:
        """After `advance` has failed, no cache can be trusted, so the jobs that were running start again.

        The error is a caller's own if it ran alone. Otherwise each caller is tried alone, to find whose it is. One
        that is no `Exception`, such as Ctrl-C, is the thread's, and is raised.
        """
        running = {job: request for job, request in self._running() if not request.done}
        self.reset()
        for job, request in reversed(running.items()):
            request.waiting.appendleft(job)
        if not isinstance(error, Exception):
            raise error
        callers = {request.client for request in running.values()}
        if len(callers) == 1:
            for request in dict.fromkeys(running.values()):
                request.finish(error=error)
            return
        logger.warning("A step failed, so the windows of its %d callers are tried apart: %r", len(callers), error)
        # The caller who came last is the likeliest cause.
        self._suspects = dict(sorted(running.items(), key=lambda item: -(item[1].client.last_turn or 0)))

    def _on_trial(self, served: Sequence[Request[Any]]) -> Sequence[Request[Any]]:
        """Those of `served` that may run: one caller's alone, while any has jobs that were in a failed step."""
        suspects = [request for request in self._suspects.values() if request in served]
        if not suspects:
            return served
        return [request for request in dict.fromkeys(suspects) if request.client is suspects[0].client]

    def _running(self) -> Iterator[tuple[Job, Request[Any]]]:
        for pool in self._pools:
            yield from pool.jobs.items()
