"""`WhisperModel` and `BatchedInferencePipeline`, with faster-whisper's arguments, order and defaults."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import os
import shutil
import tempfile
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import tokenizers

from shardwright.common.cpu import use_threads
from shardwright.common.validation import require_count
from shardwright.errors import OptionError
from shardwright.faster_whisper import client, clips
from shardwright.faster_whisper.audio import decode_audio, pad_or_trim
from shardwright.faster_whisper.context import FasterWhisperContext, window_samples
from shardwright.faster_whisper.devices import compute_type_of, refuse_ctranslate2_keywords, runtime_options
from shardwright.faster_whisper.family import FasterWhisper
from shardwright.faster_whisper.feature_extractor import FeatureExtractor
from shardwright.faster_whisper.results import Segment, TranscriptionInfo, TranscriptionOptions, Word
from shardwright.faster_whisper.splice import Splice
from shardwright.faster_whisper.tokenizer import Tokenizer
from shardwright.faster_whisper.utils import download_model, format_timestamp, get_logger
from shardwright.faster_whisper.vad import VadOptions, VadParameters, as_options, get_speech_timestamps, pack
from shardwright.speech.audio import SAMPLE_RATE, AudioSource
from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.model import Probabilities
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.model.conversion import ConvertedFiles
from shardwright.speech.whisper.model.features import HOP
from shardwright.speech.whisper.model.tokenizer_folder import find_tokenizer, tokenizer_reader
from shardwright.store.ctranslate2 import Variables
from shardwright.store.model_folder import CONVERTED, is_conversion

__all__ = [
    "BatchedInferencePipeline",
    "Segment",
    "TranscriptionInfo",
    "TranscriptionOptions",
    "VadOptions",
    "WhisperModel",
    "Word",
]

_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_SHARED_WINDOWS = 8  # Threads share a batch of this size even if the program asks for one worker.
_BATCHED_SILENCE_MS = 160
# faster-whisper's pipeline takes these arguments and does not use them. It acts as if they had these values.
_FIXED_IN_BATCHES = {
    "compression_ratio_threshold": None,
    "log_prob_threshold": None,
    "no_speech_threshold": None,
    "condition_on_previous_text": False,
    "prompt_reset_on_temperature": 0.5,
    "prefix": None,
    "max_initial_timestamp": 1.0,
    "hallucination_silence_threshold": None,
}

Transcription = tuple[Generator[Segment, None, None], TranscriptionInfo]


class WhisperModel:
    """A Whisper model that any number of threads may use at once.

    Args:
        model_size_or_path: One of `available_models`, a hub name, or the folder of any Whisper that the engine loads.
        device: "cpu", "cuda", or "auto" for the GPU if there is one.
        device_index: Which GPU. Of several, the first is used.
        compute_type: Such as "int8" or "float16".
        cpu_threads: For the whole process. 0 leaves torch's setting.
        num_workers: At least so many threads' windows are decoded together.
        download_root: In place of the hub's own cache.
        local_files_only: Use what was fetched before, and never ask the hub.
        files: A model's files by name, as bytes or file objects. They take the place of `model_size_or_path`.
        revision: A hub model's branch, tag or commit.
        use_auth_token: The hub's token, or True for the stored one.
        model_kwargs: CTranslate2's own.

    Attributes:
        model: Facts of the model, which programs read from CTranslate2's object.
        feature_extractor: Makes its input, and has the sizes of that.
    """

    input_stride = 2
    num_samples_per_token = input_stride * HOP
    frames_per_second = SAMPLE_RATE // HOP
    tokens_per_second = SAMPLE_RATE // num_samples_per_token
    time_precision = 1 / tokens_per_second

    def __init__(
        self,
        model_size_or_path: str | os.PathLike[str],
        device: str = "auto",
        device_index: int | Sequence[int] = 0,
        compute_type: str | Mapping[str, str] = "default",
        cpu_threads: int = 0,
        num_workers: int = 1,
        download_root: str | None = None,
        local_files_only: bool = False,
        files: Mapping[str, bytes | BinaryIO] | None = None,
        revision: str | None = None,
        use_auth_token: str | bool | None = None,
        **model_kwargs: object,
    ) -> None:
        refuse_ctranslate2_keywords(model_kwargs)
        cpu_threads = _plain(cpu_threads)
        num_workers = _plain(num_workers)
        require_count("cpu_threads", cpu_threads, 0)
        require_count("num_workers", num_workers, 0)
        runtime_options(device, device_index, compute_type)  # A mistake is refused before a model is fetched.
        source = os.fspath(model_size_or_path)
        if files:
            source = self._unpack(files)
        elif not os.path.isdir(source):
            source = download_model(source, None, local_files_only, download_root, revision, use_auth_token)
        folder = Path(source)
        saved_as_int8 = is_conversion(folder) and Variables(folder / CONVERTED).has_int8
        use_threads(cpu_threads)
        whisper = FasterWhisper.load(folder, runtime_options(device, device_index, compute_type, saved_as_int8))
        runtime = whisper.runtime
        self._whisper = whisper
        self._assets = whisper.assets
        self._workers = num_workers
        self._engine = SpeechEngine(whisper, batch_size=max(num_workers, _SHARED_WINDOWS))
        self.logger = get_logger()
        self.model = SimpleNamespace(
            is_multilingual=self._assets.vocabulary.multilingual,
            n_mels=runtime.shape.mel_bins,
            device=runtime.device.type,
            device_index=[runtime.device.index or 0],
            compute_type=compute_type_of(runtime.options),
            num_languages=len(self._assets.vocabulary.languages),
            num_workers=num_workers,
        )
        seconds = 2 * runtime.shape.audio_positions * HOP // SAMPLE_RATE
        self.feature_extractor = FeatureExtractor(runtime.shape.mel_bins, chunk_length=seconds)
        self.max_length = runtime.shape.text_positions

    def _unpack(self, files: Mapping[str, bytes | BinaryIO]) -> str:
        """Write `files` to a folder that lasts as long as the model, whose tokenizer is read only when needed."""
        self._unpacked = tempfile.TemporaryDirectory()
        for name, content in files.items():
            with Path(self._unpacked.name, Path(name).name).open("wb") as file:
                shutil.copyfileobj(content if hasattr(content, "read") else io.BytesIO(content), file)
        return self._unpacked.name

    @property
    def supported_languages(self) -> list[str]:
        """The codes that `language` may be."""
        return list(self._assets.vocabulary.languages) if self.model.is_multilingual else ["en"]

    @functools.cached_property
    def hf_tokenizer(self) -> tokenizers.Tokenizer:
        """The model's tokenizer, as for finding the ids to give `suppress_tokens`."""
        assert self._whisper.runtime.files is not None
        folder = find_tokenizer(self._whisper.runtime.files, self._assets.config, self._assets.generation)
        return tokenizers.Tokenizer.from_str(json.dumps(tokenizer_reader(folder)()))

    def transcribe(
        self,
        audio: AudioSource,
        language: str | None = None,
        task: str = "transcribe",
        log_progress: bool = False,
        beam_size: int = 5,
        best_of: int = 5,
        patience: float = 1,
        length_penalty: float = 1,
        repetition_penalty: float = 1,
        no_repeat_ngram_size: int = 0,
        temperature: float | Sequence[float] = _TEMPERATURES,
        compression_ratio_threshold: float | None = 2.4,
        log_prob_threshold: float | None = -1.0,
        no_speech_threshold: float | None = 0.6,
        condition_on_previous_text: bool = True,
        prompt_reset_on_temperature: float = 0.5,
        initial_prompt: str | Iterable[int] | None = None,
        prefix: str | None = None,
        suppress_blank: bool = True,
        suppress_tokens: Sequence[int] | None = (-1,),
        without_timestamps: bool = False,
        max_initial_timestamp: float = 1.0,
        word_timestamps: bool = False,
        prepend_punctuations: str = WhisperContext.opening_marks,
        append_punctuations: str = WhisperContext.closing_marks,
        multilingual: bool = False,
        vad_filter: bool = False,
        vad_parameters: VadParameters = None,
        max_new_tokens: int | None = None,
        chunk_length: int | None = None,
        clip_timestamps: str | Sequence[float] = "0",
        hallucination_silence_threshold: float | None = None,
        hotwords: str | None = None,
        language_detection_threshold: float | None = 0.5,
        language_detection_segments: int = 1,
    ) -> Transcription:
        """Read `audio` and find its language now, and decode it window after window as the segments are asked for.

        The arguments mean what they do in faster-whisper. docs/speech/faster-whisper.md says what differs.
        """
        given = _Arguments.of(locals())
        edges = clips.edges_of(clip_timestamps)
        window_size = window_samples(chunk_length, self.feature_extractor.chunk_length)
        filters = vad_filter and isinstance(clip_timestamps, str) and clip_timestamps == "0"
        vad = as_options(vad_parameters) if filters else None
        samples = decode_audio(audio)
        spans = get_speech_timestamps(samples, vad) if vad else None
        if edges != sorted(edges):  # The engine reads a recording once, from its start.
            spans = clips.spans_of(clips.as_clips(edges), len(samples))
            edges = clips.edges_between([[span] for span in spans])
        return self._start(given, self._context(given, edges, window_size, batched=False), Splice(samples, spans), vad)

    def detect_language(
        self,
        audio: AudioSource | None = None,
        features: np.ndarray | None = None,
        vad_filter: bool = False,
        vad_parameters: VadParameters = None,
        language_detection_segments: int = 1,
        language_detection_threshold: float = 0.5,
    ) -> tuple[str, float, list[tuple[str, float]]]:
        """The language of `audio`, its probability, and every code with its probability, the likeliest first.

        Up to `language_detection_segments` windows are heard, until one passes `language_detection_threshold`.
        """
        if audio is not None:
            samples = decode_audio(audio)
            spans = get_speech_timestamps(samples, as_options(vad_parameters)) if vad_filter else None
            speech = Splice(samples, spans).samples
        elif features is not None and features.ndim == 2 and len(features) == self.model.n_mels and features.size:
            speech = features
        else:
            raise OptionError(f"detect_language needs audio, or features of the shape [{self.model.n_mels}, frames].")
        ranked = _ranked(self._detect(speech, language_detection_segments, language_detection_threshold))
        return *ranked[0], ranked

    def _detect(self, sound: np.ndarray, count: int, threshold: float | None) -> Probabilities:
        """Find the language in the first `count` windows of `sound`, which is samples or features."""
        require_count("language_detection_segments", _plain(count))
        if not self.model.is_multilingual:
            return {"en": 1.0}
        context = self._whisper.context({})
        sound = sound if sound.size else np.zeros(SAMPLE_RATE, np.float32)
        size = context.window_size if sound.ndim == 1 else context.window_size // HOP
        parts = [sound[..., start : start + size] for start in range(0, sound.shape[-1], size)[:count]]
        if sound.ndim == 1:
            windows = (self._whisper.detect_language(context, part) for part in parts)
        else:
            windows = (client.language_of_features(context, pad_or_trim(part, size)) for part in parts)
        return client.detect(self._engine, windows, threshold or 0)

    @functools.cached_property
    def _non_speech(self) -> Sequence[int]:
        """The model's own list. Tuning often empties that, and faster-whisper still bans the signs in a conversion."""
        listed = self._assets.vocabulary.non_speech
        if listed or not isinstance(self._whisper.runtime.files, ConvertedFiles):
            return listed
        return Tokenizer(self.hf_tokenizer, multilingual=False).non_speech_tokens

    def _context(
        self, given: _Arguments, edges: Sequence[float], window_size: int, batched: bool
    ) -> FasterWhisperContext:
        return FasterWhisperContext(
            self._whisper.runtime,
            self._assets,
            given.options,
            task=given.task,
            clips=edges,
            window_size=window_size,
            batched=batched,
            non_speech=lambda: self._non_speech,
        )

    def _language(self, given: str | None) -> str | None:
        if self.model.is_multilingual:
            return None if given in (None, "auto") else self._assets.vocabulary.language(given)
        if given not in (None, "en"):
            self.logger.warning("This model knows only English, so language=%r is taken as 'en'.", given)
        return "en"

    def _start(
        self, given: _Arguments, context: FasterWhisperContext, splice: Splice, vad: VadOptions | None
    ) -> Transcription:
        language = self._language(given.language)
        kept = len(splice.samples) / SAMPLE_RATE
        context.duration = kept
        self.logger.info("Transcribing %s of %s.", format_timestamp(kept), format_timestamp(splice.duration))
        detected = None
        edges = context.options.clip_timestamps
        whole = kept and not edges and context.window_size == self.feature_extractor.n_samples
        # Mostly the first window's own search can tell the language, which saves a pass of the encoder.
        if language is None and not (whole and given.detection_windows == 1 and not context.multilingual):
            rest = splice.samples[round(edges[0] * SAMPLE_RATE) if edges else 0 :]
            detected = self._detect(rest, given.detection_windows, given.detection_threshold)
            language = _ranked(detected)[0][0]
        segments, heard = client.transcribe(self._engine, context, splice, language, given.log_progress)
        ranked = _ranked(detected or heard or {}) or None
        language, probability = ranked[0] if ranked else (str(language), 1.0)
        self.logger.info("The language is %s, with probability %.2f.", language, probability)
        return segments, TranscriptionInfo(language, probability, splice.duration, kept, ranked, given.options, vad)


