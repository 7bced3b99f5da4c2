"""Models' short names, and the keywords of `transcribe`, `transcribe_many` and `generate`."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Literal, TypeVar

from shardwright.config import require_choice, require_count
from shardwright.errors import OptionError

T = TypeVar("T")
WhisperTask = Literal["transcribe", "translate"]

MAX_HYPOTHESES = 64
DEFAULT_MODEL = "openai/whisper-large-v3-turbo"

_SHORT_NAMES = {
    **{size + suffix: size + suffix for size in ("tiny", "base", "small", "medium") for suffix in ("", ".en")},
    **{name: name for name in ("large-v2", "large-v3", "large-v3-turbo")},
    **{"large-v1": "large", "large": "large-v3", "turbo": "large-v3-turbo"},
}


def full_model_name(name: str | Path) -> str | Path:
    """The hub name for one of openai-whisper's short names, such as "small", unless a model's folder has that name."""
    if isinstance(name, str) and name in _SHORT_NAMES and not Path(name, "config.json").exists():
        return f"openai/whisper-{_SHORT_NAMES[name]}"
    return name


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


def from_keywords(kind: type[T], keywords: Mapping[str, object], known: Sequence[str] | None = None) -> T:
    """Build a dataclass from a caller's keywords, refusing any but the `known` ones: by default, its fields."""
    known = known or [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in keywords.keys() - set(known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
        raise OptionError(f"There is no option {name!r} here. {hint}")
    return kind(**keywords)


def require_number(name: str, value: object, low: float, high: float) -> None:
    """Refuse all but a number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
