import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu.pretend import GPU, HOST, pretend_gpu
from shardwright import Layout, OptionError
from shardwright.common import processes
from shardwright.parallel.comm.mesh import connect, training_on


def test_the_cpu_is_used_if_it_is_asked_for_beside_a_gpu():
    with pretend_gpu():
        with training_on(HOST):
            assert connect(Layout(), HOST).device == HOST
            assert connect(Layout(), GPU).device == HOST
        assert connect(Layout(), HOST).device == GPU


def test_ranks_that_ask_for_the_cpu_need_no_gpu_each(monkeypatch):
    backends = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(dist, "init_process_group", backends.append)
    monkeypatch.setattr(processes, "disconnect_at_exit", lambda: None)
    with pretend_gpu():
        assert processes.join_processes(HOST) == HOST
        with pytest.raises(OptionError, match="Local rank 1 has no GPU"):
            processes.join_processes()
    assert backends == ["gloo"]


def test_another_kind_of_device_is_refused():
    with pytest.raises(OptionError, match="not on mps"):
        connect(Layout(), torch.device("mps"))
    with training_on(torch.device("mps")), pytest.raises(OptionError, match="use_cpu=True"):
        connect(Layout(), HOST)


def test_a_model_stays_on_the_gpu_that_it_was_moved_to(monkeypatch):
    chosen = [torch.device("cuda", 0)]
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1].index)
    assert connect(Layout(), torch.device("cuda", 1)).device == torch.device("cuda", 1)


def test_a_rank_exits_though_its_peers_never_leave_their_collective():
    script = """
import threading, torch.distributed as dist
from shardwright.common.processes import disconnect_at_exit
dist.is_initialized = lambda: True
dist.destroy_process_group = lambda: (print("leaving", flush=True), threading.Event().wait())
disconnect_at_exit(2)
raise SystemExit(7)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)
    assert (ended.returncode, ended.stdout) == (7, "leaving\n")
