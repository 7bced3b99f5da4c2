"""The parts of a Whisper checkpoint that the jobs read through `transformers`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from shardwright.errors import ModelError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.whisper.model.features import HOP

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The encoder's second convolution has a stride of 2.
POSITIONS_PER_SECOND = SAMPLE_RATE // HOP // 2


def load_part(kind: Any, name: str, **keywords: object) -> Any:
    """`kind.from_pretrained(name)`, with an error that a user can act on."""
    try:
        return kind.from_pretrained(name, **keywords)
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(f"Cannot read the {kind.__name__} of {name}: {str(error).splitlines()[0]}") from None


def window_frames(config: PreTrainedConfig) -> int:
    """The log-mel frames that the encoder takes."""
    return 2 * config.max_source_positions


def window_seconds(config: PreTrainedConfig) -> float:
    """The longest clip that the encoder takes."""
    return config.max_source_positions / POSITIONS_PER_SECOND
