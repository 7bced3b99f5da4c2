"""The cores and the memory that this process may use. In a container those are its control group's, not the host's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")


def visible_cores() -> int:
    """The logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The whole cores that affinity and every CPU quota above this process leave it, and at least one."""
    cores = [visible_cores()]
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores.append(quota[0] // quota[1])  # A thread with only part of a core would hold up all the others.
    return max(min(cores), 1)


def usable_memory() -> int:
    """The bytes of the host's memory, or the least limit of a control group above this process."""
    sizes = [psutil.virtual_memory().total]
    for group in _groups("memory"):
        sizes += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(sizes)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in cgroup v1 and v2."""
    paths = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_PROC / "mountinfo").splitlines():
        place, _, system = line.partition(" - ")
        root, mount = place.split()[3:5]
        kind, *_, flags = system.split()
        if kind in paths and (kind == "cgroup2" or controller in flags.split(",")):
            # A container's mount shows only its own part of the tree.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, part) for part in (inner, *inner.parents))


def _numbers(*files: Path) -> list[int]:
    """The numbers in `files`. No limit is written as "max" or -1, which are left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
