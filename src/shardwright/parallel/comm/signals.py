"""Ctrl-C, SIGTERM and a hang-up as a request to stop, which a job honours when it is safe to."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

# Wrappers such as `timeout` deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 1.0
HANG_UP = 1
"""SIGHUP, which Windows neither names nor sends."""


@dataclass
class StopRequest:
    """The first signal that asked this process to stop (0 if none has), and when it came."""

    signal: int = 0
    time: float = 0.0


@contextlib.contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Record SIGINT, SIGTERM and SIGHUP instead of dying of them. A second Ctrl-C raises `KeyboardInterrupt`."""
    request = StopRequest()

    def record(number: int, _frame: object) -> None:
        if not request.signal:
            request.signal = number
            request.time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def hang_up(number: int, frame: object) -> None:
        record(number, frame)
        _close_lost_outputs()

    with contextlib.ExitStack() as handlers:
        handlers.enter_context(handling(signal.SIGINT, record))
        handlers.enter_context(handling(signal.SIGTERM, record))
        if HANG_UP in signal.valid_signals() and signal.getsignal(HANG_UP) != signal.SIG_IGN:  # nohup ignores it.
            handlers.enter_context(handling(HANG_UP, hang_up))
        yield request


def _close_lost_outputs() -> None:
    """Send to nowhere what would go to a terminal or a pipe that is gone. The failure would end the job unsaved."""
    if sys.platform == "win32":
        return
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLERR | select.POLLHUP)
    with open(os.devnull, "wb") as nowhere:
        for descriptor, _ in outputs.poll(0):
            os.dup2(nowhere.fileno(), descriptor)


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
