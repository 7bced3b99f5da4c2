"""The kernels' thread pool, with helpers of its own and with torch's."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardwright.common import cpu
from shardwright.speech.kernels.native import backend
from shardwright.speech.kernels.native.library import library_path
from shardwright.speech.kernels.weight import Weight

pytestmark = pytest.mark.skipif(cpu.instruction_set() is None, reason="this processor has no kernels")


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setattr(backend, "torchs_threads", lambda: 0)


@pytest.fixture
def products(monkeypatch):
    """Runs a tape of many small loops on so many threads, and says whether it gave what one thread does."""
    kernels = backend.NativeKernels(torch.float32, library_path())
    weight = kernels.prepare(Weight(torch.randn(256, 256) / 16), per_token=True)
    x = torch.randn(3, 256)

    def chain():
        y = x
        for _ in range(50):
            y = kernels.linear(y, weight)
        return y

    def run(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return kernels.capture(chain)()

    expected = run(1)
    return lambda threads: torch.equal(run(threads), expected)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_any_number_of_helpers_gives_the_same_result(own, products):
    assert all(products(threads) for threads in (2, 7, 7, 3, 1, 2))


def test_callers_have_teams_of_their_own_which_end_with_them(own, products):
    before = thread_ids()
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(products, [3] * 30))
    assert eventually(lambda: thread_ids() <= before)


def test_helpers_sleep_when_there_is_no_work(own, products):
    before = thread_ids()
    assert products(4)
    helpers = thread_ids() - before
    assert len(helpers) == 3
    assert eventually(lambda: all(psutil.Process(each).status() == psutil.STATUS_SLEEPING for each in helpers))
    assert products(4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_helpers_anew(own, products):
    def in_child():
        assert products(3)
        assert len(thread_ids()) == 3

    assert products(3)
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_where_torch_lends_its_threads_the_kernels_start_none(request):
    threads = torch.get_num_threads()
    products = request.getfixturevalue("products")
    torch.ones(1000, 1000).exp()
    before = thread_ids()
    assert products(threads)
    assert thread_ids() <= before
