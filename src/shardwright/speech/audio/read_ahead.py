"""Reading a source in a thread, so that audio is decoded while the model works and a slow source blocks nothing."""

from __future__ import annotations

import atexit
import contextlib
import queue
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from shardwright.speech.audio.pipes import StoppableThread

T = TypeVar("T")

_EXIT_SECONDS = 5.0  # A caller's own file object may never return.
_running: set[ReadAhead[Any]] = set()


class ReadAhead(Generic[T]):
    """Keeps up to `depth` of `items` ready, and calls `on_item` after each of them and at their end.

    Attributes:
        exhausted: `take` has met the end.
    """

    def __init__(self, items: Generator[T, None, None], depth: int, on_item: Callable[[], None]) -> None:
        self.exhausted = False
        # The collector may call `close` in the midst of any other call. Only a SimpleQueue can be re-entered so.
        self._ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(max(depth, 2)):
            self._room.put(None)
        self._on_item = on_item
        self._closed = False
        self._thread = StoppableThread(target=self._fill, args=(items,), name="shardwright-audio", daemon=True)
        _running.add(self)
        self._thread.start()

    def _fill(self, items: Generator[T, None, None]) -> None:
        try:
            with contextlib.closing(items):
                for item in items:
                    self._put(item)
                    if self._closed:
                        return
            self._put(StopIteration())
        except BaseException as error:  # Raised in the taker's thread, in its turn.
            self._put(error)
        finally:
            _running.discard(self)

    def _put(self, item: T | BaseException) -> None:
        if not self._closed:
            self._room.get()
        if not self._closed:
            self._ready.put(item)
            self._on_item()

    def take(self) -> T | None:
        """The next item, or None if there is none now."""
        try:
            item = self._ready.get_nowait()
        except queue.Empty:
            return None
        self._room.put(None)
        if isinstance(item, StopIteration):
            self.exhausted = True
            return None
        if isinstance(item, BaseException):
            raise item
        return item

    def close(self) -> None:
        """Stop reading, and let go of what was read. It does not wait for the thread, which a pipe may hold up."""
        self._closed = True
        self._thread.stopped = True
        self._room.put(None)
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()

    def join(self, seconds: float) -> None:
        """Wait for the thread to end, for at most `seconds`."""
        if self._thread.is_alive():
            self._thread.join(seconds)


@atexit.register
def _end_threads() -> None:
    """Python ends a daemon thread wherever it is, and aborts if that is in the midst of reading standard input."""
    readers = list(_running)
    for reader in readers:
        reader.close()
    deadline = time.monotonic() + _EXIT_SECONDS
    for reader in readers:
        reader.join(max(deadline - time.monotonic(), 0))
