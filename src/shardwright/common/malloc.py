"""Giving freed memory back to the system. glibc would keep hundreds of megabytes."""

from __future__ import annotations

import ctypes
import platform


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def release_freed_memory() -> None:
    """Elsewhere than on glibc, this does nothing."""
    if has_glibc():
        ctypes.CDLL(None).malloc_trim(0)
