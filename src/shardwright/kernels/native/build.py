"""Building the C++ kernels once, and finding that build again."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from shardwright.kernels.processor import instruction_set

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-fno-math-errno", "-s"]
_AVX2 = ["-mavx2", "-mfma"]
_VNNI = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
_TARGETS = {"avx2": _AVX2, "avx512_vnni": _VNNI, "avx512_bf16": [*_VNNI, "-mavx512bf16"]}


class Unavailable(Exception):
    """The kernels cannot be built or loaded here. The message says why."""


@functools.cache
def source_digest() -> str:
    """Identifies the kernels' source, and so the layout of their arguments."""
    digest = hashlib.sha256(repr((_FLAGS, _TARGETS)).encode())
    for path in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def system() -> str:
    """The operating system and architecture, which a build is tied to."""
    return f"{platform.system()}-{platform.machine()}".lower()


def cache_folder() -> Path:
    """Where builds are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright"


def build(level: str | None = None) -> Path:
    """The library for an instruction set, by default this processor's: an earlier build, or else a new one.

    The kernels take weights, sizes and types as arguments, so one build serves every model and option.
    """
    level = level or instruction_set()
    if level is None:
        raise Unavailable("the kernels need an x86-64 processor with AVX2")
    path = cache_folder() / f"kernels-{system()}-{''.join(platform.libc_ver())}-{level}-{source_digest()}.so"
    if path.exists() and _loads(path):
        return path
    compiler = shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, ["g++", "clang++"]), "c++")]
    if not shutil.which(compiler[0]):
        raise Unavailable(f"there is no C++ compiler ({compiler[0]} was not found; install g++, or name one in CXX)")
    logger.info("Building the %s kernels with %s. This takes a few seconds, once.", level, compiler[0])
    began = time.monotonic()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Other processes see a whole file or none.
            made = Path(folder) / path.name
            command = [*compiler, *_FLAGS, *_TARGETS[level], str(_SOURCES / "kernels.cpp"), "-o", str(made)]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode:
                raise Unavailable(f"{compiler[0]} failed: {result.stderr.strip()[:400]}")
            made.replace(path)
    except OSError as error:
        raise Unavailable(f"{path.parent} cannot be written ({error}); name another in XDG_CACHE_HOME") from error
    logger.info("Built them in %.0f s: %s", time.monotonic() - began, path)
    return path


def load(path: Path) -> ctypes.CDLL:
    """Load a built library."""
    try:
        library = ctypes.CDLL(str(path.resolve()))
    except OSError as error:
        raise Unavailable(f"the kernels do not load ({error})") from error
    library.run_tape.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    library.run_tape.restype = None
    library.head_words.argtypes = [ctypes.c_int64] * 3
    library.head_words.restype = library.panel_width.restype = ctypes.c_int64
    return library


def _loads(path: Path) -> bool:
    try:
        load(path)
    except Unavailable:
        return False
    return True
