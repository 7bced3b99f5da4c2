"""CUDA graphs: record a function's kernels once, then launch them all in one call."""

from __future__ import annotations

import contextlib
import gc
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch

logger = logging.getLogger(__name__)

T = TypeVar("T")

_STREAMS = 32  # torch hands out so many in turn, and then the same ones again.
_capturing = threading.Lock()  # torch allows one capture at a time in a process.


def bucket_size(windows: int) -> int:
    """The batch size whose graph serves `windows`: 1, 2, 4, 8, then multiples of 8."""
    return 1 << (windows - 1).bit_length() if windows <= 8 else -(-windows // 8) * 8


@dataclass(frozen=True)
class Graph(Generic[T]):
    """Each `replay` overwrites `result`, and returns it."""

    replay: Callable[[], T]
    result: T


class CudaGraphs:
    """Graphs that never run at the same time, and so share one memory pool.

    Destroying a graph frees the cuBLAS workspace of the stream that it was captured on, whose address the other graphs
    of that stream hold (pytorch/pytorch#193402). So these have a stream to themselves, and are destroyed together.
    """

    _alive: ClassVar[weakref.WeakSet[CudaGraphs]] = weakref.WeakSet()
    _warned: ClassVar[bool] = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None
        self._failed = False

    def capture(self, function: Callable[[], T], warm_up: bool) -> Graph[T] | None:
        """Record `function` without running it. After any failure, all captures give None.

        Args:
            function: It must not wait for the device, and its inputs must stay at their addresses.
            warm_up: Run it once first, so that libraries compile and allocate outside the recording.
        """
        if self._failed:
            return None
        if warm_up:
            function()
        try:
            with _capturing, self._recording() as graph:
                result = function()
        except RuntimeError as error:
            self._failed = True
            self._warn(error)
            return None

        def replay() -> T:
            with torch.cuda.device(self._device):
                graph.replay()
            return result

        return Graph(replay, result)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Not `torch.cuda.graph`, which waits for the device and empties the allocator each time."""
        stream = self._own_stream()
        current = torch.cuda.current_stream(self._device)
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        stream.wait_stream(current)
        with torch.cuda.device(self._device), torch.cuda.stream(stream), _no_collection():
            # The generator's state, which the first recording makes, must stay writable outside inference mode.
            with torch.inference_mode(False):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()
        current.wait_stream(stream)

    def _own_stream(self) -> torch.cuda.Stream:
        if self._stream is None:
            taken = {each._stream.cuda_stream for each in self._alive if each._stream is not None}
            offered = (torch.cuda.Stream(self._device) for _ in range(_STREAMS))
            self._stream = next((stream for stream in offered if stream.cuda_stream not in taken), None)
            if self._stream is None:
                raise RuntimeError(f"all {_STREAMS} streams have graphs")
            self._alive.add(self)
            torch.cuda.empty_cache()  # A capture cannot take memory back from the pools of graphs that have gone.
        return self._stream

    @classmethod
    def _warn(cls, error: BaseException) -> None:
        if not cls._warned:
            cls._warned = True
            cause = str(error.__context__ or error).strip().partition("\n")[0]  # Ending a broken capture fails too.
            logger.warning("Running without CUDA graphs, which is slower: one could not be captured (%s).", cause)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph is not allowed during a recording."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
