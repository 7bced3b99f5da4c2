"""`SpeechEngine`: transcription as users call it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from shardwright.common.validation import from_keywords, require_count
from shardwright.errors import AudioError, OptionError
from shardwright.speech.audio import AudioSource, source_name
from shardwright.speech.devices import settle
from shardwright.speech.engine import families
from shardwright.speech.engine.live import Stream
from shardwright.speech.engine.many import array_seconds, transcribe_all
from shardwright.speech.engine.recording import Progress, Recording
from shardwright.speech.engine.request import Client, InStep, Request
from shardwright.speech.engine.scheduler import Scheduler
from shardwright.speech.model import DecodeContext, SpeechModel
from shardwright.speech.notice import Notice
from shardwright.speech.options import (
    DeviceKeywords,
    RuntimeOptions,
    SoundKeywords,
    StreamKeywords,
    TranscribeKeywords,
    TranscribeOptions,
)
from shardwright.speech.script.reading import Script, read_script
from shardwright.speech.script.timing import time_script
from shardwright.speech.transcript.transcript import Segment, Transcript
from shardwright.store import hub
from shardwright.store.names import full_model_name

logger = logging.getLogger(__name__)

_OPEN_BATCHES = 2  # The next batch's files are read while the model works on this one.
_MAX_BATCH = 1024
_MAX_CHANNELS = 64

Languages = str | Iterable[str | None] | None

T = TypeVar("T")
R = TypeVar("R", bound=Request[Any])


class SpeechEngine:
    """Fast transcription with a speech model, which `from_pretrained` loads. Any number of threads may share it.

    Attributes:
        model: The model, as its family presents it to the engine.
    """

    def __init__(self, model: SpeechModel, *, batch_size: int | None = None) -> None:
        check_batch_size(batch_size)
        self.model = model
        self._scheduler = Scheduler(model, batch_size or model.batch_size)
        self._streams: set[weakref.ref[Stream]] = set()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        quantize: str | None = "auto",
        compile: bool | None = None,
        batch_size: int | None = None,
        **options: Unpack[DeviceKeywords],
    ) -> Self:
        """Load any speech recogniser of `transformers` by its hub name, a short name, its folder or an export.

        A Whisper gives a `WhisperEngine`. docs/speech/models.md lists the others, and the options that each honours.

        Args:
            name_or_folder: Such as "openai/whisper-base", "base", "parakeet" or "./tuned".
            device: None is the GPU if there is one, else the CPU.
            dtype: "fp32", "bf16" or "fp16". None is fp16 on a GPU, bf16 on a processor that has it, else fp32.
            quantize: "int8" or "int4" weights, which are lossy, or None for the model's own. "auto" is int8 on a CPU
                unless `dtype` is given, so `dtype="fp32"` gives the tokens of `transformers`.
            compile: Run on our own kernels. None is wherever they can be used on a CPU, and not on a GPU.
            batch_size: The most windows decoded together. None is an export's own, else 8 on a CPU and 16 on a GPU.
            options: `revision` and `subfolder`, which docs/speech/models.md describes; `merge_padding`,
                `encoder_device`, `quantize_scope`, `group_size`, `cuda_graphs`, `tp`, `attention_slice` and
                `vocabulary_slice`, which docs/speech/engine.md does.
        """
        check_batch_size(batch_size)
        keywords = {"device": device, "dtype": dtype, "quantize": quantize, "compile": compile, **options}
        source = full_model_name(name_or_folder) if isinstance(name_or_folder, str) else Path(name_or_folder)
        runtime = from_keywords(RuntimeOptions, keywords)
        settle(runtime)  # A mistake is refused before anything is fetched.
        folder = hub.find_folder(source, runtime.revision, runtime.subfolder)
        family = families.whisper_engine() if families.is_whisper(folder) else SpeechEngine
        engine = cast(Self, object.__new__(cls if issubclass(cls, family) else family))
        SpeechEngine.__init__(engine, engine._load_model(source, folder, runtime), batch_size=batch_size)
        return engine

    @staticmethod
    def _load_model(source: str | Path, folder: Path, options: RuntimeOptions) -> SpeechModel:
        return families.load_recognizer(folder, str(source), options)

    @property
    def batch_size(self) -> int:
        """The most windows that are decoded together."""
        return self._scheduler.pools.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        check_batch_size(size)
        self._scheduler.pools.batch_size = size

    def submit(self, request: R) -> R:
        """Begin `request`, and give it back as the handle on the work. All of the engine's work comes this way."""
        self._scheduler.add(request)
        return request

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Lend this thread to the work of all callers, until `ready()`. That is asked after each step."""
        self._scheduler.wait(ready)

    def reserve(self, context: DecodeContext) -> None:
        """Do now any set-up, such as capturing CUDA graphs, that would hold up later requests under `context`."""
        pools = self._scheduler.pools
        self._reserve(self.model, context, self.batch_size)
        self._reserve(pools.spare, context, pools.spare_size)

    def _reserve(self, model: SpeechModel, context: DecodeContext, jobs: int) -> None:
        if model.needs_reserve(context, jobs):
            self.submit(InStep(lambda: model.reserve(context, jobs))).result()

    def transcribe(
        self,
        audio: AudioSource,
        language: str | None = None,
        *,
        on_segment: Callable[[Segment], None] | None = None,
        **options: Unpack[TranscribeKeywords],
    ) -> Transcript:
        """Transcribe one recording of any length.

        Args:
            audio: A path, a binary file object, or an array of samples at 16 kHz or at `sample_rate`.
            language: A name, a code, or "auto" to detect it. None is the one that the model was tuned for, else "auto".
            on_segment: Called with each segment, in order, as soon as it is known. With `diarize`, that is at the end.
            options: `beam_size`, `task`, `word_timestamps`, `diarize` and the others in docs/speech/transcribing.md.

        Raises:
            AudioError: The recording is missing, empty or damaged.
        """
        relay = None if on_segment is None else lambda _, segment: on_segment(segment)
        (transcript,) = self.transcribe_many([audio], language=[language], on_segment=relay, **options)
        return transcript

    def align(
        self,
        audio: AudioSource,
        text: str | os.PathLike[str] | Script,
        language: str | None = None,
        **options: Unpack[SoundKeywords],
    ) -> Transcript:
        """Time the words of a script, of lyrics or of subtitles, and keep their spelling and their lines.

        Text that is not spoken, and speech that is not in the text, are in the transcript's `notices`.

        Args:
            audio: As in `transcribe`.
            text: The text itself, or a `pathlib.Path`. Either may be SubRip or WebVTT, whose times are ignored.
            language: As in `transcribe`.
            options: `track`, `sample_rate` and `allow_damage`, as in `transcribe`.

        Raises:
            DataError: The text cannot be read, or is not that of this recording.
        """
        from_keywords(TranscribeOptions, options, list(SoundKeywords.__annotations__))
        script = text if isinstance(text, Script) else read_script(text)
        return time_script(script, self.transcribe(audio, language, task="transcribe", word_timestamps=True, **options))

    def segments(
        self, audio: AudioSource, language: str | None = None, **options: Unpack[TranscribeKeywords]
    ) -> Generator[Segment, None, None]:
        """Transcribe lazily: each segment comes as soon as it is known, and closing the generator stops the work."""
        context = self.model.context(options)
        recording = Recording(audio, context, self.model.language(language), Client(array_seconds(audio, context)))

        def spoken() -> Generator[Segment, None, None]:
            with self.submit(recording):
                for progress in recording.follow():
                    _log_losses(source_name(audio), progress.notices)
                    yield from progress.segments

        return spoken()

    @overload
    def transcribe_many(
        self,
        sources: Iterable[AudioSource],
        on_error: None = None,
        *,
        language: Languages = None,
        on_segment: Callable[[int, Segment], None] | None = None,
        on_progress: Callable[[int, float], None] | None = None,
        on_notice: Callable[[int, Notice], None] | None = None,
        **options: Unpack[TranscribeKeywords],
    ) -> Iterator[Transcript]: ...

    @overload
    def transcribe_many(
        self,
        sources: Iterable[AudioSource],
        on_error: Callable[[AudioSource, AudioError], None],
        *,
        language: Languages = None,
        on_segment: Callable[[int, Segment], None] | None = None,
        on_progress: Callable[[int, float], None] | None = None,
        on_notice: Callable[[int, Notice], None] | None = None,
        **options: Unpack[TranscribeKeywords],
    ) -> Iterator[Transcript | None]: ...

    def transcribe_many(
        self,
        sources: Iterable[AudioSource],
        on_error: Callable[[AudioSource, AudioError], None] | None = None,
        *,
        language: Languages = None,
        on_segment: Callable[[int, Segment], None] | None = None,
        on_progress: Callable[[int, float], None] | None = None,
        on_notice: Callable[[int, Notice], None] | None = None,
        **options: Unpack[TranscribeKeywords],
    ) -> Iterator[Transcript | None]:
        """Transcribe recordings lazily and in order, with windows of different recordings in one batch.

        Args:
            sources: What `transcribe` takes, any number of times. Unless `batch_size` is 1, several are read at once,
                so a file object must stay open until its transcript has come.
            on_error: Called with a source that cannot be read and its error; None is then yielded in its place.
                Without it, the error is raised in that source's turn.
            language: One for all, or one for each source, as in `transcribe`.
            on_segment: Called with a source's index and each of its segments, as soon as it is known.
            on_progress: Called with a source's index and the seconds of it that are done.
            on_notice: Called with a source's index and each of its notices, before the progress that passes it.
                Without it, lost sound is logged as a warning.
            options: As for `transcribe`.
        """
        if isinstance(sources, str | bytes | os.PathLike) or hasattr(sources, "read") or _is_waveform(sources):
            raise OptionError("transcribe_many takes a list of recordings. For one, use transcribe.")
        if getattr(sources, "ndim", None) == 2 and isinstance(sources, Sized) and len(sources) == 2:
            raise OptionError(
                "An array of two rows may be one stereo recording or two in mono. "
                "For stereo, use transcribe. For two recordings, pass list(array)."
            )
        if on_error is not None and not callable(on_error):
            raise OptionError(f"on_error must be a function of the source and its error, or None, not {on_error!r}.")
        inputs = self._with_languages(sources, language)
        if is_lazy := not isinstance(sources, Sequence):  # It may reuse a buffer, or close a file, once it goes on.
            inputs = ((_own_copy(source), spoken) for source, spoken in inputs)
        most_open = 1 if is_lazy and self.batch_size == 1 else _OPEN_BATCHES * self.batch_size

        def report(index: int, name: str, progress: Progress) -> None:
            if on_segment:
                for segment in progress.segments:
                    on_segment(index, segment)
            if on_notice:
                for notice in progress.notices:
                    on_notice(index, notice)
            else:
                _log_losses(name, progress.notices)
            if on_progress:
                on_progress(index, progress.seconds)

        recordings = transcribe_all(self.submit, self.model.context(options), inputs, most_open, report)

        def results() -> Iterator[Transcript | None]:
            with contextlib.closing(recordings):
                for recording in recordings:
                    if on_error and isinstance(recording.error, AudioError):
                        on_error(cast(AudioSource, recording.source), recording.error)
                        yield None
                    else:
                        yield recording.result()

        return results()

    def stream(self, language: str | None = None, **options: Unpack[StreamKeywords]) -> Stream:
        """Start to transcribe live audio. Any number of streams and other calls may share the engine.

        Args:
            language: As in `transcribe`.
            options: `sample_rate`, and the others in docs/speech/live.md.
        """
        from_keywords(TranscribeOptions, options, list(StreamKeywords.__annotations__))
        # A pass adds a few tokens at the edge of the sound, which are often unlikely and are no reason to try again.
        context = self.model.context(
            {**options, "timestamps": False, "logprob_threshold": None, "no_speech_threshold": None}
        )
        stream = Stream(self.submit, self.model, context, self.model.language(language))
        self._streams.add(weakref.ref(stream, self._streams.discard))
        streams = sum(1 for reference in self._streams.copy() if (each := reference()) and not each.closed)
        self._reserve(self.model, context, min(streams, self.batch_size))
        return stream

    def _with_languages(self, items: Iterable[T], language: Languages) -> Iterator[tuple[T, str | None]]:
        """Each item with its language's code. What can be checked is checked before the first is asked for."""
        if not isinstance(language, Iterable) or isinstance(language, str):
            return zip(items, itertools.repeat(self.model.language(language)))
        if not isinstance(language, Sized):
            return zip(items, map(self.model.language, language), strict=True)
        if isinstance(items, Sized) and len(items) != len(language):
            raise OptionError(f"There are {len(language)} languages for {len(items)} inputs. Give one, or one each.")
        return zip(items, [self.model.language(name) for name in language], strict=True)


def _log_losses(name: str, notices: Iterable[Notice]) -> None:
    for notice in notices:
        if notice.kind == "lost":
            logger.warning("%s: %s", name, notice.message)


def _own_copy(source: AudioSource) -> AudioSource:
    if isinstance(source, Tensor):
        return source.detach().clone()
    return source.copy() if isinstance(source, np.ndarray) else source


def _is_waveform(value: object) -> bool:
    """Whether it is an array of samples, or of frames that have a sample for each channel."""
    shape = list(getattr(value, "shape", []))
    kind = str(getattr(value, "dtype", ""))
    return ("float" in kind or "int" in kind) and (len(shape) == 1 or (len(shape) == 2 and shape[1] <= _MAX_CHANNELS))


def check_batch_size(batch_size: int | None) -> None:
    """Refuse a size that is out of range. None is the model's own."""
    if batch_size is not None:
        require_count("batch_size", batch_size)
        if batch_size > _MAX_BATCH:
            raise OptionError(f"batch_size must be at most {_MAX_BATCH}, not {batch_size}.")
