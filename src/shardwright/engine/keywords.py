"""The engine's keywords, for type checkers. `TranscribeOptions` and `RuntimeOptions` hold their defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    import torch


class DeviceKeywords(TypedDict, total=False):
    """Those of `from_pretrained` that it does not name."""

    encoder_device: str | torch.device | None
    quantize_scope: str | None
    group_size: int | None
    merge_padding: bool | None
    cuda_graphs: bool
    tp: int | None
    attention_slice: int | None
    vocabulary_slice: int | None
    trust_compiled: bool
    revision: str | None
    subfolder: str | None


class RuntimeKeywords(DeviceKeywords, total=False):
    """Those of `WhisperEngine` itself."""

    device: str | torch.device | None
    dtype: str | torch.dtype | None
    quantize: str | None
    compile: bool | None


class _TextKeywords(TypedDict, total=False):
    task: Literal["transcribe", "translate"] | None
    initial_prompt: str | None
    hotwords: str | None
    beam_size: int
    patience: float
    length_penalty: float | None
    temperature: float | Sequence[float]
    best_of: int
    seed: int
    max_new_tokens: int | None
    check_every: int | None
    suppress_tokens: Sequence[int]
    suppress_blank: bool
    repetition_penalty: float
    no_repeat_ngram_size: int


class SearchKeywords(_TextKeywords, total=False):
    """Those of `generate`, which concern one window."""

    timestamps: bool | None
    max_initial_timestamp: float | None


class StreamKeywords(_TextKeywords, total=False):
    """Those of `stream`."""

    carry_initial_prompt: bool
    condition_on_previous_text: bool
    compression_ratio_threshold: float | None
    energy_gate: bool
    vad_filter: bool | None
    multilingual: bool
    sample_rate: int


class TranscribeKeywords(SearchKeywords, StreamKeywords, total=False):
    """Those of `transcribe`, `transcribe_many` and `segments`."""

    mode: Literal["sequential", "chunked"] | None
    word_timestamps: bool
    logprob_threshold: float | None
    no_speech_threshold: float | None
    clip_timestamps: Sequence[float]
    channels: Literal["mix", "split"]
    track: int | None
    allow_damage: bool
