"""The ARM kernels, cross-compiled and run under qemu-user, in place of the library that ctypes loads.

It knows no kernel. It copies a tape's tensors into memory that both processes map, and moves every word of the tape
that points into one of them.
"""

import atexit
import ctypes
import functools
import mmap
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from shardwright.speech.kernels.native import backend

COMPILER = "aarch64-linux-gnu-g++"
QEMU = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]  # Dot products, and nothing newer.
MEMORY_BYTES = 1 << 28


class Emulator:
    def __init__(self, folder):
        self.path = cross_compile(folder)
        with (folder / "memory").open("w+b") as file:
            file.truncate(MEMORY_BYTES)
            self.memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        command = [*QEMU, folder / "emulator", self.path, folder / "memory"]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(self.child.communicate)
        self.base = self.answer()

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def call(self, name, *integers):
        print(name, *map(int, integers), *[0] * (6 - len(integers)), file=self.child.stdin, flush=True)
        return self.answer()

    def answer(self):
        line = self.child.stdout.readline()
        assert line, f"the ARM program ended with status {self.child.wait()}"
        return int(line)

    def run(self, tape):
        words = np.array(tape.words, np.int64)
        moved = self.memory[: words.nbytes].view(np.int64)
        moved[:] = words
        end = words.nbytes
        copies = []
        for address, size in {(t.untyped_storage().data_ptr(), t.untyped_storage().nbytes()) for t in tape.tensors}:
            start = end + (address - end) % 64  # As aligned as the original.
            end = start + size
            ours = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
            self.memory[start:end] = ours
            moved[(words >= address) & (words < address + size)] += self.base + start - address
            copies.append((ours, self.memory[start:end]))
        self.call("run_tape", self.base, len(words) // backend._WORDS_PER_CALL, torch.get_num_threads())
        for ours, theirs in copies:
            ours[:] = theirs


def cross_compile(folder):
    """Build the library as a wheel's is built, and the program that calls it."""
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={COMPILER}"]
    program = [Path(__file__).with_suffix(".cpp"), "-o", folder / "emulator"]
    subprocess.run(
        ["cmake", "-S", Path(__file__).parents[4], "-B", folder, "-DREQUIRE_KERNELS=ON", *target], check=True
    )
    subprocess.run(["cmake", "--build", folder], check=True)
    subprocess.run([COMPILER, *program], check=True)
    return next(folder.glob("neon_dot-*.so"))


@functools.cache
def emulator():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return Emulator(Path(folder.name))


def emulated_kernels(dtype, **options):
    with mock.patch.object(backend, "load", return_value=emulator()):
        kernels = backend.NativeKernels(dtype, emulator().path, **options)
    kernels._run = emulator().run
    return kernels
