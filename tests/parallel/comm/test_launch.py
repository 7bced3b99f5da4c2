import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardwright.errors import DataError, JobError, OptionError
from shardwright.parallel.comm.launch import launch
from shardwright.parallel.comm.signals import deferred_stop
from tests.marks import slow
from tests.tuning.processes import live_members, wait_until


def _sum_of_ranks(start):
    dist.init_process_group("gloo")
    total = torch.tensor(start + dist.get_rank())
    dist.all_reduce(total)
    port = f":{int(os.environ['MASTER_PORT']):04X}"
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    listening = {row[1].removesuffix(port) for row in rows if row[1].endswith(port) and row[3] == "0A"}
    return dist.get_rank(), total.item(), listening


def _fail_on_rank_one(how):
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        if how == "refusal":
            raise DataError("row 7 is bad")
        if how == "bug":
            raise ZeroDivisionError("a bug")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def _work_until_stopped(folder):
    with deferred_stop() as stop:
        Path(folder, os.environ["RANK"]).touch()
        while not stop.signal:
            time.sleep(0.01)
    return "stopped in order"


def test_one_rank_runs_in_this_process():
    assert launch(os.getpid, (), 1) == os.getpid()


def test_torchrun_ranks_run_in_place_and_a_wrong_count_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert launch(os.getpid, (), 4) == os.getpid()
    with pytest.raises(OptionError, match=r"started 4 processes.* is 2.*multiply --dp by 2"):
        launch(os.getpid, (), 2)


def test_local_ranks_form_a_group_on_loopback_and_rank_zero_answers():
    assert launch(_sum_of_ranks, (10,), 2) == (0, 21, {"0100007F"})


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("refusal", DataError, "^row 7 is bad$"),
        slow("bug", JobError, "(?s)Rank 1 failed.*ZeroDivisionError: a bug"),
        slow("death", JobError, "Rank 1 was ended by signal 9"),
    ],
)
def test_the_failing_rank_is_reported_and_not_its_waiting_peer(how, error, message):
    with pytest.raises(error, match=message):
        launch(_fail_on_rank_one, (how,), 2)


@pytest.mark.parametrize(
    ("send", "number", "output"),
    [
        slow(os.killpg, signal.SIGINT, "stopped in order\n"),
        slow(os.kill, signal.SIGTERM, "stopped in order\n"),
        (os.kill, signal.SIGKILL, ""),
    ],
)
def test_a_signal_to_the_parent_leaves_no_process(tmp_path, send, number, output):
    script = "import sys, tests.parallel.comm.test_launch as t\n"
    script += "print(t.launch(t._work_until_stopped, (sys.argv[1],), 2))"
    command = [sys.executable, "-c", script, tmp_path]
    root = Path(__file__).parents[3]
    parent = subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True, start_new_session=True)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    assert len(live_members(parent.pid)) >= 3
    send(parent.pid, number)
    assert parent.communicate(timeout=30)[0] == output
    wait_until(lambda: not live_members(parent.pid), 10)
