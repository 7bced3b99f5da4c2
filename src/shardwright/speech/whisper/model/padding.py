"""How the engine merges each size of Whisper's padding, and the encoder's result then."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from shardwright.common.merged_padding import Grouping
from shardwright.speech.whisper.model.shape import Shape


@dataclass(frozen=True)
class Encoded:
    """One window after the encoder.

    Attributes:
        states: `[n, width]`.
        sizes: int64 `[n]`: how many of the window's positions each state stands for. None if nothing was merged.
    """

    states: Tensor
    sizes: Tensor | None = None

    def unmerge(self, values: Tensor, dim: int) -> Tensor:
        """`values`, which have an entry for each state along `dim`, with one for each of the window's positions."""
        return values if self.sizes is None else values.repeat_interleave(self.sizes, dim)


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


def merges_by_default(shape: Shape) -> bool:
    """Whether merging is about as harmless as int8. For large-v3-turbo no grouping is, and medium is not measured."""
    return shape.encoder_layers <= 12
