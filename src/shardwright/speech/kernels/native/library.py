"""Finding and loading the libraries that CMakeLists.txt built."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from pathlib import Path

import torch

from shardwright.common.cpu import INSTRUCTION_SETS, can_run, instruction_set

_SOURCES = Path(__file__).parent
_BUILT = _SOURCES / "lib"
_SUFFIX = ".dll" if os.name == "nt" else ".so"


class Unavailable(Exception):
    """The kernels cannot be used here. The message says why."""


def library_path(level: str | None = None) -> Path:
    """The library for an instruction set, by default the best that was built and that this processor runs.

    The kernels take weights, sizes and types as arguments, so one library serves every model and option.
    """
    if level is None and instruction_set() is None:
        raise Unavailable("the kernels need an x86-64 processor with AVX2, or an ARM one with dot products")
    levels = [level] if level else [name for name in reversed(INSTRUCTION_SETS) if can_run(name)]
    for name in levels:
        if (path := _BUILT / f"{name}-{_source_digest()}{_SUFFIX}").is_file():
            return path
    if any(any(_BUILT.glob(f"{name}-*{_SUFFIX}")) for name in levels):
        raise Unavailable(f"the source in {_SOURCES} has changed since the kernels were built; run `make kernels`")
    raise Unavailable(
        f"this installation has no {levels[-1]} kernels, as happens when it is built without a C++ compiler; "
        "install g++ or clang, and then install Shardwright again with pip's --no-cache-dir"
    )


def load(path: Path) -> ctypes.CDLL:
    """Load a library."""
    try:
        library = ctypes.CDLL(str(path.resolve()))
    except OSError as error:
        raise Unavailable(f"the kernels do not load ({error})") from error
    library.run_tape.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]
    library.run_tape.restype = None
    library.head_words.argtypes = [ctypes.c_int64] * 3
    library.head_words.restype = ctypes.c_int64
    library.panel_width.restype = ctypes.c_int64
    return library


@functools.cache
def torchs_threads() -> int:
    """The address of the call that lends torch's threads to the kernels. If it is 0, they start their own."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


@functools.cache
def _source_digest() -> str:
    """Identifies the kernels' source, and so the layout of their arguments. CMakeLists.txt computes the same."""
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    hashes = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return hashlib.sha256(hashes.encode()).hexdigest()[:16]
