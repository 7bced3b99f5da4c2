"""The rules of capturing, against a stand-in for torch's CUDA classes that enforces them."""

import contextlib
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from shardwright.speech.whisper.model.graphs import CudaGraphs

GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """Notes the stream of each capture. Like torch, it has 32 streams, and allows one capture at a time."""
    noted, capturing, numbers = SimpleNamespace(stream=None, captured_on=[]), threading.Lock(), itertools.count()

    def stream(number):
        return SimpleNamespace(cuda_stream=number, wait_stream=lambda other: None)

    @contextlib.contextmanager
    def on_stream(chosen):
        noted.stream = chosen.cuda_stream
        yield
        noted.stream = None

    class CUDAGraph:
        def capture_begin(self, pool, capture_error_mode):
            assert capturing.acquire(blocking=False)
            assert not gc.isenabled()
            noted.captured_on.append(noted.stream)

        def capture_end(self):
            capturing.release()

        def replay(self):
            pass

    stand_ins = {
        "CUDAGraph": CUDAGraph,
        "Stream": lambda device: stream(next(numbers) % 32),
        "current_stream": lambda device: stream(None),
        "stream": on_stream,
        "device": lambda device: contextlib.nullcontext(),
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(CudaGraphs, "_alive", weakref.WeakSet())
    monkeypatch.setattr(CudaGraphs, "_warned", False)
    return noted


def test_warming_up_happens_off_the_stream_that_captures(cuda):
    streams = []
    CudaGraphs(GPU).capture(lambda: streams.append(cuda.stream), warm_up=True)
    assert streams == [None, 0]


def test_graphs_that_may_outlive_each_other_never_share_a_stream(cuda):
    lasting = CudaGraphs(GPU)
    lasting.capture(int, warm_up=False)
    for _ in range(40):
        assert CudaGraphs(GPU).capture(int, warm_up=False)
    lasting.capture(int, warm_up=False)
    assert cuda.captured_on[0] == cuda.captured_on[-1] not in cuda.captured_on[1:-1]


def test_threads_capture_in_turn(cuda):
    with ThreadPoolExecutor(4) as pool:
        graphs = list(pool.map(lambda _: CudaGraphs(GPU).capture(lambda: time.sleep(0.02), False), range(8)))
    assert all(graphs)


def test_a_failed_capture_is_said_once_and_not_tried_again(cuda, caplog):
    def fail():
        raise RuntimeError("operation not permitted when stream is capturing\nSearch for cudaError")

    first, second = CudaGraphs(GPU), CudaGraphs(GPU)
    assert [first.capture(fail, False), first.capture(int, False), second.capture(fail, False)] == [None] * 3
    (message,) = caplog.messages
    assert "(operation not permitted when stream is capturing)" in message
    assert len(cuda.captured_on) == 2
    assert gc.isenabled()
