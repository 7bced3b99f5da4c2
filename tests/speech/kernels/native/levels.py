"""The native kernels at each instruction set that can be tested here."""

import platform

import pytest

from shardwright.common.cpu import INSTRUCTION_SETS, can_run
from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.kernels.native.library import library_path
from tests.speech.kernels.native.emulator import emulated_kernels

EMULATED = "neon_dot under qemu"
OWN = [level for level in INSTRUCTION_SETS if (level == "neon_dot") == (platform.machine() == "aarch64")]
LEVELS = [*OWN, pytest.param(EMULATED, marks=pytest.mark.emulated)]


def native_kernels(level, dtype, **options):
    if level == EMULATED:
        return emulated_kernels(dtype, **options)
    if not can_run(level):
        pytest.skip(f"this processor has no {level}")
    return NativeKernels(dtype, library_path(level), **options)
