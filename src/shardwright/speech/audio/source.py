"""What can be read, what is asked of it, and what comes back."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from shardwright.speech.notice import Notice

if TYPE_CHECKING:
    import torch

SAMPLE_RATE = 16_000
UNSCALED = 100  # Floats this large are integers that were cast without scaling.

AudioFile: TypeAlias = "str | os.PathLike[str] | BinaryIO"
AudioSource: TypeAlias = "str | os.PathLike[str] | BinaryIO | np.ndarray | torch.Tensor"


class ReadOptions(NamedTuple):
    """How to read a source. Damage counts only between `offset` and `end`, in seconds."""

    offset: float = 0.0
    track: int | None = None
    allow_damage: bool = False
    block_samples: int = SAMPLE_RATE
    end: float = math.inf
    raw_rate: int | None = None  # The file is 16-bit mono samples at this rate, with no header.
    on_notice: Callable[[Notice], None] | None = None  # Without it, notices are logged.


class AudioBlock(NamedTuple):
    """Float32 [samples, channels] at 16 kHz, with FFmpeg's name for the channels' layout where there is one."""

    samples: np.ndarray
    layout: str = ""


def is_file(source: AudioSource) -> TypeGuard[AudioFile]:
    """Whether `source` is a path or a file object."""
    return isinstance(source, str | os.PathLike) or hasattr(source, "read")


def source_name(source: AudioSource) -> str:
    """What messages call `source`."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if hasattr(source, "read"):
        name = getattr(source, "name", None)
        return name if isinstance(name, str) else "the file object"
    return "the array"
