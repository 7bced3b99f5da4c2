import functools
import shutil

import pytest
import torch

from shardwright.common import cpu
from shardwright.speech import devices
from shardwright.speech.kernels.eager import EagerKernels
from shardwright.speech.kernels.native import backend, check, library
from shardwright.speech.kernels.native.library import Unavailable, library_path, load
from shardwright.speech.options import RuntimeOptions
from tests.speech.kernels.native.levels import LEVELS, native_kernels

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


@needs_kernels
@pytest.mark.parametrize("operation", backend._Operation, ids=lambda operation: operation.name)
def test_a_library_with_one_wrong_kernel_gives_way_to_torch_with_one_warning(operation, monkeypatch, caplog):
    def spoiled(self, tape):
        run(self, tape)
        if tape.words[0] == operation:
            written = tape.tensors[-1]
            written.copy_(written.roll(1, -1))

    run = backend.NativeKernels._run
    monkeypatch.setattr(backend.NativeKernels, "_run", spoiled)
    monkeypatch.setattr(check, "_wrong_kernel", functools.cache(check._wrong_kernel.__wrapped__))
    devices._say_why_slower.cache_clear()
    options = devices.settle(RuntimeOptions(device="cpu"))
    chosen = [devices.choose_kernels(options, torch.device("cpu")) for _ in range(2)]
    assert [type(each) for each in chosen] == [EagerKernels] * 2
    (warning,) = caplog.messages
    assert "differs from the reference" in warning


@pytest.mark.parametrize("level", LEVELS)
def test_a_sound_library_passes_its_check_and_draws_no_random_numbers(level, monkeypatch):
    monkeypatch.setattr(check, "NativeKernels", lambda dtype, _, **options: native_kernels(level, dtype, **options))
    before = torch.get_rng_state()
    assert check._wrong_kernel.__wrapped__(None) is None
    assert torch.equal(torch.get_rng_state(), before)
