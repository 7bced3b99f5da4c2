"""What `transcribe` gives, with faster-whisper's fields in its order. Programs change them, so none is frozen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardwright.faster_whisper.vad import VadOptions


@dataclass
class _Fields:
    def _asdict(self) -> dict[str, Any]:
        """These were once named tuples, and programs still call this."""
        return asdict(self)


@dataclass
class Word(_Fields):
    """A word, with the fields of `shardwright.Word`."""

    start: float
    end: float
    word: str
    probability: float


@dataclass
class Segment(_Fields):
    """A segment, with the fields of `shardwright.Segment`. Its `id` counts from 1."""

    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] | None
    temperature: float | None


@dataclass
class TranscriptionOptions:
    """The arguments of `transcribe` that steer the decoding."""

    beam_size: int
    best_of: int
    patience: float
    length_penalty: float
    repetition_penalty: float
    no_repeat_ngram_size: int
    log_prob_threshold: float | None
    no_speech_threshold: float | None
    compression_ratio_threshold: float | None
    condition_on_previous_text: bool
    prompt_reset_on_temperature: float
    temperatures: list[float]
    initial_prompt: str | Iterable[int] | None
    prefix: str | None
    suppress_blank: bool
    suppress_tokens: Sequence[int] | None
    without_timestamps: bool
    max_initial_timestamp: float
    word_timestamps: bool
    prepend_punctuations: str
    append_punctuations: str
    multilingual: bool
    max_new_tokens: int | None
    clip_timestamps: str | Sequence[float] | Sequence[Mapping[str, Any]] | None
    hallucination_silence_threshold: float | None
    hotwords: str | None


@dataclass
class TranscriptionInfo:
    """What is known before the first segment.

    Attributes:
        language: Its code.
        language_probability: 1 unless it was detected.
        duration: The length of the recording, in seconds.
        duration_after_vad: The length of what the voice filter left.
        all_language_probs: If the language was detected, each code and its probability, the likeliest first.
        transcription_options: What the call asked for.
        vad_options: Those of the voice filter, if it ran.
    """

    language: str
    language_probability: float
    duration: float
    duration_after_vad: float
    all_language_probs: list[tuple[str, float]] | None
    transcription_options: TranscriptionOptions
    vad_options: VadOptions | None
