"""The command in processes of its own: signals, kills and several hosts."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from shardwright import Options
from tests.tuning.data.files import write_parquet, write_srt
from tests.tuning.processes import live_members, wait_until
from tests.tuning.run.test_resume import checkpoints, same_result
from tests.tuning.small import finetune, metrics, write_tone


def arguments(flags):
    words = ["-m", "shardwright", "finetune", str(flags["data"])]
    for name, value in flags.items():
        if name != "data":
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


@pytest.fixture
def start():
    """Start a command as a shell does, in a process group of its own."""
    started = []

    def run(*command, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **pipes))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def steps_done(flags):
    path = flags["output"] / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def succeed(process):
    errors = process.communicate(timeout=900)[1]
    assert process.returncode == 0, errors


@pytest.mark.slow
def test_ctrl_c_saves_and_stops_every_rank(flags, start):
    job = start(sys.executable, *arguments(flags | {"steps": 100_000, "tp": 2}))
    wait_until(lambda: steps_done(flags) >= 2 or job.poll() is not None)
    os.killpg(job.pid, signal.SIGINT)
    errors = job.communicate(timeout=60)[1]
    assert job.returncode == 130, errors
    assert errors.endswith(f"Stopped and saved after step {steps_done(flags)} of 100000. Add --resume to go on.\n")
    assert "Traceback" not in errors
    assert checkpoints(flags["output"]) == [f"step-{steps_done(flags):06d}"]
    wait_until(lambda: not live_members(job.pid), 10)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"dp": 2}], ids=["alone", "two ranks"])
def test_a_closed_terminal_saves_the_run(flags, layout):
    ours, theirs = os.openpty()
    words = [sys.executable, *arguments(flags | {"steps": 100_000} | layout)]
    job = subprocess.Popen(words, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    os.set_blocking(ours, False)

    def has_begun():
        with contextlib.suppress(OSError):
            os.read(ours, 1 << 16)
        return steps_done(flags) >= 2 or job.poll() is not None

    try:
        wait_until(has_begun)
        os.close(ours)
        os.killpg(job.pid, signal.SIGHUP)
        assert job.wait(60) == 129
    finally:
        job.kill()
    assert checkpoints(flags["output"]) == [f"step-{steps_done(flags):06d}"]


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_with_its_error(flags, start):
    job = start(sys.executable, *arguments(flags | {"steps": 100_000, "pp": 2}))
    wait_until(lambda: steps_done(flags) >= 2)
    os.kill(max(live_members(job.pid)), signal.SIGKILL)
    errors = job.communicate(timeout=60)[1]
    assert job.returncode == 1
    assert errors.splitlines()[-1].startswith("Error: Rank 1 was ended by signal 9")
    wait_until(lambda: not live_members(job.pid), 10)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_ten_kills_change_no_bit(flags, start, tmp_path):
    flags |= {"steps": 60, "save_every": 3, "dropout": 0.1, "spec_augment": True, "resume": True, "pp": 2}
    succeed(start(sys.executable, *arguments(flags | {"output": tmp_path / "unbroken"})))
    chance, mid_save = random.Random(0), 0

    def saving():
        return any((flags["output"] / "checkpoints").glob(".*.partial"))

    for kill in range(10):
        target = steps_done(flags) + chance.randint(1, 3)
        job = start(sys.executable, *arguments(flags))
        wait_until(lambda: steps_done(flags) >= target, 600)  # noqa: B023
        if kill % 2:
            wait_until(saving)
        time.sleep(chance.uniform(0, 0.02 if kill % 2 else 0.3))
        (os.killpg if kill % 3 else os.kill)(job.pid, signal.SIGKILL)
        job.communicate(timeout=60)
        assert job.returncode == -signal.SIGKILL
        wait_until(lambda: not live_members(job.pid), 10)  # noqa: B023
        mid_save += saving()
    succeed(start(sys.executable, *arguments(flags)))
    print(f"{mid_save} of the kills came in mid-save")
    assert mid_save >= 2
    assert same_result(flags["output"], tmp_path / "unbroken")
    assert checkpoints(flags["output"]) == ["step-000057", "step-000060"]


# Inside a network namespace that has no way out: a second one, a cable between them, and a torchrun node in each.
_TWO_HOSTS = """
set -e
unshare --net sleep 900 >/dev/null 2>&1 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
there="nsenter --net --target $other"
ip link add wire type veth peer name wire netns $other
up='ip link set lo up; ip address add 10.0.0.$0/24 dev wire; ip link set wire up'
sh -ec "$up" 1
$there sh -ec "$up" 2
node="$0 -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 10.0.0.1 --master-port 29500"
$there $node --node-rank 1 "$@" & second=$!
$node --node-rank 0 "$@"
wait $second
"""


@pytest.mark.slow
@pytest.mark.parity
def test_two_hosts_match_one_process(flags, start, tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("needs network namespaces and veth")
    flags |= {"eval_data": flags["data"], "allow_eval_overlap": True, "save_every": 2}
    finetune(flags | {"output": tmp_path / "alone"})
    command = [*isolated, "bash", "-c", _TWO_HOSTS, sys.executable, *arguments(flags | {"dp": 2})]
    succeed(start(*command, GLOO_SOCKET_IFNAME="wire"))
    for sharded, alone in zip(metrics(flags["output"]), metrics(tmp_path / "alone"), strict=True):
        assert sharded == pytest.approx(alone, rel=1e-4)


@pytest.fixture
def every_kind(flags, tmp_path):
    """The words of a run on an index, Parquet and subtitles at once, with all that changes what a step sees."""
    clips = sorted(flags["data"].glob("*.flac"))
    write_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet", clips[:4], text=list("abcd"), locale=["ga"] * 4)
    for folder, seconds in (("talks", 13), ("noise", 1)):
        (tmp_path / folder).mkdir()
        write_tone(tmp_path / folder / "talk.wav", seconds)
    write_srt(tmp_path / "talks/talk.srt", [(0.5, 1.5, "a"), (2, 3, "b"), (4, 6, "c"), (11, 12, "d")])
    sets = [flags["data"], tmp_path / "hub", tmp_path / "talks"]
    told = {"weights": [1, 1, 2], "borrow_language": {"ga": "de"}, "augment": ["speed", "noise", "telephone"]}
    told |= {"data": sets, "noise": tmp_path / "noise", "eval_data": sets[2:], "steps": 12, "save_every": 2}
    told["allow_eval_overlap"] = True
    words = [
        "--weights",
        "1,1,2",
        "--borrow-language",
        "ga=de",
        "--augment",
        "speed,noise,telephone",
        "--merge-padding",
        "--allow-eval-overlap",
    ]
    plain = {name: (flags | told)[name] for name in (*flags, "noise", "save_every")} | {"data": sets[0]}
    return flags | told, [*arguments(plain), *map(str, sets[1:]), "--eval-data", str(sets[2]), *words]


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_every_kind_of_data_trains_through_a_kill(every_kind, start, tmp_path, axis):
    flags, words = every_kind
    finetune(flags | {"output": tmp_path / "unbroken"}, options=Options(merge_padding=True))
    job = start(sys.executable, *words, f"--{axis}", "2", "--device", "cpu")
    wait_until(lambda: steps_done(flags) >= 3 or job.poll() is not None)
    os.killpg(job.pid, signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL, job.stderr.read()
    resumed = start(sys.executable, "-m", "shardwright", "finetune", "--output", flags["output"], "--resume")
    output, errors = resumed.communicate(timeout=300)
    assert "Trained for 12 steps (resumed after step" in output, errors
    assert json.loads((flags["output"] / "run.json").read_text())["layout"][axis] == 2
    for sharded, alone in zip(metrics(flags["output"]), metrics(tmp_path / "unbroken"), strict=True):
        assert sharded == pytest.approx(alone, rel=1e-4)
