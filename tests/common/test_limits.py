import os

import pytest
import torch

from shardwright.common import cpu, limits

V1 = "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box\n0::/"
V1_MOUNTS = (
    "1 0 0:1 {root} {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n2 0 0:2 {root} {top}/memory rw - cgroup x rw,memory"
)
V2_MOUNTS = "1 0 0:1 {root} {top} rw shared:4 - cgroup2 cgroup2 rw"


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "cores", "memory"),
    [
        ("0::/", V2_MOUNTS, "/", {"cpu.max": "250000 100000", "memory.max": 4096}, 2, 4096),
        ("0::/", V2_MOUNTS, "/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, None),
        ("0::/a/b", V2_MOUNTS, "/", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1, None),
        ("0::/", V2_MOUNTS, "/", {"cpu.max": "6400000 100000"}, 16, None),
        (V1, V1_MOUNTS, "/pod/box", quota("cpu", 300000) | {"memory/memory.limit_in_bytes": 8192}, 3, 8192),
        (V1, V1_MOUNTS, "/", quota("cpu/pod", 200000) | quota("cpu/pod/box", -1), 2, None),
        (V1, V1_MOUNTS, "/", {"memory/pod/box/memory.limit_in_bytes": 2**63 - 4096}, 16, None),
        ("", "", "/", {}, 16, None),
    ],
    ids=["v2", "v2, no limit", "v2, nested", "affinity", "v1, in a container", "v1, nested", "v1, no limit", "none"],
)
def test_the_tightest_limit_holds(tmp_path, monkeypatch, groups, mounts, root, files, cores, memory):
    for name, content in (files | {"cgroup": groups, "mountinfo": mounts.format(root=root, top=tmp_path)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert limits.usable_cores() == cores
    assert limits.usable_memory() == (memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


@pytest.mark.parametrize(
    ("before", "variable", "asked", "expected"),
    [(64, "", None, 2), (32, "", None, 2), (6, "", None, 6), (1, "", None, 1), (64, "64", None, 64), (64, "", 64, 64)],
)
def test_threads_fit_the_quota_unless_the_user_has_chosen(monkeypatch, before, variable, asked, expected):
    history = [before]
    monkeypatch.setattr(torch, "get_num_threads", lambda: history[-1])
    monkeypatch.setattr(torch, "set_num_threads", history.append)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"num_physical_cores": 32})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(cpu, "visible_cores", lambda: 64)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    cpu._fit_threads.cache_clear()
    cpu.use_threads(asked)
    cpu.use_threads()  # As each load of a model does.
    assert history[-1] == expected
