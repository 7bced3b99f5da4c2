"""The default number of threads against one thread, under a CPU quota of one core.

    python benchmarks/transcription/quota.py --size base --rounds 3

It makes a control group for its children and removes it, so it needs the right to write in /sys/fs/cgroup. In a
container that has such a quota already, pass --as-it-is.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

TARGET = 1.10
CLIPS = sorted((Path(__file__).parents[2] / "examples" / "speech").glob("*.flac"))
GROUPS = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def one_core() -> Iterator[Path]:
    """A control group with a quota of one core."""
    is_v2 = (GROUPS / "cgroup.controllers").exists()
    group = (GROUPS if is_v2 else GROUPS / "cpu") / f"shardwright-quota-{os.getpid()}"
    group.mkdir()
    try:
        if is_v2:
            (group / "cpu.max").write_text("100000 100000")
        else:
            (group / "cpu.cfs_quota_us").write_text((group / "cpu.cfs_period_us").read_text())
        yield group
    finally:
        group.rmdir()


def transcribe(size: str, clips: int) -> None:
    """Print the threads that were used, and the seconds that the clips took."""
    import torch

    import shardwright as sw

    engine = sw.WhisperEngine.from_pretrained(size, "cpu")
    engine.transcribe(CLIPS[0])
    start = time.perf_counter()
    for clip in CLIPS[:clips]:
        engine.transcribe(clip)
    print(torch.get_num_threads(), time.perf_counter() - start)


def run(group: Path | None, threads: int | None) -> tuple[int, float]:
    """Time one child."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    enter = None if group is None else lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    command = [sys.executable, *sys.argv, "--child"]
    used, seconds = subprocess.check_output(command, env=environment, preexec_fn=enter, text=True).split()
    return int(used), float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="base")
    parser.add_argument("--clips", type=int, default=len(CLIPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-it-is", action="store_true", help="make no control group")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        transcribe(arguments.size, arguments.clips)
        return
    variants = {"One thread": 1, "Default": None, "One for each of the host's cores": os.cpu_count()}
    with contextlib.nullcontext() if arguments.as_it_is else one_core() as group:
        rounds = [[run(group, threads) for threads in variants.values()] for _ in range(arguments.rounds)]
    best = [min(results, key=lambda result: result[1]) for results in zip(*rounds, strict=True)]
    print("| Threads | Used | Seconds | Against one thread |\n| --- | --- | --- | --- |")
    for name, (used, seconds) in zip(variants, best, strict=True):
        print(f"| {name} | {used} | {seconds:.2f} | {seconds / best[0][1]:.2f} |")
    print(f"The target of {TARGET:.2f} for the default is {'met' if best[1][1] <= TARGET * best[0][1] else 'missed'}.")


if __name__ == "__main__":
    main()
