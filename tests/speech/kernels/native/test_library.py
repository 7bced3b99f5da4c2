import shutil
import subprocess
import sys

import pytest
import torch

from shardwright.common import cpu
from shardwright.speech.kernels.native import library
from shardwright.speech.kernels.native.library import Unavailable, library_path, load

needs_kernels = pytest.mark.skipif(cpu.instruction_set() is None, reason="this processor has no kernels")


@pytest.fixture
def pretend(monkeypatch):
    """Makes the processor seem to be another."""

    def processor_with(cap, *features):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cap)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
        cpu.instruction_set.cache_clear()

    yield processor_with
    cpu.instruction_set.cache_clear()


@pytest.mark.parametrize(
    ("machine", "built", "chosen"),
    [
        (["AVX512", "avx512_vnni", "avx512_bf16"], cpu.INSTRUCTION_SETS, "avx512_bf16"),
        (["AVX512", "avx512_vnni", "avx512_bf16"], ["avx2", "avx512_vnni"], "avx512_vnni"),
        (["AVX512", "avx512_vnni"], cpu.INSTRUCTION_SETS, "avx512_vnni"),
        (["AVX512"], cpu.INSTRUCTION_SETS, "avx512"),
        (["AVX512"], ["avx2", "avx512_vnni"], "avx2"),
        (["AVX2", "avx512_vnni"], cpu.INSTRUCTION_SETS, "avx2"),
        (["DEFAULT", "neon", "dot"], cpu.INSTRUCTION_SETS, "neon_dot"),
    ],
)
def test_the_best_library_that_was_built_and_runs_here_is_chosen(
    pretend, monkeypatch, tmp_path, machine, built, chosen
):
    pretend(*machine)
    monkeypatch.setattr(library, "_BUILT", tmp_path)
    for level in built:
        (tmp_path / f"{level}-{library._source_digest()}.so").touch()
    assert library_path().name.startswith(f"{chosen}-")


@pytest.mark.parametrize("machine", [["DEFAULT"], ["DEFAULT", "neon"]])
def test_a_processor_without_the_instructions_gets_no_library(pretend, machine):
    pretend(*machine)
    with pytest.raises(Unavailable, match="AVX2, or an ARM one with dot products"):
        library_path()


def test_another_system_is_not_told_to_find_a_compiler(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Unavailable, match="Linux only"):
        library_path()


@needs_kernels
def test_a_library_is_refused_once_its_source_changes(monkeypatch, tmp_path):
    built = library_path()
    sources = shutil.copytree(library._SOURCES, tmp_path / "native")
    monkeypatch.setattr(library, "_SOURCES", sources)
    monkeypatch.setattr(library, "_source_digest", library._source_digest.__wrapped__)
    assert library_path() == built
    (sources / "tile.h").write_text("// other")
    with pytest.raises(Unavailable, match=r"has changed .* `make kernels`"):
        library_path()


def test_a_damaged_library_is_unavailable(tmp_path):
    (tmp_path / "avx2.so").write_bytes(b"not a library")
    with pytest.raises(Unavailable, match="do not load"):
        load(tmp_path / "avx2.so")


COUNT_POOLS = """
import os, re, torch
from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.kernels.native.library import library_path
from shardwright.speech.kernels.weight import Weight

def threads_and_runtimes():
    return len(os.listdir("/proc/self/task")), set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read()))

torch.set_num_threads(3)
x = torch.ones(1000, 1000).exp()
before = threads_and_runtimes()
NativeKernels(torch.float32, library_path()).norm(x, Weight(x[0], x[0]))
assert threads_and_runtimes() == before and len(before[1]) == 1, (before, threads_and_runtimes())
"""


@needs_kernels
def test_the_kernels_bring_no_threads_and_no_openmp_of_their_own():
    result = subprocess.run([sys.executable, "-c", COUNT_POOLS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
