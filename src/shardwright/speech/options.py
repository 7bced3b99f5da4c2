"""The keywords of `transcribe`, `transcribe_many` and `generate`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypedDict

from shardwright.common.validation import require_choice, require_count, require_number
from shardwright.errors import OptionError

if TYPE_CHECKING:
    import torch

WhisperTask = Literal["transcribe", "translate"]

MAX_HYPOTHESES = 64


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions:
    """How recordings become text. docs/transcribing.md describes each field."""

    task: WhisperTask | None = None
    initial_prompt: str | None = None
    hotwords: str | None = None

    beam_size: int = 1
    patience: float = 1.0
    length_penalty: float | None = None
    temperature: float | Sequence[float] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    best_of: int = 1
    seed: int = 0
    max_new_tokens: int | None = None
    check_every: int | None = None

    suppress_tokens: Sequence[int] = (-1,)
    suppress_blank: bool = True
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    timestamps: bool | None = None
    max_initial_timestamp: float | None = 1.0

    mode: Literal["sequential", "chunked"] | None = None
    word_timestamps: bool = False
    carry_initial_prompt: bool = False
    condition_on_previous_text: bool = True
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    energy_gate: bool = True
    vad_filter: bool | None = None
    multilingual: bool = False
    clip_timestamps: Sequence[float] = ()

    channels: Literal["mix", "split"] = "mix"
    track: int | None = None
    sample_rate: int = 16000
    allow_damage: bool = False

    @property
    def detects_voice(self) -> bool:
        """Whether the voice detector runs."""
        return self.energy_gate if self.vad_filter is None else self.vad_filter

    @property
    def temperatures(self) -> Sequence[float]:
        """The temperature of each attempt at a window."""
        return self.temperature if isinstance(self.temperature, Sequence) else (self.temperature,)

    def __post_init__(self) -> None:
        require_choice("task", self.task, ("transcribe", "translate", None))
        require_choice("mode", self.mode, ("sequential", "chunked", None))
        require_choice("channels", self.channels, ("mix", "split"))
        for name in ("timestamps", "vad_filter"):
            require_choice(name, getattr(self, name), (True, False, None))
        for field in dataclasses.fields(self):
            if isinstance(field.default, bool):
                require_choice(field.name, getattr(self, field.name), (True, False))
        for name in ("initial_prompt", "hotwords"):
            if not isinstance(getattr(self, name), str | None):
                raise OptionError(f"{name} must be text, not {getattr(self, name)!r}.")
        if self.track is not None:
            require_count("track", self.track, 0)
        for name, least in (("beam_size", 1), ("best_of", 1), ("seed", 0), ("no_repeat_ngram_size", 0)):
            require_count(name, getattr(self, name), least)
        for name in ("max_new_tokens", "check_every"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name in ("beam_size", "best_of"):
            require_number(name, getattr(self, name), 1, MAX_HYPOTHESES)
        require_number("patience", self.patience, 1 / self.beam_size, MAX_HYPOTHESES)
        require_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        for name, low, high in (
            ("length_penalty", 0, 10),
            ("max_initial_timestamp", 0, 30),
            ("compression_ratio_threshold", 0, math.inf),
            ("logprob_threshold", -math.inf, 0),
            ("no_speech_threshold", 0, 1),
        ):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), low, high)
        self._check_lists()
        self._check_conflicts()

    def _check_lists(self) -> None:
        for name, example in (("suppress_tokens", "[-1, 13]"), ("clip_timestamps", "[30, 90]")):
            if isinstance(getattr(self, name), str) or not isinstance(getattr(self, name), Sequence):
                raise OptionError(f"{name} must be a list of numbers, such as {example}, not {getattr(self, name)!r}.")
        for token in self.suppress_tokens:
            require_count("Each of suppress_tokens", token, -1)
        if not self.temperatures:
            raise OptionError("temperature is an empty list. Use a number, or one for each attempt, such as (0, 0.5).")
        for temperature in self.temperatures:
            require_number("temperature", temperature, 0, 100)
        for seconds in self.clip_timestamps:
            require_number("Each of clip_timestamps", seconds, 0, 1e9)
        if any(earlier > later for earlier, later in itertools.pairwise(self.clip_timestamps)):
            raise OptionError(f"clip_timestamps must rise (start, end, start, ...), not {list(self.clip_timestamps)}.")

    def _check_conflicts(self) -> None:
        if self.beam_size > 1 and 0 not in self.temperatures:
            raise OptionError(
                f"beam_size={self.beam_size} applies at temperature 0, but temperature is {self.temperature}. "
                "Use temperature=0, or best_of to sample several times."
            )
        if self.patience != 1 and self.beam_size == 1:
            raise OptionError(f"patience={self.patience} applies to beam search, but beam_size is 1. Use beam_size=5.")
        if self.carry_initial_prompt and not self.initial_prompt:
            raise OptionError("carry_initial_prompt repeats initial_prompt, but there is none. Give one.")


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
