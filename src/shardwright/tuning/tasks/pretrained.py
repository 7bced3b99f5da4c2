"""The parts of a Whisper checkpoint that a run reads or copies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from shardwright.errors import ModelError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.whisper.model.features import HOP
from shardwright.store.model_folder import GENERATION, NORMALIZER, PROCESSOR_FILES, TOKENIZER_FILES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SPELLING_FILES = (*TOKENIZER_FILES, NORMALIZER)
# All that a saved Whisper has beside its weights and its config.
SIDE_FILES = (GENERATION, *PROCESSOR_FILES, *SPELLING_FILES)
# The encoder's second convolution has a stride of 2.
POSITIONS_PER_SECOND = SAMPLE_RATE // HOP // 2


def load_part(kind: Any, name: str, **keywords: object) -> Any:
    """Call `kind.from_pretrained(name)`, and turn a failure into an error that a user can act on."""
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
