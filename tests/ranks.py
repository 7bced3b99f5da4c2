"""Run a function on several local ranks, cheaply: they fork from a server that has done the imports."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

# The server looks for its imports in the current folder, which a test may have changed, and says nothing if it fails.
# Every rank would then import torch for itself.
_ROOT = str(Path(__file__).parents[1])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _ROOT]))
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def _rank_main(rank, world, store, pipe, timeout, function, args):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_WORLD_SIZE=str(world), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    try:
        assert "tests.preload" in sys.modules, "the fork server could not import tests.preload"
        dist.init_process_group(
            "gloo", f"file://{store}", datetime.timedelta(seconds=timeout), world_size=world, rank=rank
        )
        result = function(*args)
        if dist.is_initialized():
            dist.barrier()
        pipe.send_bytes(pickle.dumps((True, result)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    time.sleep(timeout)  # Leaving first would give the peers a connection error that hides the real one.


def run_ranks(world, function, *args, timeout=240):
    """Call `function(*args)` on `world` ranks of one gloo group. Return their results, or raise the first error."""
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        pipes = {}
        results = {}
        try:
            for rank in range(world):
                ours, theirs = _context.Pipe(duplex=False)
                arguments = (rank, world, f"{folder}/store", theirs, timeout, function, args)
                processes.append(_context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            deadline = time.monotonic() + timeout
            while pipes:
                ready = multiprocessing.connection.wait(pipes, max(deadline - time.monotonic(), 0))
                assert ready, f"ranks {sorted(pipes.values())} did not finish in {timeout} s"
                for pipe in ready:
                    rank = pipes.pop(pipe)
                    try:
                        passed, results[rank] = pickle.loads(pipe.recv_bytes())
                    except EOFError:
                        raise AssertionError(f"rank {rank} died") from None
                    assert passed, f"rank {rank} failed:\n{results[rank]}"
            return [results[rank] for rank in range(world)]
        finally:
            for process in processes:
                process.kill()
                process.join()
