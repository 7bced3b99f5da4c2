"""Merged padding: a window that is mostly padding, in far fewer positions.

A model that was trained with its padding needs it, and goes wrong when that is cut off. But neighbouring positions of
the padding are nearly alike, so their mean can stand for a group of them. Attention adds log(size) to that key's score,
which equals repeating the key.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """One window's positions: `head` single ones, then groups of the sizes in `merged`, then `tail` single ones."""

    head: int
    merged: tuple[int, ...]
    tail: int

    @property
    def length(self) -> int:
        """The number of positions after merging."""
        return self.head + len(self.merged) + self.tail

    def sizes(self, device: torch.device) -> Tensor:
        """How many of the window's positions each merged position stands for."""
        return torch.tensor([1] * self.head + [*self.merged] + [1] * self.tail).to(device, non_blocking=True)


@dataclass(frozen=True)
class Grouping:
    """How a model's padding is merged. The less sound a window has, the more the padding counts, so the finer it stays.

    Attributes:
        sizes: The size of the groups, by the least positions of sound that it is for. There are 50 in a second.
        margin: Positions after the sound that stay single. At least 3, so that the last of them hears no sound.
        tail: Positions at the window's end that stay single. The convolutions see the edge there.
    """

    sizes: Mapping[int, int]
    margin: int = 16
    tail: int = 4

    def groups(self, sound: int, positions: int) -> Groups | None:
        """The groups for a window whose first `sound` positions hold sound, or None if nothing is merged."""
        size = max((size for least, size in self.sizes.items() if sound >= least), default=1)
        count, rest = divmod(positions - sound - self.margin - self.tail, size)
        if count <= 0 or size == 1:
            return None
        merged = (size,) * count
        return Groups(sound + self.margin, (rest, *merged) if rest else merged, self.tail)


def sound_positions(features: Tensor, stride: int = 2) -> list[int]:
    """For each window `[windows, bins, frames]`, the positions, of `stride` frames, before those stop changing."""
    changing = (features - features[:, :, -1:]).abs_().amax(1) != 0
    frames = (changing * torch.arange(1, features.shape[2] + 1, device=features.device)).amax(1)
    return [-(-count // stride) for count in frames.tolist()]
