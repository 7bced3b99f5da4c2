"""Cutting a recording in another thread, so that voice detection does not hold up a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

_THREADS = 4  # Each cuts a window in the time that a fast GPU takes for one or two.


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "shardwright-voice")


class Background(Generic[T]):
    """Runs one piece of work at a time, and calls `wake` when it is worth polling again."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._job: Future[Sequence[T]] | None = None
        self._asked_meanwhile = False

    def poll(self, work: Callable[[], Sequence[T]]) -> Sequence[T]:
        """What earlier work has found, or its error. If none is running and it found nothing, `work` starts."""
        self._asked_meanwhile = True  # Before the look at the job, which may end at any moment.
        if self._job is not None:
            if not self._job.done():
                return []
            job = self._job
            self._job = None
            if found := job.result():
                return found
        self._asked_meanwhile = False
        try:
            self._job = _pool().submit(work)
        except RuntimeError:  # The pool ends with the main thread.
            return work()
        self._job.add_done_callback(self._ended)
        return []

    def _ended(self, job: Future[Sequence[T]]) -> None:
        if self._asked_meanwhile or job.exception() or job.result():
            self._wake()
