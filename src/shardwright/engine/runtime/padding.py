"""Merged padding: a short clip's 30 s window in far fewer than 1,500 positions.

Whisper needs its padding, and goes wrong when that is cut off. But neighbouring positions of the padding are nearly
alike, so their mean can stand for a group of them. Attention adds log(size) to that key's score, which equals
repeating the key.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.engine.runtime.shape import Shape


@dataclass(frozen=True)
class Encoded:
    """One window after the encoder.

    Attributes:
        states: `[n, width]`.
        sizes: int64 `[n]`: how many of the window's positions each state stands for. None if nothing was merged.
    """

    states: Tensor
    sizes: Tensor | None = None

    def spread(self, values: Tensor, dim: int) -> Tensor:
        """`values`, which have an entry for each state along `dim`, with one for each of the window's positions."""
        return values if self.sizes is None else values.repeat_interleave(self.sizes, dim)


@dataclass(frozen=True)
class Groups:
    """One window's positions: `head` single ones, then groups of the sizes in `merged`, then `tail` single ones."""

    head: int
    merged: tuple[int, ...]
    tail: int

    def sizes(self, device: torch.device) -> Tensor:
        """How many of the window's positions each stands for."""
        return torch.tensor([1] * self.head + [*self.merged] + [1] * self.tail, device=device)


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
        return Groups(sound + self.margin, (rest,) * bool(rest) + (size,) * count, self.tail)


CAREFUL = Grouping({100: 2, 200: 4}, margin=64, tail=32)
# By width, encoder layers and decoder layers. benchmarks/transcription/padding.py measures them.
_MEASURED = {
    (384, 4, 4): Grouping({175: 7}),
    (512, 6, 6): Grouping({0: 2, 75: 4, 140: 6, 200: 8, 350: 10}),
    (768, 12, 12): Grouping({60: 2, 110: 4, 175: 6}, tail=32),
    (1280, 32, 4): Grouping({60: 2, 110: 4, 300: 6}, margin=64, tail=32),
}


def grouping_for(shape: Shape) -> Grouping:
    """The grouping that was measured for a model of this shape, else the careful one."""
    return _MEASURED.get((shape.width, shape.encoder_layers, shape.decoder_layers), CAREFUL)


def sound_positions(features: Tensor) -> list[int]:
    """For each log-mel window `[windows, mel_bins, frames]`, the positions before its frames stop changing."""
    changing = (features - features[:, :, -1:]).abs_().amax(1) != 0
    frames = (changing * torch.arange(1, features.shape[2] + 1, device=features.device)).amax(1)
    return [(count + 1) // 2 for count in frames.tolist()]
