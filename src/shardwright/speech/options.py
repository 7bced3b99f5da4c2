"""The keywords of the engine: those that load a model, and those that transcribe."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypedDict

from shardwright.common.options import check_options, declared, option
from shardwright.common.validation import require_number
from shardwright.errors import OptionError

if TYPE_CHECKING:
    from torch import device as Device, dtype as DType
else:
    Device = DType = object  # The command's help reads the annotations, and must not wait for torch.

WhisperTask = Literal["transcribe", "translate"]
Mode = Literal["lanes", "sequential", "chunked"]

MAX_HYPOTHESES = 64
MAX_SPEAKERS = 200
GROUP_SIZES = (16, 32, 64, 128)
_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True, kw_only=True)
class RecordingFields:
    """The part of `TranscribeOptions` that says what is heard, and what text is wanted."""

    multilingual: bool = option(False, "Detect the language of each stretch of speech.")
    task: WhisperTask | None = option(
        None, "translate gives English. Default: transcribe, unless the model was tuned to translate."
    )
    initial_prompt: str | None = option(None, "Text that the model reads first, for names, spelling and style.")
    carry_initial_prompt: bool = option(False, "Give the initial prompt to every window.")
    hotwords: str | None = option(None, "Names and terms to spell as given, with commas between them.")
    prefix: str | None = option(None, "The first words that are said. The transcript starts with them, as given.")
    word_timestamps: bool = option(False, "Time each word.")
    timestamps: bool | None = option(
        None, "Have the model time its segments. Default: on, unless it was tuned without timestamps."
    )
    clip_timestamps: Sequence[float] = option(
        (), "Transcribe only these parts, given in seconds: start,end,...", high=1e9, example=(30, 90)
    )
    channels: Literal["mix", "split"] = option("mix", "Mix the channels, or transcribe each alone and label its text.")
    track: int | None = option(None, "Which sound track, from 0. Default: the one that the file flags as its default.")
    sample_rate: int = option(16000, "The rate of an array or, with --live, of raw 16-bit mono input.", checked=False)
    allow_damage: bool = option(False, "Go on past a damaged stretch, with a warning.")
    vad_filter: bool | None = option(
        None, "Skip all sound in which no voice is detected. Default: the model checks such sound if it is loud."
    )
    energy_gate: bool = option(True, "Skip silence, so that the model invents no text for it.")
    mode: Mode | None = option(
        None,
        "Decode a long recording's windows in order (sequential), each alone (chunked), or in several ordered runs "
        "at once (lanes). Default: lanes for a Whisper that writes timestamps, else chunked.",
    )
    condition_on_previous_text: bool = option(True, "Give the model the text of the window before as a prompt.")


@dataclass(frozen=True, kw_only=True)
class SearchFields:
    """The part of `TranscribeOptions` that steers the search for a window's tokens."""

    beam_size: int = option(1, "The number of beams. 1 is greedy search.", low=1, high=MAX_HYPOTHESES)
    patience: float = option(
        1.0, "End beam search once this many texts for each beam are finished.", high=MAX_HYPOTHESES
    )
    length_penalty: float | None = option(
        None, "Rank by log-probability / ((5 + length) / 6)^X. Default: by its mean.", high=10
    )
    temperature: float | Sequence[float] = option(
        (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), "The temperature of each attempt at a window.", high=100
    )
    best_of: int = option(1, "Samples drawn at a temperature above 0.", low=1, high=MAX_HYPOTHESES)
    seed: int = option(0, "Seed for sampling.")
    compression_ratio_threshold: float | None = option(2.4, "Retry a window whose text compresses more than this.")
    logprob_threshold: float | None = option(
        -1.0, "Retry a window whose mean log-probability is below this.", low=-math.inf, high=0
    )
    no_speech_threshold: float | None = option(
        0.6, "Skip an unlikely window if its no-speech probability is above this.", high=1
    )
    max_initial_timestamp: float | None = option(1.0, "The latest second at which a window's text starts.", high=30)
    suppress_tokens: Sequence[int] = option(
        (-1,),
        "Token ids never to write. Default: -1, the model's list of non-speech symbols.",
        low=-1,
        example=(-1, 13),
    )
    suppress_blank: bool = option(True, "Forbid a window's text to start with a space alone, or to be empty.")
    repetition_penalty: float = option(1.0, "Above 1, make a window's earlier tokens less likely.", low=0.01, high=100)
    no_repeat_ngram_size: int = option(0, "Never repeat a run of this many tokens in a window. 0 is off.")
    max_new_tokens: int | None = option(None, "The most tokens for a window. Default: 224.", low=1)
    check_every: int | None = option(
        None, "Steps between checks for the end of a search. Default: 1 on a CPU, 8 on a GPU.", low=1
    )


