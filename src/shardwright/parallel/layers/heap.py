"""Giving the memory that a CPU's layers have freed back to the system.

glibc seldom fits a new tensor into the hole that an equal one has left, so a rank would come to hold about twice what
it uses. Pages that are given back cost time when they are next written, so that is done only when much is to be had.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from shardwright.common.malloc import has_glibc, release_freed_memory
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.trees import tensors_in

_SLACK = 1.25  # How far the process may grow past the most that it has been seen to need.
_USAGE = Path("/proc/self/statm")


def can_trim() -> bool:
    return has_glibc() and _USAGE.exists()


class Heap:
    """It looks at the process's size at each layer, in both passes."""

    def __init__(self) -> None:
        self._needed = 0

    def watch(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap a layer."""
        output = forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return output
        if trained := [tensor for tensor in tensors_in(output) if tensor.grad_fn]:
            self._trim()
            trained[0].register_hook(self._trim)
        return output

    def _trim(self, _: Tensor | None = None) -> None:
        if _resident() > _SLACK * self._needed:
            release_freed_memory()
            self._needed = max(self._needed, _resident())


def _resident() -> int:
    """The pages of memory that this process holds."""
    return int(_USAGE.read_bytes().split()[1])
