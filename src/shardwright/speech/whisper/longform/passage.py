"""One window, from its search to its segments."""

from __future__ import annotations

import itertools

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import is_sparse, notice_on, span_of, speech_in, unwritten, written_spans
from shardwright.speech.model import Decoded, Prior, Steps
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.transcript import Segment
from shardwright.speech.vad.energy import last_pause
from shardwright.speech.vad.regions import MARGIN, within
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.attention import kept_queries
from shardwright.speech.whisper.decoding.context import Result, WhisperContext
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.decoding.words import add_words, rough_words, words_of
from shardwright.speech.whisper.longform.evidence import holds_speech, leaves_speech_out
from shardwright.speech.whisper.longform.language_check import LanguageCheck
from shardwright.speech.whisper.longform.scores import scored_segments
from shardwright.speech.whisper.longform.searcher import Found, Searcher, in_slot
from shardwright.speech.whisper.model.features import HOP, SAMPLES_PER_TIMESTAMP
from shardwright.speech.whisper.model.vocabulary import WhisperVocabulary

_SHORTEST_SPLIT = 2 * SAMPLE_RATE
_LONG_SEGMENT = 10 * SAMPLE_RATE  # With more speech, a lost sentence would not show in the length of its text.
_LONG_WINDOW = 20 * SAMPLE_RATE
_UNTIMED = SAMPLE_RATE * 3 // 10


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
    """Decodes the window that follows `prior`."""

    def __init__(self, context: WhisperContext, prior: Prior) -> None:
        self._context = context
        self._vocabulary = context.vocabulary
        self._options = context.options
        self._prior = prior
        self._searcher = Searcher(context, prior)
        self._notices: list[Notice] = []
        self._is_fragment = prior.again  # It may end within a sentence, whose start Whisper then tends to leave out.

    def transcribe(self, window: Window) -> Steps[Decoded]:
        """Decode `window`, or as much of it as is in one language and fits the decoder."""
        check = LanguageCheck(self._context, self._prior)
        window, found = yield from check.search(window)
        self._notices += check.notices
        while True:
            language = str(found.search.language)
            if not holds_speech(self._context, window, found.result, language):
                if text := self._vocabulary.decode(found.result.tokens).strip()[:60]:
                    message = f'The sound does not seem to be speech, so "{text}" was left out.'
                    self._notices.append(notice_on(window, "dropped", message))
                return Decoded([], language, window.end, self._notices)
            if self._prior.opens:
                found = yield from self._searcher.with_prefix(found)
            elif not window.doubtful:
                found = yield from self._searcher.with_punctuation(found)
            parts, resume = self._split(window, found.result)
            cut_short = found.result.overflowed and resume is None and len(window.samples) > _SHORTEST_SPLIT
            if not (cut_short or found.search.needs_dividing(found.result)):
                return (yield from self._accept(window, found, parts, resume))
            if cut_short:  # The rest of the text has no timestamp to go on from.
                head = window.samples[: len(window.samples) * 3 // 5]
                window = window.part(window.start, window.start + last_pause(head))
            else:
                window = window.halves()[0]
                self._is_fragment = True
            found = yield from self._searcher.decode(window, language)

    def _split(self, window: Window, result: Result) -> tuple[list[list[int]], int | None]:
        """The tokens of each segment, and the timestamp to go on from, or None to go on from the window's end."""
        if not self._options.timestamps:
            return [result.tokens], None
        parts, resume = split_at_timestamps(result.tokens, self._vocabulary)
        if resume is not None and result.ended and (earliest := self._searcher.min_end_timestamp(window)) is not None:
            rest = result.tokens[sum(map(len, parts)) :]
            if len(rest) > 1 or rest[0] >= earliest:  # The piece's end cut nothing off.
                parts = [*parts, rest]
                resume = None
        return parts, self._early_end(window, result.tokens) if resume is None else resume

    def _accept(self, window: Window, found: Found, parts: list[list[int]], resume: int | None) -> Steps[Decoded]:
        context = self._context
        language = str(found.search.language)
        segments = []
        places = []  # Where their text tokens are in the result.
        for tokens, first in zip(parts, itertools.accumulate(map(len, parts), initial=0), strict=False):
            segment = self._segment(window, found.result, tokens)
            if segment.text.strip():
                segments.append(segment)
                places += [index for index, token in enumerate(tokens, first) if self._vocabulary.is_text(token)]
        seek = window.end if resume is None else min(window.start + resume * SAMPLES_PER_TIMESTAMP, window.end)
        written = window.part(window.start, seek)
        if segments and context.is_doubtful(found.result):
            self._notices.append(
                notice_on(written, "doubted", "The model was unsure of this text, or repeated itself.")
            )
        logprobs = [found.result.logprobs[index] for index in places]
        if context.scores_tokens:
            segments = scored_segments(segments, logprobs, self._vocabulary)
        is_timed = self._options.word_timestamps or self._is_fragment
        if not segments or not (is_timed or _may_have_skipped(written, found.search, segments)):
            return Decoded(segments, language, seek, self._notices)
        queries = kept_queries(found.search, places)
        rough = None if is_timed else rough_words(segments, logprobs, queries, found.search, window)
        if rough and not any(unwritten(written, written_spans(itertools.chain(*rough)))):
            return Decoded(segments, language, seek, self._notices, rough)
        outcome = (yield from in_slot(found)).outcome
        assert outcome is not None
        if not self._options.word_timestamps:
            words = words_of(segments, logprobs, found.search, outcome.forced_pass, window)
            return Decoded(segments, language, seek, self._notices, words)
        timed = add_words(segments, logprobs, queries, found.search, outcome.forced_pass, written)
        return Decoded(timed, language, seek, self._notices)

    def _early_end(self, window: Window, tokens: list[int]) -> int | None:
        """The closing timestamp, if Whisper stopped there with speech still to come."""
        closed = tokens and self._vocabulary.is_timestamp(tokens[-1])
        step = tokens[-1] - self._vocabulary.first_timestamp if closed else 0
        return step if step > 0 and leaves_speech_out(window, window.start + step * SAMPLES_PER_TIMESTAMP) else None

    def _segment(self, window: Window, result: Result, tokens: list[int]) -> Segment:
        def sample(token: list[int], otherwise: int) -> int:
            if token and self._options.timestamps and self._vocabulary.is_timestamp(token[0]):
                step = token[0] - self._vocabulary.first_timestamp
                return min(window.start + step * SAMPLES_PER_TIMESTAMP, window.end)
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
        )


def _may_have_skipped(window: Window, search: Search, segments: list[Segment]) -> bool:
    """Whether the words should be timed, for the engine to hold them against the speech.

    Whisper passes over a sentence that it has just read or written, and its segment's times then cover that too.
    """
    speech = speech_in(window, window.start, window.end)
    if not speech:
        return False
    spoken = [speech_in(window, *span_of(segment)) for segment in segments]
    if search.previous or speech > _LONG_WINDOW or max(spoken) > _LONG_SEGMENT or speech - sum(spoken) > _UNTIMED:
        return True
    return any(is_sparse(window, segment) for segment in segments)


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
