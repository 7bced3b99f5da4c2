"""CUDA graphs: record a function's kernels once, then launch them all in one call."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def bucket_size(windows: int) -> int:
    """The batch size whose graph serves `windows`: 1, 2, 4, 8, then multiples of 8."""
    return 1 << (windows - 1).bit_length() if windows <= 8 else -(-windows // 8) * 8


class CudaGraphs:
    """Graphs that never run at the same time, and so share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], T], warm_up: bool) -> Callable[[], T]:
        """Record `function` without running it. Each replay overwrites the same result.

        Args:
            function: It must not wait for the device, and its inputs must stay at their addresses.
            warm_up: Run it once first, so that libraries compile and allocate outside the recording.
        """
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator: each search records its chooser.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if warm_up:
                function()
            # The generator's state, which the first recording makes, must stay writable outside inference mode.
            with torch.inference_mode(False):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            gc.disable()  # Destroying an old graph is not allowed during a recording.
            try:
                result = function()
            finally:
                graph.capture_end()
                if collecting:
                    gc.enable()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

        def replay() -> T:
            with torch.cuda.device(self._device):
                graph.replay()
            return result

        return replay
