"""One stretch of audio, decoded window after window."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.model import Decoded, Probabilities, Steps, likeliest
from shardwright.speech.transcript.transcript import Segment
from shardwright.speech.vad.energy import last_pause, sounding
from shardwright.speech.vad.regions import MARGIN, within
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result, WhisperContext
from shardwright.speech.whisper.decoding.search import ForcedPass, Search
from shardwright.speech.whisper.decoding.words import add_words
from shardwright.speech.whisper.longform.evidence import holds_speech, leaves_speech_out
from shardwright.speech.whisper.longform.language import detect, likeliest_languages, needs_vote, phrase_windows, vote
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


class WhisperPassage:
    """Windows that follow each other, each of which reads the text of those before it.

    Args:
        context: The model, and the options.
        language: The one that is known so far, if any is.
        on_language: Called with the probabilities of the languages, when they were detected on sure speech.
    """

    def __init__(
        self, context: WhisperContext, language: str | None, on_language: Callable[[Probabilities], None]
    ) -> None:
        self._language = language
        self._on_language = on_language
        self._context = context
        self._vocabulary = context.vocabulary
        self._options = context.options
        self._carried = context.standing_prompt
        self._previous = context.opening_prompt
        self._last_speech = 0.0

    def transcribe(self, window: Window, language: str | None) -> Steps[Decoded]:
        """Decode `window`, or as much of it as is in one language and fits the decoder."""
        if self._context.multilingual:
            window, language = yield from self._first_language(window)
        while True:
            result, language, forced_pass = yield from self._search(window, language)
            if not holds_speech(self._context, window, result, language):
                return Decoded([], language, window.end)
            parts, resume = self._split(window, result)
            if not result.overflowed or resume is not None or len(window.samples) <= _SHORTEST_SPLIT:
                return self._accept(window, result, language, parts, resume, forced_pass)
            # The rest of the text has no timestamp to go on from, so about half of the window is tried again.
            head = window.samples[: len(window.samples) * 3 // 5]
            window = window.part(window.start, window.start + last_pause(head))

    def _first_language(self, window: Window) -> Steps[tuple[Window, str | None]]:
        """The part of `window` before its language changes, and that language."""
        if window.doubtful:
            return window, None
        parts = phrase_windows(window)
        found = yield from detect(self._context, [part.samples for part in parts])
        languages = likeliest_languages(parts, found, self._language)
        count = next((index for index, code in enumerate(languages) if code != languages[0]), len(parts))
        return window.part(window.start, parts[count - 1].end), languages[0]

    def _search(self, window: Window, language: str | None) -> Steps[tuple[Result, str, ForcedPass]]:
        context = self._context
        detected: Probabilities = {}

        def note_language(probabilities: Probabilities) -> None:
            detected.update(probabilities)
            # What Whisper makes of music says nothing of the speech after it.
            if not window.doubtful and not needs_vote(window, probabilities):
                self._on_language(probabilities)

        search = Search(
            context=context.one_pass if window.doubtful else context,
            features=functools.partial(context.features, window.samples),
            language=language,
            on_language=note_language,
            previous=self._earlier_text(window, language),
            seed=window.start,
            min_end_timestamp=self._min_end_timestamp(window),
        )
        result, forced_pass = yield from search.run()
        if detected and needs_vote(window, detected):
            parts = phrase_windows(window)
            voted = vote(parts, (yield from detect(context, [part.samples for part in parts])))
            self._on_language(voted)
            return (yield from self._search(window, likeliest(voted)))
        language = language or likeliest(detected)
        if window.doubtful and self._deserves_more(window, result, language):
            search.context = context
            result, forced_pass = yield from search.run()
        return result, language, forced_pass

    def _deserves_more(self, window: Window, result: Result, language: str) -> bool:
        """Whether a cheap pass found words, and the beams that were asked for or a retry would improve on it."""
        looped = not result.ended and self._context.needs_fallback(result)
        return (looped or self._options.beam_size > 1) and holds_speech(self._context, window, result, language)

    def _earlier_text(self, window: Window, language: str | None) -> list[int]:
        """What `window` reads first. Whisper would carry earlier text on into noise, or into another language."""
        if window.doubtful:
            return self._carried
        if language != self._language and self._previous is not self._context.opening_prompt:
            self._previous = []
        return self._carried + self._previous

    def _min_end_timestamp(self, window: Window) -> int | None:
        """For a piece, which ends at a pause: the timestamp token up to which it certainly has sound to transcribe."""
        if not self._context.chunked or not self._options.timestamps:
            return None
        samples = window.samples
        sound = sounding(samples[-_LONGEST_TAIL:])
        silent = int(sound[::-1].argmax()) if sound.any() else len(sound)
        return self._vocabulary.first_timestamp + len(samples) // _SAMPLES_PER_TIMESTAMP - silent - _TIMESTAMP_SLACK

    def _split(self, window: Window, result: Result) -> tuple[list[list[int]], int | None]:
        """The tokens of each segment, and the timestamp to go on from, or None to go on from the window's end."""
        if not self._options.timestamps:
            return [result.tokens], None
        parts, resume = split_at_timestamps(result.tokens, self._vocabulary)
        if resume is not None and result.ended and (earliest := self._min_end_timestamp(window)) is not None:
            rest = result.tokens[sum(map(len, parts)) :]
            if len(rest) > 1 or rest[0] >= earliest:  # The piece's end cut nothing off.
                parts = [*parts, rest]
                resume = None
        return parts, self._early_end(window, result.tokens) if resume is None else resume

    def _accept(
        self,
        window: Window,
        result: Result,
        language: str,
        parts: list[list[int]],
        resume: int | None,
        forced_pass: ForcedPass,
    ) -> Decoded:
        segments = [self._segment(window, result, tokens, language) for tokens in parts]
        segments = [segment for segment in segments if segment.text.strip()]
        seek = window.end if resume is None else min(window.start + resume * _SAMPLES_PER_TIMESTAMP, window.end)
        if self._options.word_timestamps and segments:
            span = (window.start / SAMPLE_RATE, window.end / SAMPLE_RATE)
            segments = add_words(segments, forced_pass, self._context, language, span, self._last_speech)
            self._last_speech = segments[-1].end
            if resume is not None and (word_end := round(self._last_speech * SAMPLE_RATE)) > window.start + HOP:
                seek = word_end
        if not window.doubtful:
            self._remember(segments, language, result.temperature)
        return Decoded(segments, language, seek)

    def _early_end(self, window: Window, tokens: list[int]) -> int | None:
        """The closing timestamp, if Whisper stopped there with speech still to come."""
        closed = tokens and self._vocabulary.is_timestamp(tokens[-1])
        step = tokens[-1] - self._vocabulary.first_timestamp if closed else 0
        return step if step > 0 and leaves_speech_out(window, window.start + step * _SAMPLES_PER_TIMESTAMP) else None

    def _remember(self, segments: list[Segment], language: str, temperature: float) -> None:
        self._language = language
        if self._options.condition_on_previous_text and temperature <= self._context.trusted_temperature:
            previous = [*self._previous, *(token for segment in segments for token in segment.tokens)]
            self._previous = previous[max(0, len(self._carried) + len(previous) - self._context.max_context) :]
        else:
            self._previous = []

    def _segment(self, window: Window, result: Result, tokens: list[int], language: str) -> Segment:
        def sample(token: list[int], otherwise: int) -> int:
            if token and self._options.timestamps and self._vocabulary.is_timestamp(token[0]):
                step = token[0] - self._vocabulary.first_timestamp
                return min(window.start + step * _SAMPLES_PER_TIMESTAMP, window.end)
            return otherwise

        start, end = _fit_to_speech(window, sample(tokens[:1], window.start), sample(tokens[-1:], window.end))
        return Segment(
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
