"""Run a function on every rank of a job: in this process, under torchrun, or on local ranks."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing

from shardwright.common.cpu import use_threads
from shardwright.errors import JobError, OptionError, ShardwrightError
from shardwright.parallel.comm.signals import StopRequest, deferred_stop, handling

Result = TypeVar("Result")

_POLL_SECONDS = 0.2
_KILLED = 9  # SIGKILL, which Windows does not name.
_EXIT_SECONDS = 20


def joins_group(world_size: int) -> bool:
    """Whether this process is a rank that torchrun started. Refuses a number of ranks other than `world_size`."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return False
    started = int(os.environ["WORLD_SIZE"])
    if started != world_size:
        fits = f", or multiply --dp by {started // world_size}" if started % world_size == 0 else ""
        raise OptionError(
            f"torchrun started {started} processes, but --tp x --pp x --dp x --cp is {world_size}. "
            f"Start {world_size} over all nodes{fits}."
        )
    return True


def launch(function: Callable[..., Result], arguments: tuple[object, ...], world_size: int) -> Result:
    """Run `function(*arguments)` on `world_size` ranks and return rank 0's result (under torchrun, this rank's).

    Local ranks are new processes, so the function must be importable and its arguments and result picklable. They get
    torchrun's environment variables and talk on loopback only. The first failure ends them all, as does the death of
    this process. Ctrl-C and SIGTERM reach them as SIGTERM, which they may handle; a second Ctrl-C ends them at once.
    """
    if not joins_group(world_size) and world_size > 1:
        return _run_local_ranks(pickle.dumps((function, arguments)), world_size)
    had_group = dist.is_initialized()
    result = function(*arguments)
    if dist.is_initialized() and not had_group:
        dist.destroy_process_group()
    return result


def _run_local_ranks(call: bytes, world_size: int) -> Any:
    # Left to itself, the store listens on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, addresses in interfaces if any(each.address == "127.0.0.1" for each in addresses))
    use_threads()
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // world_size, 1)),
    }
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(world_size)), strict=True)
    with deferred_stop() as stop:
        # The ranks inherit this, so a Ctrl-C during their imports prints no tracebacks.
        with handling(signal.SIGINT, signal.SIG_IGN):
            processes = torch.multiprocessing.start_processes(
                _rank_main, (theirs, environment), nprocs=world_size, join=False
            ).processes
        try:
            for pipe in theirs:
                pipe.close()
            for pipe in ours:
                with contextlib.suppress(ConnectionError):  # That rank is dead, which _watch reports.
                    pipe.send_bytes(call)
            result = _watch(processes, list(ours), stop)
            for pipe in ours:
                pipe.close()
            for process in processes:
                process.join(_EXIT_SECONDS)
            return result
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _watch(processes: list[BaseProcess], pipes: list[Connection], stop: StopRequest) -> Any:
    """Wait for every rank's result and return rank 0's, or raise the cause of the first failure."""
    sentinels = [process.sentinel for process in processes]
    results: dict[int, object] = {}
    forwarded = False
    while len(results) < len(processes):
        if stop.signal and not forwarded:
            forwarded = True
            for process in processes:
                process.terminate()
        ready = wait([*pipes, *sentinels], _POLL_SECONDS)
        for rank, pipe in enumerate(pipes):
            if pipe in ready:
                with contextlib.suppress(EOFError, ConnectionError):
                    results[rank], error = pipe.recv()
                    if error is not None:
                        # A peer's death shows here as a broken connection: name the death instead.
                        wait(sentinels, _POLL_SECONDS)
                        _raise_if_dead(processes, stop)
                        raise error
        _raise_if_dead(processes, stop)
    return results[0]


def _raise_if_dead(processes: list[BaseProcess], stop: StopRequest) -> None:
    for rank, process in enumerate(processes):
        if not wait([process.sentinel], 0):
            continue
        process.join()
        status = process.exitcode or 0
        if stop.signal and status == -signal.SIGTERM:
            raise SystemExit(128 + stop.signal)
        if status >= 0:
            raise JobError(f"Rank {rank} exited with status {status} before its work was done.")
        hint = " The usual cause is that the machine ran out of memory." if status == -_KILLED else ""
        raise JobError(f"Rank {rank} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _rank_main(rank: int, pipes: list[Connection], environment: dict[str, str]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    pipe = pipes[rank]
    for other in pipes:
        if other is not pipe:
            other.close()
    try:
        function, arguments = pickle.loads(pipe.recv_bytes())
        result = function(*arguments)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pipe.send((result if rank == 0 else None, None))
    except ShardwrightError as error:
        pipe.send((None, error))
    except Exception:
        pipe.send((None, JobError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")))
    # Stay until the parent has heard from all: leaving first would break the peers' connections and hide the cause.
    pipe.poll(None)
    if dist.is_initialized():
        dist.destroy_process_group()
