import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from tests.speech.kernels.gpu import checks

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")

CASES = [
    *((checks.linear, (kind, rows, True)) for kind in ("float", "int8", 32) for rows in (1, 5, 70)),
    *((checks.linear, (kind, rows, False)) for kind, rows in (("float", 1), (16, 1), (128, 300), (40, 3))),
    (checks.overflow, (1,)),
    (checks.overflow, (20,)),
    (checks.self_attention, (1, (0, 63, 64, 120), False)),
    (checks.self_attention, (1, (70, 70, 70), True)),
    (checks.self_attention, (4, (0, 62), False)),
    (checks.self_attention, (2, (9, 9), True)),
    *((checks.cross_attention, (*shape, split)) for shape in ((1, 1), (5, 4)) for split in (False, True)),
    *((checks.merged_cross_attention, (beams, split)) for beams in (1, 5) for split in (False, True)),
    (checks.search, (2,)),
    (checks.search, (1, True)),
]
# At large-v3's sizes.
LARGE = [
    (checks.linear, ("float", 1, True, 1280, 5120)),
    (checks.linear, ("float", 8, True, 5120, 1280)),
    (checks.linear, ("float", 32, True, 1280, 1280)),
    (checks.linear, ("int8", 1, False, 5120, 1280)),
    (checks.linear, ("int8", 32, True, 1280, 1280)),
    (checks.linear, (32, 1, True, 1280, 1280)),
    (checks.linear, (128, 1500, False, 1280, 1280)),
    (checks.self_attention, (1, (200, 200), True, 64, 20, 448)),
    (checks.self_attention, (4, (0,), False, 64, 20, 448)),
    (checks.cross_attention, (5, 1, True, 1, 64, 20, 1500)),
    (checks.cross_attention, (1, 1, False, 3, 64, 20, 1500)),
    (checks.merged_cross_attention, (5, True, (540, 1500), 64, 20, 1500)),
]


def name(value):
    return getattr(value, "__name__", str(value).removeprefix("torch.").replace(" ", ""))


def process_with(**environment):
    """Triton chooses between compiling and interpreting once, when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(os.getpid).result()
        yield pool


@pytest.fixture(scope="module")
def interpreter():
    yield from process_with(TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    yield from process_with(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name)  # The interpreter has no bf16 arithmetic.
@pytest.mark.parametrize(("check", "arguments"), CASES, ids=name)
def test_interpreted_kernels_match_their_references(interpreter, check, arguments, dtype):
    assert interpreter.submit(check, "cpu", dtype, *arguments).result() < checks.TOLERANCE[dtype]


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.bfloat16, torch.float32))],
    ids=name,
)
@pytest.mark.parametrize(("check", "arguments"), LARGE, ids=name)
def test_kernels_compile_for_sm90_within_its_shared_memory(compiler, check, arguments, dtype):
    shared = compiler.submit(checks.compiled_for, 90, check, dtype, arguments).result()
    assert 0 <= max(shared.values()) <= 227 * 1024


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=name)
@pytest.mark.parametrize("rows", [1, 16, 200, 1500])
@pytest.mark.parametrize("kind", [128, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (32, "int8"))])
def test_products_fit_the_smaller_shared_memory_of_sm86(compiler, kind, rows, dtype):
    shared = compiler.submit(checks.compiled_for, 86, checks.linear, dtype, (kind, rows, False, 1280, 1280)).result()
    assert max(shared.values()) <= 99 * 1024


def test_a_failed_build_is_said_once_and_torchs_operators_take_over(compiler):
    error, (warning,) = compiler.submit(checks.without_a_compiler, torch.float32).result()
    assert error < checks.TOLERANCE[torch.float32]
    assert "Failed to find C compiler" in warning


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", checks.TOLERANCE, ids=name)
@pytest.mark.parametrize(("check", "arguments"), CASES + LARGE, ids=name)
def test_kernels_match_their_references_on_a_gpu(check, arguments, dtype):
    assert check("cuda", dtype, *arguments) < checks.TOLERANCE[dtype]
