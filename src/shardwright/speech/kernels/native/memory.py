"""Large buffers for the C++ kernels. Fresh pages cost as much as the products that fill them, so they are reused."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_POOLED_BYTES = range(1 << 20, 1 << 25)
_ARENA_BYTES = 1 << 26  # What is not written of it takes no memory.
_CACHE_LINE = 64
_HUGE_PAGE = 1 << 21


def allocate(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor in NumPy's memory, which asks the system for huge pages where torch's does not."""
    return torch.from_numpy(_block(math.prod(size) * dtype.itemsize)).view(dtype).view(*size)


class Arena:
    """Hands out tensors that live as long as a model, end to end in huge pages.

    A step reads every weight once. In small pages, finding them would take a good part of its time.
    """

    def __init__(self) -> None:
        self._rest = _block(0)

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        needed = math.prod(size) * dtype.itemsize
        if needed > len(self._rest):
            self._rest = _block(max(needed, _ARENA_BYTES), _HUGE_PAGE)
        taken = self._rest[:needed]
        self._rest = self._rest[needed + -needed % _CACHE_LINE :]
        return torch.from_numpy(taken).view(dtype).view(*size)


class Pool:
    """Hands out empty tensors, and takes a tensor's memory back when it and all its views are gone."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, size: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        needed = math.prod(size) * dtype.itemsize
        if needed not in _POOLED_BYTES:
            return torch.empty(*size, dtype=dtype, device="cpu")
        capacity = 1 << (needed - 1).bit_length()
        try:
            block = self._free[capacity].pop()
        except IndexError:
            block = _block(capacity)
        lease = block[:needed]
        weakref.finalize(lease, self._free[capacity].append, block)
        return torch.from_numpy(lease).view(dtype).view(*size)


def _block(size: int, alignment: int = _CACHE_LINE) -> np.ndarray:
    memory = np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]