class BatchedInferencePipeline:
    """Decodes a recording's stretches of speech side by side, each without the text of the others."""

    def __init__(self, model: WhisperModel) -> None:
        self.model = model

    def transcribe(
        self,
        audio: AudioSource,
        language: str | None = None,
        task: str = "transcribe",
        log_progress: bool = False,
        beam_size: int = 5,
        best_of: int = 5,
        patience: float = 1,
        length_penalty: float = 1,
        repetition_penalty: float = 1,
        no_repeat_ngram_size: int = 0,
        temperature: float | Sequence[float] = _TEMPERATURES,
        compression_ratio_threshold: float | None = 2.4,
        log_prob_threshold: float | None = -1.0,
        no_speech_threshold: float | None = 0.6,
        condition_on_previous_text: bool = True,
        prompt_reset_on_temperature: float = 0.5,
        initial_prompt: str | Iterable[int] | None = None,
        prefix: str | None = None,
        suppress_blank: bool = True,
        suppress_tokens: Sequence[int] | None = (-1,),
        without_timestamps: bool = True,
        max_initial_timestamp: float = 1.0,
        word_timestamps: bool = False,
        prepend_punctuations: str = WhisperContext.opening_marks,
        append_punctuations: str = WhisperContext.closing_marks,
        multilingual: bool = False,
        vad_filter: bool = True,
        vad_parameters: VadParameters = None,
        max_new_tokens: int | None = None,
        chunk_length: int | None = None,
        clip_timestamps: Sequence[Mapping[str, float]] | None = None,
        hallucination_silence_threshold: float | None = None,
        batch_size: int = 8,
        hotwords: str | None = None,
        language_detection_threshold: float | None = 0.5,
        language_detection_segments: int = 1,
    ) -> Transcription:
        """As `WhisperModel.transcribe`, on `batch_size` windows at once, and with only the first temperature.

        Each of `clip_timestamps` has a "start" and an "end" in seconds. They take the voice filter's place.
        """
        given = _Arguments.of(locals() | _FIXED_IN_BATCHES)
        del given.options.temperatures[1:]
        batch_size = _plain(batch_size)
        require_count("batch_size", batch_size)
        model = self.model
        window_size = window_samples(chunk_length, model.feature_extractor.chunk_length)
        vad = _batched_vad(vad_parameters, window_size) if vad_filter and not clip_timestamps else None
        samples = decode_audio(audio)
        if vad:
            spans = get_speech_timestamps(samples, vad)
            pieces = pack(spans, window_size)
        else:
            spans = clips.spans_of(clip_timestamps or [{"start": 0, "end": float("inf")}], len(samples))
            pieces = [[span] for span in spans]
        context = model._context(given, clips.edges_between(pieces), window_size, batched=True)
        model._engine.batch_size = max(batch_size, model._workers)
        return model._start(given, context, Splice(samples, spans), vad)


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """The arguments that both kinds of `transcribe` treat alike."""

    options: TranscriptionOptions
    language: str | None
    task: str
    log_progress: bool
    detection_windows: int
    detection_threshold: float | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> _Arguments:
        named = {name: _plain(value) for name, value in arguments.items() if name != "audio"}
        temperature = named["temperature"]
        named["temperatures"] = list(map(_plain, temperature)) if np.ndim(temperature) else [temperature]
        return cls(
            TranscriptionOptions(*(named[field.name] for field in dataclasses.fields(TranscriptionOptions))),
            named["language"],
            named["task"],
            named["log_progress"],
            named["language_detection_segments"],
            named["language_detection_threshold"],
        )


def _plain(value: Any) -> Any:
    """`value`, with NumPy's numbers and arrays as Python's."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _batched_vad(parameters: VadParameters, window_size: int) -> VadOptions:
    """Unless the caller made the options, no stretch of speech is longer than a window."""
    if isinstance(parameters, VadOptions):
        return parameters
    options = as_options({"min_silence_duration_ms": _BATCHED_SILENCE_MS} if parameters is None else parameters)
    return dataclasses.replace(options, max_speech_duration_s=window_size / SAMPLE_RATE)


def _ranked(probabilities: Probabilities) -> list[tuple[str, float]]:
    return sorted(probabilities.items(), key=lambda pair: -pair[1])
