"""One stretch of audio, decoded window after window."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.transcript.transcript import Segment
from shardwright.speech.vad.energy import last_pause, sounding
from shardwright.speech.vad.regions import MARGIN, within
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.search import Result, Rules
from shardwright.speech.whisper.longform.evidence import holds_speech, leaves_speech_out
from shardwright.speech.whisper.model.features import HOP
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP, WhisperVocabulary

_SAMPLES_PER_TIMESTAMP = round(SAMPLE_RATE * SECONDS_PER_TIMESTAMP)
_SHORTEST_SPLIT = 2 * SAMPLE_RATE
_LONGEST_TAIL = 5 * SAMPLE_RATE  # Of silence: the gate has cut off a longer one.
_TIMESTAMP_SLACK = 15  # Sound often outlasts a closing timestamp by up to 0.3 s, which is less than a word.


def split_at_timestamps(tokens: list[int], vocabulary: WhisperVocabulary) -> tuple[list[list[int]], int | None]:
    """A window's tokens as segments, and the timestamp to go on from, or None to go on from the window's end.

    Two timestamps in a row close one segment and open the next. Text after the last pair was cut off by the window's
    end, and is left for the next window, unless a lone timestamp closes it.
    """
    timed = [vocabulary.is_timestamp(token) for token in tokens]
    edges = [0, *(index for index in range(1, len(tokens)) if timed[index - 1] and timed[index])]
    whole = len(edges) == 1 or timed[-2:] == [False, True]
    segments = [tokens[start:end] for start, end in itertools.pairwise([*edges, len(tokens)] if whole else edges)]
    return segments, None if whole else segments[-1][-1] - vocabulary.first_timestamp


class Passage:
    """A whole recording in sequential mode, or one of its pieces in chunked mode.

    Attributes:
        window: The one that is being decoded, if any.
        segments: What has been decoded, each with its language, for the recording to collect.
        seek: The sample that decoding has reached.
        language: That of its last sure speech, or the one that was given.
    """

    def __init__(self, rules: Rules, language: str | None, seek: int = 0) -> None:
        self.language = language
        self.window: Window | None = None
        self.segments: list[tuple[Segment, str]] = []
        self.seek = seek
        self._rules = rules
        self._vocabulary = rules.vocabulary
        self._options = rules.options
        self._carried = rules.standing_prompt
        self._previous = rules.opening_prompt
        self._last_speech = 0.0

    def context(self, language: str | None) -> list[int]:
        """The earlier text that `window` reads. Whisper would carry it on into noise, or into another language."""
        assert self.window is not None
        if self.window.doubtful:
            return self._carried
        if language != self.language and self._previous is not self._rules.opening_prompt:
            self._previous = []
        return self._carried + self._previous

    def min_end_timestamp(self) -> int | None:
        """For a piece, which ends at a pause: the timestamp token up to which it certainly has sound to transcribe."""
        if self.window is None or self._options.mode != "chunked" or not self._options.timestamps:
            return None
        samples = self.window.samples
        sound = sounding(samples[-_LONGEST_TAIL:])
        silent = int(sound[::-1].argmax()) if sound.any() else len(sound)
        return self._vocabulary.first_timestamp + len(samples) // _SAMPLES_PER_TIMESTAMP - silent - _TIMESTAMP_SLACK

    def accept(self, result: Result, language: str, add_words: Callable[[list[Segment], float], list[Segment]]) -> None:
        """Turn the window's result into segments, and move on. `window` is left set if a part must be tried again."""
        window = self.window
        options = self._options
        assert window is not None
        if not holds_speech(self._rules, window, result, language):
            self._move_to(window.end)
            return
        parts = [result.tokens]
        resume = None
        if options.timestamps:
            parts, resume = split_at_timestamps(result.tokens, self._vocabulary)
        if resume is not None and result.ended and (earliest := self.min_end_timestamp()) is not None:
            rest = result.tokens[sum(map(len, parts)) :]
            if len(rest) > 1 or rest[0] >= earliest:  # The piece's end cut nothing off.
                parts = [*parts, rest]
                resume = None
        if resume is None and options.timestamps:
            resume = self._early_end(window, result.tokens)
        if result.overflowed and resume is None and len(window.samples) > _SHORTEST_SPLIT:
            # The rest of the text has no timestamp to go on from, so about half of the window is tried again.
            head = window.samples[: len(window.samples) * 3 // 5]
            self.window = window.part(window.start, window.start + last_pause(head))
            return
        segments = [self._segment(window, result, tokens, language) for tokens in parts]
        segments = [segment for segment in segments if segment.text.strip()]
        seek = window.end if resume is None else min(window.start + resume * _SAMPLES_PER_TIMESTAMP, window.end)
        if options.word_timestamps and segments:
            segments = add_words(segments, self._last_speech)
            self._last_speech = segments[-1].end
            if resume is not None and (word_end := round(self._last_speech * SAMPLE_RATE)) > window.start + HOP:
                seek = word_end
        if not window.doubtful:
            self._remember(segments, language, result.temperature)
        self.segments += [(segment, language) for segment in segments]
        self._move_to(seek)

    def _early_end(self, window: Window, tokens: list[int]) -> int | None:
        """The closing timestamp, if Whisper stopped there with speech still to come."""
        closed = tokens and self._vocabulary.is_timestamp(tokens[-1])
        step = tokens[-1] - self._vocabulary.first_timestamp if closed else 0
        return step if step > 0 and leaves_speech_out(window, window.start + step * _SAMPLES_PER_TIMESTAMP) else None

    def _remember(self, segments: list[Segment], language: str, temperature: float) -> None:
        self.language = language
        if self._options.condition_on_previous_text and temperature <= self._rules.trusted_temperature:
            previous = [*self._previous, *(token for segment in segments for token in segment.tokens)]
            self._previous = previous[max(0, len(self._carried) + len(previous) - self._rules.max_context) :]
        else:
            self._previous = []

    def _move_to(self, seek: int) -> None:
        self.seek = seek
        self.window = None

    def _segment(self, window: Window, result: Result, tokens: list[int], language: str) -> Segment:
        def sample(token: list[int], otherwise: int) -> int:
            if token and self._options.timestamps and self._vocabulary.is_timestamp(token[0]):
                step = token[0] - self._vocabulary.first_timestamp
                return min(window.start + step * _SAMPLES_PER_TIMESTAMP, window.end)
            return otherwise

        start, end = _fit_to_speech(window, sample(tokens[:1], window.start), sample(tokens[-1:], window.end))
        return Segment(
            id=0,  # The recording numbers them.
            seek=window.start // HOP,
            start=round(start / SAMPLE_RATE, 3),
            end=round(end / SAMPLE_RATE, 3),
            text=self._vocabulary.decode(tokens),
            tokens=tuple(tokens),
            temperature=result.temperature,
            avg_logprob=result.avg_logprob,
            compression_ratio=result.compression_ratio,
            no_speech_prob=result.no_speech_prob,
            language=language if self._options.multilingual else None,
        )


def _fit_to_speech(window: Window, start: int, end: int) -> tuple[int, int]:
    """A segment's ends, without the long pauses that Whisper counts as part of it."""
    heard = () if window.doubtful else within(window.stretches or (), start, end)
    # Whisper's times are rough, so a segment may have the fringe of its neighbour's speech.
    heard = tuple(part for part in heard if part.length > MARGIN or (start < part.start and part.end < end))
    if any(part.clear for part in heard):  # Beside plain speech, a short and weak stretch is a note of music.
        heard = tuple(part for part in heard if part.clear or part.word or part.length >= SAMPLE_RATE)
    if not heard:
        return start, end
    first = heard[0].start - MARGIN
    last = heard[-1].end + MARGIN
    return first if first - start > MARGIN else start, last if end - last > MARGIN else end
