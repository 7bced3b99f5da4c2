"""`WhisperModel` and `BatchedInferencePipeline`, with faster-whisper's arguments, order and defaults."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from shardwright.common.cpu import use_threads
from shardwright.common.validation import require_count
from shardwright.errors import OptionError
from shardwright.faster_whisper import client, clips
from shardwright.faster_whisper.audio import decode_audio
from shardwright.faster_whisper.context import FasterWhisperContext, window_samples
from shardwright.faster_whisper.devices import refuse_ctranslate2_keywords, runtime_options
from shardwright.faster_whisper.results import Segment, TranscriptionInfo, TranscriptionOptions, Word
from shardwright.faster_whisper.splice import Splice
from shardwright.faster_whisper.utils import download_model, format_timestamp, get_logger
from shardwright.faster_whisper.vad import VadOptions, VadParameters, as_options, get_speech_timestamps, pack
from shardwright.speech.audio import SAMPLE_RATE, AudioSource
from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.model import Probabilities
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.family import Whisper
from shardwright.speech.whisper.model.features import HOP
from shardwright.speech.whisper.model.tokenizer_folder import find_tokenizer, tokenizer_reader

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
        model_size_or_path: One of `available_models`, a hub name, a saved model's folder or an export.
        device: "cpu", "cuda", or "auto" for the GPU if there is one.
        device_index: Which GPU.
        compute_type: Such as "int8" or "float16".
        cpu_threads: For the whole process. 0 leaves torch's setting.
        num_workers: At least so many threads' windows are decoded together.
        download_root: In place of the hub's own cache.
        local_files_only: Use what was fetched before, and never ask the hub.
        files: Refused: it would hold a CTranslate2 model.
        revision: A hub model's branch, tag or commit.
        use_auth_token: The hub's token, or True for the stored one.
        model_kwargs: CTranslate2's own.

    Attributes:
        model: Facts of the model, which programs read from CTranslate2's object.
        feature_extractor: The sizes of its input.
    """

    def __init__(
        self,
        model_size_or_path: str | os.PathLike[str],
        device: str = "auto",
        device_index: int | Sequence[int] = 0,
        compute_type: str = "default",
        cpu_threads: int = 0,
        num_workers: int = 1,
        download_root: str | None = None,
        local_files_only: bool = False,
        files: Mapping[str, object] | None = None,
        revision: str | None = None,
        use_auth_token: str | bool | None = None,
        **model_kwargs: object,
    ) -> None:
        refuse_ctranslate2_keywords({"files": files, **model_kwargs})
        require_count("cpu_threads", cpu_threads, 0)
        require_count("num_workers", num_workers)
        options = runtime_options(device, device_index, compute_type)
        source = os.fspath(model_size_or_path)
        if not os.path.isdir(source):
            source = download_model(source, None, local_files_only, download_root, revision, use_auth_token)
        use_threads(cpu_threads)
        whisper = Whisper.load(Path(source), options)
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
        )
        frames = 2 * runtime.shape.audio_positions
        self.feature_extractor = SimpleNamespace(
            sampling_rate=SAMPLE_RATE,
            hop_length=HOP,
            time_per_frame=HOP / SAMPLE_RATE,
            nb_max_frames=frames,
            n_samples=frames * HOP,
            chunk_length=frames * HOP // SAMPLE_RATE,
        )

    @property
    def supported_languages(self) -> list[str]:
        """The codes that `language` may be."""
        return list(self._assets.vocabulary.languages) if self.model.is_multilingual else ["en"]

    @functools.cached_property
    def hf_tokenizer(self) -> Tokenizer:
        """The model's tokenizer, as for finding the ids to give `suppress_tokens`."""
        assert self._whisper.runtime.files is not None
        folder = find_tokenizer(self._whisper.runtime.files, self._assets.config, self._assets.generation)
        return Tokenizer.from_str(json.dumps(tokenizer_reader(folder)()))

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

        The arguments mean what they do in faster-whisper. docs/faster-whisper.md lists those that are refused.
        """
        given = _Arguments.of(locals())
        edges = clips.edges_of(clip_timestamps)
        window_size = window_samples(chunk_length, self.feature_extractor.chunk_length)
        context = self._context(given, edges, window_size, batched=False)
        vad = as_options(vad_parameters) if vad_filter and clip_timestamps == "0" else None
        samples = decode_audio(audio)
        return self._start(given, context, Splice(samples, get_speech_timestamps(samples, vad) if vad else None), vad)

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
        if audio is None:
            raise OptionError("detect_language needs audio. features is not supported: give the samples.")
        samples = decode_audio(audio)
        spans = get_speech_timestamps(samples, as_options(vad_parameters)) if vad_filter else None
        speech = Splice(samples, spans).samples
        ranked = _ranked(self._detect(speech, language_detection_segments, language_detection_threshold))
        return *ranked[0], ranked

    def _detect(self, samples: np.ndarray, windows: int, threshold: float | None) -> Probabilities:
        require_count("language_detection_segments", windows)
        if not self.model.is_multilingual:
            return {"en": 1.0}
        return client.detect(self._engine, self._whisper.context({}), samples, windows, threshold or 0)

    def _context(self, given: _Arguments, edges: Sequence[float], window_size: int, batched: bool) -> WhisperContext:
        return FasterWhisperContext(
            self._whisper.runtime,
            self._assets,
            given.options,
            task=given.task,
            clips=edges,
            window_size=window_size,
            batched=batched,
        )

    def _language(self, given: str | None) -> str | None:
        if self.model.is_multilingual:
            return None if given in (None, "auto") else self._assets.vocabulary.language(given)
        if given not in (None, "en"):
            self.logger.warning("This model knows only English, so language=%r is taken as 'en'.", given)
        return "en"

    def _start(
        self, given: _Arguments, context: WhisperContext, splice: Splice, vad: VadOptions | None
    ) -> Transcription:
        language = self._language(given.language)
        kept = len(splice.samples) / SAMPLE_RATE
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
        temperature = arguments["temperature"]
        named = {**arguments, "temperatures": list(temperature) if np.ndim(temperature) else [temperature]}
        return cls(
            TranscriptionOptions(*(named[field.name] for field in dataclasses.fields(TranscriptionOptions))),
            named["language"],
            named["task"],
            named["log_progress"],
            named["language_detection_segments"],
            named["language_detection_threshold"],
        )


def _batched_vad(parameters: VadParameters, window_size: int) -> VadOptions:
    """Unless the caller made the options, no stretch of speech is longer than a window."""
    if isinstance(parameters, VadOptions):
        return parameters
    options = as_options({"min_silence_duration_ms": _BATCHED_SILENCE_MS} if parameters is None else parameters)
    return dataclasses.replace(options, max_speech_duration_s=window_size / SAMPLE_RATE)


def _ranked(probabilities: Probabilities) -> list[tuple[str, float]]:
    return sorted(probabilities.items(), key=lambda pair: -pair[1])
