"""What the process may do to an engine at any moment: deliver a signal, or fork."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

# Those whose handlers raise: Ctrl-C, an exit, and a time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_OMP_PAUSE_SOFT = 1

_fork_handlers: set[weakref.WeakMethod[Callable[[], None]]] = set()


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Run signal handlers after the block, where their errors cannot strike another caller's work.

    A second signal does not wait.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    caught: list[tuple[int, FrameType | None]] = []

    def defer(number: int, frame: FrameType | None) -> None:
        caught.append((number, frame))
        if len(caught) > 1:
            deliver()

    def deliver() -> None:
        while handlers:
            signal.signal(*handlers.popitem())
        while caught:
            number, frame = caught.pop(0)
            if callable(handler := signal.getsignal(number)):
                handler(number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deliver()


def after_fork(method: Callable[[], None]) -> None:
    """Call `method` in each child process, for as long as its object lives."""
    _fork_handlers.add(weakref.WeakMethod(method, _fork_handlers.discard))


def _in_child() -> None:
    if _pause_openmp is None:
        torch.set_num_threads(1)
    for reference in list(_fork_handlers):
        if (method := reference()) is not None:
            method()


def _before_fork() -> None:
    """GNU OpenMP would wait for ever, in the child, for the parent's threads. Once they have ended, both make more."""
    if _pause_openmp is not None:
        _pause_openmp(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    _pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
