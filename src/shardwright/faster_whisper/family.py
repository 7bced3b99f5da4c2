"""Whisper as faster-whisper runs it: with `hallucination_silence_threshold`, and a prefix only at 0 s."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from shardwright.faster_whisper.context import FasterWhisperContext
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.model import Decoded, Prior, Steps
from shardwright.speech.transcript.segment import Segment
from shardwright.speech.vad.silero import CHUNK, Silero
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.family import Whisper

# openai-whisper's signs of an invented word, which faster-whisper follows.
_UNLIKELY = 0.15
_SHORTEST_WORD = 0.133
_COST_OF_HASTE = 15  # For each second under that.
_LONGEST_WORD = 2.0
_JUDGED_WORDS = 8
_SUSPECT_COST = 3
_EDGE = 2.0  # So many seconds at either end of a window may be cut-off sound, and count as silence.
_STOCK_PHRASE = 4  # Words, as in "Thank you for watching".
_FRAME = CHUNK / SAMPLE_RATE
_FAINT_VOICE = 0.25
_VOICE_A_WORD = 0.08  # Seconds. The fastest speech has more.
_SLACK = 0.1


class FasterWhisper(Whisper):
    """The family behind `WhisperModel`."""

    def transcribe(self, context: WhisperContext, window: Window, prior: Prior) -> Steps[Decoded]:
        assert isinstance(context, FasterWhisperContext)
        opens = bool(context.prefix) and window.start == 0
        decoded = yield from super().transcribe(context, window, replace(prior, opens=opens))
        if context.silence_threshold is not None and decoded.segments:
            voice = np.asarray(Silero().feed(np.pad(window.samples, (0, -len(window.samples) % CHUNK))))
            suspects = [is_suspect(segment, voice, window.start / SAMPLE_RATE) for segment in decoded.segments]
            suspects[0] &= not opens
            spoken_to = prior.segments[-1].end if prior.segments else 0.0
            decoded = without_inventions(context, window, decoded, suspects, spoken_to)
        return decoded


def without_inventions(
    context: FasterWhisperContext, window: Window, decoded: Decoded, suspects: list[bool], spoken_to: float
) -> Decoded:
    """`decoded` up to its first suspect segment that has silence on both sides, to go on from where that began.

    Args:
        context: It has the least seconds that count as silence.
        window: What was decoded.
        decoded: Its segments, with their words.
        suspects: Whether each of them may be invented.
        spoken_to: The second at which the text before the window ends.
    """
    silence = context.silence_threshold
    assert silence is not None
    start = window.start / SAMPLE_RATE
    segments = decoded.segments

    def until(index: int, seconds: float) -> Decoded:
        seek = min(max(round(seconds * SAMPLE_RATE), window.start + 1), window.end)
        return decoded._replace(segments=segments[:index], seek=seek)

    if suspects[0] and segments[0].start - start > silence:
        return until(0, segments[0].start)  # It is heard again, without the silence before it.
    ends = [spoken_to, *(segment.end for segment in segments)]
    starts = [*(segment.start for segment in segments), window.end / SAMPLE_RATE]
    for index, segment in itertools.compress(enumerate(segments), suspects):
        before = segment.start - ends[index] > silence or segment.start < max(silence, start + _EDGE)
        at_edge = starts[-1] - segment.end < _EDGE
        after = starts[index + 1] - segment.end > silence or any(suspects[index + 1 : index + 2]) or at_edge
        if before and after:
            is_last = context.duration - segment.end < silence
            return until(index, context.duration if is_last else max(start + 1, segment.start))
    return decoded


def is_suspect(segment: Segment, voice: np.ndarray, origin: float) -> bool:
    """Whether it has too little voice for its words, and they are few, or unlikely, or too short or long to be said.

    faster-whisper goes by the words alone. Ours are timed more tightly, so many true ones would seem too short.

    Args:
        segment: It has its words.
        voice: The probability of speech in each of the detector's frames.
        origin: The second at which those start.
    """
    words = [word for word in segment.words or () if any(map(str.isalnum, word.word))]
    first = max(round((segment.start - _SLACK - origin) / _FRAME), 0)
    last = round((segment.end + _SLACK - origin) / _FRAME)
    if np.count_nonzero(voice[first:last] > _FAINT_VOICE) * _FRAME > _VOICE_A_WORD * len(words):
        return False
    cost = 0.0
    for word in words[:_JUDGED_WORDS]:
        seconds = word.end - word.start
        cost += max(_SHORTEST_WORD - seconds, 0) * _COST_OF_HASTE + max(seconds - _LONGEST_WORD, 0)
        if word.probability < _UNLIKELY:
            cost += 1
    return len(words) <= _STOCK_PHRASE or cost >= _SUSPECT_COST
