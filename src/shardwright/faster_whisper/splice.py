"""Spans of a recording end to end, as faster-whisper decodes them, and the way back to the recording's clock."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from shardwright.faster_whisper.results import Segment, Word
from shardwright.faster_whisper.vad import Span, collect_chunks
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.transcript import transcript
from shardwright.speech.whisper.model.features import HOP

_ROUNDING = 0.006  # The engine's times are rounded, so one at a joint may lie this many seconds to either side.


class Splice:
    """The `spans` of `audio`, or all of it for None.

    Attributes:
        samples: What the engine hears.
        duration: The seconds of the whole recording.
    """

    def __init__(self, audio: np.ndarray, spans: Sequence[Span] | None = None) -> None:
        self.samples = audio if spans is None else collect_chunks(audio, spans)[0][0]
        self.duration = len(audio) / SAMPLE_RATE
        self._spans = spans or [Span(start=0, end=len(audio))]
        lengths = (span["end"] - span["start"] for span in self._spans[:-1])
        self._joints = [sample / SAMPLE_RATE for sample in itertools.accumulate(lengths, initial=0)]

    def restore(self, segment: transcript.Segment) -> Segment:
        """One of the engine's segments in faster-whisper's form, with the recording's own times."""
        assert segment.seek is not None
        words = None if segment.words is None else [self._word(word) for word in segment.words]
        inside = segment.start + _ROUNDING
        window = segment.seek * HOP / SAMPLE_RATE
        return Segment(
            id=segment.id + 1,
            seek=round(self._time(window, window + HOP / SAMPLE_RATE) * SAMPLE_RATE / HOP),
            start=words[0].start if words else self._time(segment.start, inside),
            end=words[-1].end if words else self._time(segment.end, max(segment.end - _ROUNDING, inside)),
            text=segment.text,
            tokens=list(segment.tokens),
            avg_logprob=cast(float, segment.avg_logprob),
            compression_ratio=cast(float, segment.compression_ratio),
            no_speech_prob=cast(float, segment.no_speech_prob),
            words=words,
            temperature=segment.temperature,
        )

    def _word(self, word: transcript.Word) -> Word:
        middle = (word.start + word.end) / 2  # A word across a joint would else last for the whole pause.
        return Word(self._time(word.start, middle), self._time(word.end, middle), word.word, word.probability)

    def _time(self, seconds: float, anchor: float) -> float:
        """`seconds` on the recording's clock, within the span that holds `anchor`."""
        index = bisect.bisect_right(self._joints, anchor) - 1
        start = self._spans[index]["start"] / SAMPLE_RATE
        end = self._spans[index]["end"] / SAMPLE_RATE
        return round(min(start + max(seconds - self._joints[index], 0), end), 3)
