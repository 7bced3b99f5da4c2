"""Ctrl-C and SIGTERM as a request to stop, which a job honours when it is safe to."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

# Wrappers such as `timeout` deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    """The first signal that asked this process to stop (0 if none has), and when it came."""

    signal: int = 0
    time: float = 0.0


@contextlib.contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Record SIGINT and SIGTERM instead of dying of them. A second Ctrl-C raises `KeyboardInterrupt` as usual."""
    request = StopRequest()

    def record(number: int, _frame: object) -> None:
        if not request.signal:
            request.signal = number
            request.time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with handling(signal.SIGINT, record), handling(signal.SIGTERM, record):
        yield request


@contextlib.contextmanager
def handling(number: int, handler: signal._HANDLER) -> Iterator[None]:
    """Give a signal another handler for a while. Only the main thread can; elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