@dataclass(frozen=True, kw_only=True)
class SpeakerFields:
    """The part of `TranscribeOptions` that finds who speaks."""

    diarize: bool = option(False, "Label the text with its speakers. It turns word timestamps on.")
    num_speakers: int | None = option(None, "How many people speak. Default: find out.", low=1, high=MAX_SPEAKERS)
    min_speakers: int | None = option(None, "The fewest speakers to find.", low=1, high=MAX_SPEAKERS)
    max_speakers: int | None = option(None, "The most speakers to find.", low=1, high=MAX_SPEAKERS)
    speaker_model: str | os.PathLike[str] | None = option(
        None,
        "The model that tells voices apart: an .onnx file, its folder, or OWNER/REPO/FILE.onnx on the hub.",
        checked=False,
    )

    @property
    def speaker_range(self) -> tuple[int, int]:
        """The fewest and the most speakers."""
        return self.num_speakers or self.min_speakers or 1, self.num_speakers or self.max_speakers or MAX_SPEAKERS

    def _check_speakers(self) -> None:
        given = [name for name in declared(SpeakerFields) if name != "diarize" and getattr(self, name) is not None]
        if given and not self.diarize:
            raise OptionError(f"{given[0]} applies only when speakers are labelled. Add diarize=True (--diarize).")
        if not isinstance(self.speaker_model, str | os.PathLike | None):
            raise OptionError(f"speaker_model must be a path or a name on the hub, not {self.speaker_model!r}.")
        counts = {
            name: getattr(self, name) for name in ("min_speakers", "num_speakers", "max_speakers") if name in given
        }
        for (low, fewer), (high, more) in itertools.pairwise(counts.items()):
            if fewer > more:
                raise OptionError(f"{low}={fewer} conflicts with {high}={more}, which is less.")


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions(SpeakerFields, SearchFields, RecordingFields):
    """How recordings become text. docs/speech/transcribing.md describes each field."""

    @property
    def detects_voice(self) -> bool:
        """Whether the voice detector runs."""
        return self.energy_gate if self.vad_filter is None else self.vad_filter

    @property
    def temperatures(self) -> Sequence[float]:
        """The temperature of each attempt at a window."""
        return self.temperature if isinstance(self.temperature, Sequence) else (self.temperature,)

    def __post_init__(self) -> None:
        check_options(self)
        self._check_speakers()
        if self.diarize:
            object.__setattr__(self, "word_timestamps", True)
        require_number("patience", self.patience, 1 / self.beam_size, MAX_HYPOTHESES)
        if not self.temperatures:
            raise OptionError("temperature is an empty list. Use a number, or one for each attempt, such as (0, 0.5).")
        if any(earlier > later for earlier, later in itertools.pairwise(self.clip_timestamps)):
            raise OptionError(f"clip_timestamps must rise (start, end, start, ...), not {list(self.clip_timestamps)}.")
        if self.beam_size > 1 and 0 not in self.temperatures:
            raise OptionError(
                f"beam_size={self.beam_size} applies at temperature 0, but temperature is {self.temperature}. "
                "Use temperature=0, or best_of to sample several times."
            )
        if self.patience != 1 and self.beam_size == 1:
            raise OptionError(f"patience={self.patience} applies to beam search, but beam_size is 1. Use beam_size=5.")
        if self.prefix and self.channels == "split":
            raise OptionError("prefix starts one text, and channels='split' gives several. Leave one of them out.")
        if self.carry_initial_prompt and not self.initial_prompt:
            raise OptionError("carry_initial_prompt repeats initial_prompt, but there is none. Give one.")


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """How the engine holds and runs a model. An export fixes the quantisation, and gives `dtype` its default."""

    device: str | Device | None = option(None, "cpu, cuda or cuda:N. Default: the GPU if there is one.", checked=False)
    encoder_device: str | Device | None = option(None, "Run the encoder on another device.", checked=False)
    dtype: str | DType | None = option(
        None, "Default: fp16 on a GPU, bf16 on a processor that has it, else fp32.", choices=(*_DTYPE_NAMES.values(),)
    )
    quantize: str | None = option(
        None,
        "Smaller, faster and lossy weights. auto is int8 on a CPU, without dtype.",
        choices=("auto", "int8", "int4"),
    )
    quantize_scope: str | None = option(
        None, "What is quantised. Default: all for int8, decoder for int4.", choices=("decoder", "all")
    )
    group_size: int | None = option(None, "The int4 weights that share a scale. Default: 32.", choices=GROUP_SIZES)
    merge_padding: bool | None = option(
        None,
        "Merge a short window's padding, which is faster and lossy. Default: on for a quantised Whisper up to small.",
    )
    compile: bool | None = option(None, "Use our own kernels. Default: on for a CPU that they support, off on a GPU.")
    cuda_graphs: bool = option(True, "On a GPU, replay each step as a CUDA graph.")
    tp: int | None = option(
        None, "Under torchrun, the number of ranks that split each layer. Default: all of them.", low=1
    )
    attention_slice: int | None = option(
        None, "Save memory by computing attention for this many positions at a time.", low=1
    )
    vocabulary_slice: int | None = option(
        None, "Save memory by computing the logits of this many tokens at a time.", low=1
    )
    revision: str | None = option(None, "The branch, tag or commit of a hub model. Default: main.")
    subfolder: str | None = option(None, "The folder that holds the model, within the named repository or folder.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _DTYPE_NAMES.get(str(self.dtype).removeprefix("torch."), self.dtype))
        check_options(self)
        if self.group_size is not None and self.quantize != "int4":
            raise OptionError(
                f"group_size={self.group_size} conflicts with quantize={self.quantize!r}: only int4 has groups. "
                "Use quantize='int4', or leave group_size out."
            )
        if self.quantize_scope is not None and self.quantize is None:
            raise OptionError(
                f"quantize_scope={self.quantize_scope!r} conflicts with quantize=None. "
                "Use quantize='int8' or 'int4', or leave quantize_scope out."
            )


class DeviceKeywords(TypedDict, total=False):
    """The keywords of `from_pretrained` that its signature does not name."""

    encoder_device: str | Device | None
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
    """The keywords of the engine's constructor."""

    device: str | Device | None
    dtype: str | DType | None
    quantize: str | None
    compile: bool | None


class _TextKeywords(TypedDict, total=False):
    task: WhisperTask | None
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
    """The keywords of `generate`, which concern one window."""

    timestamps: bool | None
    max_initial_timestamp: float | None


class StreamKeywords(_TextKeywords, total=False):
    """The keywords of `stream`."""

    carry_initial_prompt: bool
    condition_on_previous_text: bool
    compression_ratio_threshold: float | None
    energy_gate: bool
    vad_filter: bool | None
    multilingual: bool
    sample_rate: int


class SoundKeywords(TypedDict, total=False):
    """The keywords of `align`."""

    track: int | None
    sample_rate: int
    allow_damage: bool


class TranscribeKeywords(SearchKeywords, StreamKeywords, total=False):
    """The keywords of `transcribe`, `transcribe_many` and `segments`."""

    prefix: str | None
    mode: Mode | None
    word_timestamps: bool
    logprob_threshold: float | None
    no_speech_threshold: float | None
    clip_timestamps: Sequence[float]
    channels: Literal["mix", "split"]
    track: int | None
    allow_damage: bool
    diarize: bool
    num_speakers: int | None
    min_speakers: int | None
    max_speakers: int | None
    speaker_model: str | os.PathLike[str] | None
