"""Speech as faster-whisper's `VadOptions` define it. The engine's own filter has no such settings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from shardwright.common.validation import from_keywords
from shardwright.errors import OptionError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.silero import CHUNK, Silero

_BREATH_SECONDS = 0.098  # Speech that is too long is cut at its last pause of over this length.


@dataclass
class VadOptions:
    """What counts as speech.

    Attributes:
        threshold: Speech starts at this probability.
        neg_threshold: A pause starts below this one. None is 0.15 under `threshold`.
        min_speech_duration_ms: Speech that is no longer is dropped.
        max_speech_duration_s: Longer speech is cut, at a pause if it has one.
        min_silence_duration_ms: A shorter pause does not end the speech.
        speech_pad_ms: Kept on either side of it.
    """

    threshold: float = 0.5
    neg_threshold: float | None = None
    min_speech_duration_ms: int = 0
    max_speech_duration_s: float = math.inf
    min_silence_duration_ms: int = 2000
    speech_pad_ms: int = 400

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (value is field.default or (isinstance(value, Real) and float(value) >= 0)):
                raise OptionError(f"{field.name} must be a number that is 0 or more, not {value!r}.")


VadParameters = Mapping[str, Any] | VadOptions | None


class Span(TypedDict):
    """Samples from `start` up to `end`."""

    start: int
    end: int


class Chunk(TypedDict):
    """Where joined `segments` lie once the audio between all spans is gone, in seconds."""

    offset: float
    duration: float
    segments: list[Span]


def as_options(parameters: VadParameters) -> VadOptions:
    """The options that a `vad_parameters` argument stands for."""
    if not isinstance(parameters, Mapping | VadOptions | None):
        raise OptionError(f"vad_parameters must be a dict or VadOptions, not {parameters!r}.")
    return parameters if isinstance(parameters, VadOptions) else from_keywords(VadOptions, parameters or {})


def get_speech_timestamps(
    audio: np.ndarray, vad_options: VadOptions | None = None, sampling_rate: int = SAMPLE_RATE, **kwargs: float
) -> list[Span]:
    """The spans of `audio` that have speech. Without `vad_options`, its fields may be given as keywords."""
    options = as_options(vad_options or kwargs)
    padded = np.pad(np.asarray(audio, np.float32), (0, CHUNK - len(audio) % CHUNK))
    found = list(_speech(Silero().feed(padded).tolist(), options, sampling_rate, len(audio)))
    if not found:
        return []
    pad = options.speech_pad_ms * sampling_rate / 1000
    limits = [0, *((end + start) // 2 for (_, end), (start, _) in itertools.pairwise(found)), len(audio)]
    return [
        Span(start=int(max(start - pad, earliest)), end=int(min(end + pad, latest)))
        for (start, end), (earliest, latest) in zip(found, itertools.pairwise(limits), strict=True)
    ]


def _speech(probabilities: list[float], options: VadOptions, rate: int, length: int) -> Iterator[tuple[int, int]]:
    frame = 0
    while frame < len(probabilities):
        if probabilities[frame] < options.threshold:
            frame += 1
            continue
        start = frame * CHUNK
        frame, too_long = _end_of_speech(probabilities, frame, options, rate)
        end = min(frame * CHUNK, length)
        if end - start > (0 if too_long else options.min_speech_duration_ms * rate / 1000):
            yield start, end
        frame += 1


def _end_of_speech(probabilities: list[float], onset: int, options: VadOptions, rate: int) -> tuple[int, bool]:
    """The frame after the speech that starts at `onset`, and whether it was cut for its length."""
    low = max(options.threshold - 0.15, 0.01) if options.neg_threshold is None else options.neg_threshold
    longest = (options.max_speech_duration_s - options.speech_pad_ms / 500) * rate - CHUNK
    pause = breath = None
    for frame in range(onset + 1, len(probabilities)):
        if (frame - onset) * CHUNK > longest:
            return breath or frame, True
        if probabilities[frame] >= options.threshold:
            pause = None
        elif probabilities[frame] < low:
            pause = pause or frame
            quiet = (frame - pause) * CHUNK
            if quiet >= options.min_silence_duration_ms * rate / 1000:
                return pause, False
            if quiet > _BREATH_SECONDS * rate:
                breath = pause
    return len(probabilities), False


def collect_chunks(
    audio: np.ndarray, chunks: Sequence[Span], sampling_rate: int = SAMPLE_RATE, max_duration: float = math.inf
) -> tuple[list[np.ndarray], list[Chunk]]:
    """The spans `chunks` of `audio`, joined into arrays of up to `max_duration` seconds, and what each holds."""
    arrays = []
    described = []
    offset = 0
    for group in pack(chunks, max_duration * sampling_rate) or [[]]:
        array = np.concatenate([audio[:0], *(audio[span["start"] : span["end"]] for span in group)])
        arrays.append(array)
        described.append(Chunk(offset=offset / sampling_rate, duration=len(array) / sampling_rate, segments=group))
        offset += len(array)
    return arrays, described


def pack(spans: Sequence[Span], size: float) -> list[list[Span]]:
    """`spans` in runs of up to `size` samples. One that is longer stands alone."""
    groups: list[list[Span]] = []
    held = 0
    for span in spans:
        length = span["end"] - span["start"]
        if not groups or held + length > size:
            groups.append([])
            held = 0
        groups[-1].append(span)
        held += length
    return groups
