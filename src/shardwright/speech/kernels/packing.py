"""Sequences of different lengths, laid end to end as the rows of one matrix."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.common.cuda import upload


@dataclass(frozen=True)
class Packing:
    """Where each sequence lies. A product takes all the rows at once, and spends nothing on padding."""

    lengths: tuple[int, ...]
    device: torch.device

    @functools.cached_property
    def bounds(self) -> Tensor:
        """The first row of each sequence, and then the number of rows, on the host."""
        return torch.tensor([0, *itertools.accumulate(self.lengths)], device="cpu")

    @functools.cached_property
    def filled(self) -> Tensor:
        """Which places `[sequences, longest]` of the padded form hold a row."""
        return upload(self._filled, self.device)

    def pad(self, x: Tensor) -> Tensor:
        """`[rows, width]` as `[sequences, longest, width]`, with zeros after each sequence."""
        padded = x.new_zeros(self._filled.numel(), x.shape[1]).index_copy_(0, self._places, x)
        return padded.unflatten(0, self._filled.shape)

    def unpad(self, x: Tensor) -> Tensor:
        """Undo `pad`."""
        return x.flatten(0, 1).index_select(0, self._places)

    @functools.cached_property
    def _filled(self) -> Tensor:
        return torch.arange(max(self.lengths), device="cpu") < self.bounds.diff()[:, None]

    @functools.cached_property
    def _places(self) -> Tensor:
        return upload(self._filled.flatten().nonzero()[:, 0], self.device)
