"""Finding and loading the libraries that CMakeLists.txt built."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from pathlib import Path

import torch

from shardwright.common.cpu import INSTRUCTION_SETS, can_run, instruction_set

_SOURCES = Path(__file__).parent
_BUILT = _SOURCES / "lib"


class Unavailable(Exception):
    """The kernels cannot be used here. The message says why."""


def library_path(level: str | None = None) -> Path:
    """The library for an instruction set, by default the best that was built and that this processor runs.

    The kernels take weights, sizes and types as arguments, so one library serves every model and option.
    """
    if sys.platform != "linux":
        raise Unavailable("the kernels are built for Linux only")
    if level is None and instruction_set() is None:
        raise Unavailable("the kernels need an x86-64 processor with AVX2, or an ARM one with dot products")
    levels = [level] if level else [name for name in reversed(INSTRUCTION_SETS) if can_run(name)]
    for name in levels:
        if (path := _BUILT / f"{name}-{_source_digest()}.so").is_file():
            return path
    if any(any(_BUILT.glob(f"{name}-*.so")) for name in levels):
        raise Unavailable(f"the source in {_SOURCES} has changed since the kernels were built; run `make kernels`")
    raise Unavailable(
        f"this installation has no {levels[-1]} kernels, as happens when it is built without a C++ compiler; "
        "install g++ 9 or newer, and then install Shardwright again with pip's --no-cache-dir"
    )


def load(path: Path) -> ctypes.CDLL:
    """Load a library. It runs on torch's threads."""
    try:
        _share_torchs_openmp()
        library = ctypes.CDLL(str(path.resolve()))
    except OSError as error:
        raise Unavailable(f"the kernels do not load ({error})") from error
    library.run_tape.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    library.run_tape.restype = None
    library.head_words.argtypes = [ctypes.c_int64] * 3
    library.head_words.restype = ctypes.c_int64
    library.panel_width.restype = ctypes.c_int64
    return library


@functools.cache
def _source_digest() -> str:
    """Identifies the kernels' source, and so the layout of their arguments. CMakeLists.txt computes the same."""
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    hashes = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return hashlib.sha256(hashes.encode()).hexdigest()[:16]


class _Symbol(ctypes.Structure):
    """C's `Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _share_torchs_openmp() -> None:
    """Let the libraries' OpenMP calls find torch's runtime, as a second pool of threads would compete with torch's.

    They name no runtime, because torch's builds differ: a renamed libgomp, or LLVM's or Intel's with libgomp's calls.
    """
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is None:
        raise Unavailable("this build of torch has no OpenMP threads for the kernels to share")
    symbol = _Symbol()
    ctypes.CDLL(None).dladdr(entry, ctypes.byref(symbol))
    ctypes.CDLL(symbol.file.decode(errors="surrogateescape"), ctypes.RTLD_GLOBAL)
