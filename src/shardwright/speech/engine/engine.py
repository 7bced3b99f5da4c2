"""`WhisperEngine`: transcription as users call it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from shardwright.common.validation import from_keywords, require_count
from shardwright.errors import AudioError, DataError, OptionError
from shardwright.speech.audio import AudioSource
from shardwright.speech.engine.clients import Finished, Progress, Spoken, generate_tokens, transcribe_all
from shardwright.speech.engine.live import Stream
from shardwright.speech.engine.scheduler import Scheduler
from shardwright.speech.options import (
    DeviceKeywords,
    RuntimeKeywords,
    SearchKeywords,
    StreamKeywords,
    TranscribeKeywords,
    TranscribeOptions,
    WhisperTask,
)
from shardwright.speech.transcript.transcript import Segment, Transcript
from shardwright.speech.whisper.decoding.search import Rules
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from shardwright.speech.whisper.model.assets import Assets
from shardwright.store.names import full_model_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel, WhisperPreTrainedModel, WhisperProcessor

logger = logging.getLogger(__name__)

_DEFAULT_BATCH = {"cpu": 8, "cuda": 16}
_MAX_BATCH = 1024
_MAX_CHANNELS = 64

Languages = str | Iterable[str | None] | None

T = TypeVar("T")


class WhisperEngine:
    """Fast transcription with a Whisper model.

    Args:
        model: A `WhisperForConditionalGeneration`. Its weights are copied, and it is left as it is.
        processor: Its `WhisperProcessor`.
        batch_size: The most windows decoded together. None is an export's own, else 8 on a CPU and 16 on a GPU.
        options: `device`, `dtype`, `quantize`, `compile` and the other keywords of `from_pretrained`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: WhisperProcessor,
        *,
        batch_size: int | None = None,
        **options: Unpack[RuntimeKeywords],
    ) -> None:
        _check_batch_size(batch_size)
        runtime = Runtime.from_model(model, from_keywords(RuntimeOptions, options))
        self._set_up(runtime, Assets.from_objects(model, processor), batch_size)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        compile: bool | None = None,
        batch_size: int | None = None,
        **options: Unpack[DeviceKeywords],
    ) -> WhisperEngine:
        """Load a hub name, one of openai-whisper's short names, a saved model's folder or an export.

        Args:
            name_or_folder: Such as "openai/whisper-base", "base" or "./tuned".
            device: None is the GPU if there is one, else the CPU.
            dtype: "fp32", "bf16" or "fp16". None is fp16 on a GPU, bf16 on a processor that has it, else fp32.
            quantize: "int8" or "int4" weights. Lossy.
            compile: Run on our own kernels. None is wherever they can be used on a CPU, and not on a GPU.
            batch_size: The most windows decoded together. None is an export's own, else 8 on a CPU and 16 on a GPU.
            options: `revision` and `subfolder`, which docs/models.md describes; `merge_padding`, `encoder_device`,
                `quantize_scope`, `group_size`, `cuda_graphs`, `tp`, `attention_slice`, `vocabulary_slice` and
                `trust_compiled`, which docs/export.md does.
        """
        _check_batch_size(batch_size)
        keywords = {"device": device, "dtype": dtype, "quantize": quantize, "compile": compile, **options}
        source = full_model_name(name_or_folder) if isinstance(name_or_folder, str) else Path(name_or_folder)
        runtime = Runtime.load(source, from_keywords(RuntimeOptions, keywords))
        assert runtime.files is not None
        engine = cls.__new__(cls)
        engine._set_up(runtime, Assets.from_files(runtime.files), batch_size)
        return engine

    def _set_up(self, runtime: Runtime, assets: Assets, batch_size: int | None) -> None:
        self._runtime = runtime
        self._assets = assets
        batch_size = batch_size or runtime.batch_size or _DEFAULT_BATCH[runtime.device.type]
        self._scheduler = Scheduler(runtime, assets.vocabulary, batch_size)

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
            on_segment: Called with each segment, in order, as soon as it is known.
            options: `beam_size`, `task`, `word_timestamps` and the others in docs/transcribing.md.

        Raises:
            AudioError: The recording is missing, empty or damaged.
        """
        relay = None if on_segment is None else lambda _, segment: on_segment(segment)
        (transcript,) = self.transcribe_many([audio], language=[language], on_segment=relay, **options)
        return transcript

    def segments(
        self, audio: AudioSource, language: str | None = None, **options: Unpack[TranscribeKeywords]
    ) -> Generator[Segment, None, None]:
        """As `transcribe`, but lazily: each segment comes as soon as it is known, and closing it stops the work."""
        events = transcribe_all(self._scheduler, self._rules(options), self._with_languages([audio], [language]))

        def spoken() -> Generator[Segment, None, None]:
            with contextlib.closing(events):
                for event in events:
                    if isinstance(event, Spoken):
                        yield event.segment
                    elif isinstance(event, Finished) and isinstance(event.outcome, Exception):
                        raise event.outcome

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
            options: As for `transcribe`.
        """
        if isinstance(sources, str | bytes | os.PathLike) or hasattr(sources, "read") or _is_waveform(sources):
            raise OptionError("transcribe_many takes a list of recordings. For one, use transcribe.")
        if getattr(sources, "ndim", None) == 2 and isinstance(sources, Sized) and len(sources) == 2:
            logger.warning("transcribe_many takes this array's rows for two recordings. For stereo, use transcribe.")
        if on_error is not None and not callable(on_error):
            raise OptionError(f"on_error must be a function of the source and its error, or None, not {on_error!r}.")
        inputs = self._with_languages(sources, language)
        if is_lazy := not isinstance(sources, Sequence):  # It may reuse a buffer, or close a file, once it goes on.
            inputs = ((_own_copy(source), spoken) for source, spoken in inputs)
        events = transcribe_all(
            self._scheduler, self._rules(options), inputs, is_lazy and self._scheduler.batch_size == 1
        )

        def results() -> Iterator[Transcript | None]:
            with contextlib.closing(events):
                for event in events:
                    match event:
                        case Spoken(index, segment) if on_segment:
                            on_segment(index, segment)
                        case Progress(index, seconds) if on_progress:
                            on_progress(index, seconds)
                        case Finished(_, Transcript() as transcript):
                            yield transcript
                        case Finished(source, AudioError() as error) if on_error:
                            on_error(cast(AudioSource, source), error)
                            yield None
                        case Finished(_, Exception() as error):
                            raise error

        return results()

    def stream(self, language: str | None = None, **options: Unpack[StreamKeywords]) -> Stream:
        """Start to transcribe live audio. Any number of streams and other calls may share the engine.

        Args:
            language: As in `transcribe`.
            options: `sample_rate`, and the others in docs/live.md.
        """
        from_keywords(TranscribeOptions, options, list(StreamKeywords.__annotations__))
        # A pass adds a few tokens at the edge of the sound, which are often unlikely and are no reason to try again.
        rules = self._rules({**options, "timestamps": False, "logprob_threshold": None, "no_speech_threshold": None})
        stream = Stream(self._scheduler, rules, self._assets.language(language))
        self._scheduler.prepare(rules, self._scheduler.batch_size)
        return stream

    def generate(
        self, input_features: Tensor, language: Languages = None, **options: Unpack[SearchKeywords]
    ) -> list[list[int]]:
        """The tokens of each window, without the prompt and the end token, as `transformers`' `generate` gives.

        Args:
            input_features: Log-mel windows from the model's processor, `[windows, mel_bins, 3000]`.
            language: One for all, or one for each window, as in `transcribe`.
            options: The search options of `transcribe`. Here the defaults are no timestamps and no retries.
        """
        rules = self._rules({"timestamps": False, "temperature": 0.0, **options}, list(SearchKeywords.__annotations__))
        if isinstance(input_features, Mapping):
            raise DataError("generate takes the features alone. Pass the .input_features of the processor's output.")
        features = torch.as_tensor(input_features)
        features = features[None] if features.dim() == 2 else features
        if len(features):
            self._runtime.check_features(features)
        return generate_tokens(self._scheduler, rules, list(self._with_languages(features, language)))

    def export(self, folder: str | os.PathLike[str], *, batch_size: int = 1, max_length: int | None = None) -> None:
        """Write a self-contained folder that `from_pretrained` loads offline, with no compiler.

        Args:
            folder: Where to write it.
            batch_size: The windows that it decodes together.
            max_length: Its longest sequence, prompt included. None is the model's.
        """
        from shardwright.speech.whisper.model.export import (
            write_export,  # It imports torch's tracer, which takes seconds.
        )

        write_export(self._runtime, Path(folder), batch_size, max_length, self._assets.save)

    def as_transformers(self) -> WhisperPreTrainedModel:
        """This engine as a model for `transformers`' own `generate` and speech pipeline. It shares the weights."""
        from shardwright.speech.whisper.hf_adapter import WhisperForConditionalGeneration

        return WhisperForConditionalGeneration(self._runtime, self._assets)

    def _rules(self, options: Mapping[str, Any], known: list[str] | None = None) -> Rules:
        options = {**self._assets.defaults, **options}
        return Rules(self._runtime, self._assets, from_keywords(TranscribeOptions, options, known))

    def _with_languages(self, items: Iterable[T], language: Languages) -> Iterator[tuple[T, str | None]]:
        """Each item with its language's code. What can be checked is checked before the first is asked for."""
        if not isinstance(language, Iterable) or isinstance(language, str):
            return zip(items, itertools.repeat(self._assets.language(language)))
        if not isinstance(language, Sized):
            return zip(items, map(self._assets.language, language), strict=True)
        if isinstance(items, Sized) and len(items) != len(language):
            raise OptionError(f"There are {len(language)} languages for {len(items)} inputs. Give one, or one each.")
        return zip(items, [self._assets.language(name) for name in language], strict=True)


def translates(engine: WhisperEngine, task: WhisperTask | None) -> bool:
    """Whether `engine` writes English when it is given this `task`."""
    return engine._assets.task(task) == "translate"


def added_languages(engine: WhisperEngine) -> set[str]:
    """The codes that `engine` takes beyond Whisper's."""
    return engine._assets.vocabulary.added_languages


def _own_copy(source: AudioSource) -> AudioSource:
    if isinstance(source, Tensor):
        return source.detach().clone()
    return source.copy() if isinstance(source, np.ndarray) else source


def _is_waveform(value: object) -> bool:
    """Whether it is an array of samples, or of frames that have a sample for each channel."""
    shape = list(getattr(value, "shape", []))
    kind = str(getattr(value, "dtype", ""))
    return ("float" in kind or "int" in kind) and (len(shape) == 1 or (len(shape) == 2 and shape[1] <= _MAX_CHANNELS))


def _check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None:
        require_count("batch_size", batch_size)
        if batch_size > _MAX_BATCH:
            raise OptionError(f"batch_size must be at most {_MAX_BATCH}, not {batch_size}.")
