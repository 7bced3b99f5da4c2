import subprocess
import sys

import torch

from shardwright import Layout
from shardwright.parallel.comm.mesh import connect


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
