"""One window, from its language and its search to its segments."""

from __future__ import annotations

import difflib
import functools
import itertools
from typing import NamedTuple

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import is_sparse, notice_on, span_of, speech_in
from shardwright.speech.model import Decoded, Prior, Probabilities, Steps, likeliest
from shardwright.speech.notice import Notice
from shardwright.speech.text.normalize import normalize
from shardwright.speech.transcript.transcript import Segment
from shardwright.speech.vad.energy import last_pause, sounding
from shardwright.speech.vad.regions import MARGIN, within
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result, WhisperContext
from shardwright.speech.whisper.decoding.search import Outcome, Search
from shardwright.speech.whisper.decoding.words import add_words, time_words
from shardwright.speech.whisper.longform.evidence import holds_speech, leaves_speech_out
from shardwright.speech.whisper.longform.language import (
    UNSURE,
    best_by_decoding,
    detect,
    groups,
    likeliest_languages,
    needs_vote,
    phrase_windows,
    strays,
    sure_languages,
    vote,
)
from shardwright.speech.whisper.model.features import HOP
from shardwright.speech.whisper.model.vocabulary import SECONDS_PER_TIMESTAMP, WhisperVocabulary

_SAMPLES_PER_TIMESTAMP = round(SAMPLE_RATE * SECONDS_PER_TIMESTAMP)
_SHORTEST_SPLIT = 2 * SAMPLE_RATE
_LONGEST_TAIL = 5 * SAMPLE_RATE  # Of silence: the gate has cut off a longer one.
_TIMESTAMP_SLACK = 15  # Sound often outlasts a closing timestamp by up to 0.3 s, which is less than a word.
_ALWAYS_TIMED = 12 * SAMPLE_RATE  # With more speech, a lost sentence would not show in the length of the text.
_UNTIMED = SAMPLE_RATE * 3 // 10
_STYLE_PROMPT = " Hello."  # It says only that there are capitals and full stops.
_STYLE_WORDS = 5
_STYLE_COST = 0.5  # In mean log-probability. Punctuation is never certain, so it always costs some.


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


class _Found(NamedTuple):
    """A search that has run, its result, and its slot if it still has one."""

    search: Search
    result: Result
    outcome: Outcome | None


class WhisperPassage:
    """Decodes the window that follows `prior`."""

    def __init__(self, context: WhisperContext, prior: Prior) -> None:
        self._context = context
        self._vocabulary = context.vocabulary
        self._options = context.options
        self._prior = prior
        self._notices: list[Notice] = []

    def transcribe(self, window: Window) -> Steps[Decoded]:
        """Decode `window`, or as much of it as is in one language and fits the decoder."""
        window, found = yield from self._search_in_its_language(window)
        while True:
            language = str(found.search.language)
            if not holds_speech(self._context, window, found.result, language):
                if text := self._vocabulary.decode(found.result.tokens).strip()[:60]:
                    message = f'The sound does not seem to be speech, so "{text}" was left out.'
                    self._notices.append(notice_on(window, "dropped", message))
                return Decoded([], language, window.end, self._notices)
            if not window.doubtful:
                found = yield from self._with_punctuation(found)
            parts, resume = self._split(window, found.result)
            if not found.result.overflowed or resume is not None or len(window.samples) <= _SHORTEST_SPLIT:
                return (yield from self._accept(window, found, parts, resume))
            # The rest of the text has no timestamp to go on from, so about half of the window is tried again.
            head = window.samples[: len(window.samples) * 3 // 5]
            window = window.part(window.start, window.start + last_pause(head))
            found = yield from self._run(window, self._search(window, language))

    def _search_in_its_language(self, window: Window) -> Steps[tuple[Window, _Found]]:
        """The part of `window` before its language changes, and what that decodes to."""
        context = self._context
        prior = self._prior
        if window.doubtful:  # What Whisper makes of music says nothing of the speech after it.
            return window, (
                yield from self._run(window, self._search(window, None if context.multilingual else prior.language))
            )
        if context.multilingual and not prior.alone:
            parts = phrase_windows(window)
            heard = yield from detect(context, [part.samples for part in parts])
            window, language = _first_run(window, parts, likeliest_languages(parts, heard, prior.language))
            return window, (yield from self._run(window, self._search(window, language)))
        if prior.language is None:
            found = yield from self._detect(window)
        else:
            found = yield from self._run(window, self._search(window, prior.language))
        parts = groups(window) if context.second_thoughts and not prior.fixed else []
        if len(parts) <= (prior.language is None and prior.sample is None):  # One part has just been detected.
            return window, found
        found = yield from _in_slot(found)
        language = str(found.search.language)
        assert found.outcome is not None
        if not strays(window, found.outcome, language, parts):
            return window, found
        parts = phrase_windows(window)
        heard = yield from detect(context, [part.samples for part in parts])
        known = {str(segment.language) for segment in prior.segments}
        part, first = _first_run(window, parts, sure_languages(parts, heard, language, known))
        if (part.end, first) == (window.end, language):
            return window, found._replace(outcome=None)
        return part, (yield from self._run(part, self._search(part, first)))

    def _detect(self, window: Window) -> Steps[_Found]:
        """Search `window` in the language that is detected, and tell the prior's owner as soon as that is settled."""
        context = self._context
        prior = self._prior
        detected: Probabilities = {}

        def is_settled() -> bool:
            return not context.second_thoughts or max(detected.values()) >= UNSURE

        def note_language(probabilities: Probabilities) -> None:
            detected.update(probabilities)
            if is_settled():
                prior.on_language(likeliest(detected), probabilities)

        if prior.sample is not None:
            note_language((yield from detect(context, [prior.sample]))[0])
        search = self._search(window, likeliest(detected) if detected else None)
        search.on_language = note_language
        found = yield from self._run(window, search)
        if is_settled():
            return found
        if prior.sample is None and needs_vote(window, detected):
            parts = phrase_windows(window)
            detected.update(vote(parts, (yield from detect(context, [part.samples for part in parts]))))
            if search.language != likeliest(detected):
                found = yield from self._run(window, search.again(language=likeliest(detected)))
        language = likeliest(detected)
        if not is_settled():
            language = yield from best_by_decoding(found.search, found.result, detected)
            if detected[language] < 0.5:
                self._notices.append(
                    notice_on(window, "doubted", f"The language is unsure, and was taken to be {language}.")
                )
        prior.on_language(language, detected)
        if language == found.search.language:
            return found._replace(outcome=None)
        return (yield from self._run(window, search.again(language=language)))

    def _search(self, window: Window, language: str | None) -> Search:
        context = self._context
        return Search(
            context=context.one_pass if window.doubtful else context,
            features=functools.partial(context.features, window.samples),
            language=language,
            previous=self._earlier_text(window, language),
            seed=window.start,
            min_end_timestamp=self._min_end_timestamp(window),
        )

    def _run(self, window: Window, search: Search) -> Steps[_Found]:
        result, outcome = yield from search.run()
        if window.doubtful and self._deserves_more(window, result, str(search.language)):
            search.context = self._context
            result, outcome = yield from search.run()
        return _Found(search, result, outcome)

    def _with_punctuation(self, found: _Found) -> Steps[_Found]:
        """large-v3-turbo writes some windows in lower case with no punctuation, unless a prompt shows it otherwise."""
        search, result, _ = found
        if (
            search.previous
            or not self._context.expects_punctuation
            or not _is_bare(self._vocabulary.decode(result.tokens))
        ):
            return found
        prompted = search.again(previous=self._vocabulary.encode(_STYLE_PROMPT))
        other, outcome = yield from prompted.run()
        plain, styled = (
            normalize(self._vocabulary.decode(each.tokens), search.language).split() for each in (result, other)
        )
        alike = difflib.SequenceMatcher(None, plain, styled).ratio() > 0.8
        if (
            alike
            and other.avg_logprob > result.avg_logprob - _STYLE_COST
            and not _is_bare(self._vocabulary.decode(other.tokens))
        ):
            return _Found(prompted, other, outcome)
        return found._replace(outcome=outcome)

    def _deserves_more(self, window: Window, result: Result, language: str) -> bool:
        """Whether a cheap pass found words, and the beams that were asked for or a retry would improve on it."""
        looped = not result.ended and self._context.needs_fallback(result)
        return (looped or self._options.beam_size > 1) and holds_speech(self._context, window, result, language)

    def _earlier_text(self, window: Window, language: str | None) -> list[int]:
        """What `window` reads first. Whisper would carry earlier text on into noise, or into another language."""
        context = self._context
        if self._prior.alone:
            return []
        if window.doubtful:
            return context.standing_prompt
        previous = list(context.opening_prompt)
        for segment in self._prior.segments:
            trusted = (segment.temperature or 0) <= context.trusted_temperature and not context.is_doubtful(segment)
            if self._options.condition_on_previous_text and trusted and segment.language == language:
                previous += segment.tokens
            else:
                previous = []
        return (
            context.standing_prompt
            + previous[max(0, len(context.standing_prompt) + len(previous) - context.max_context) :]
        )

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

    def _accept(self, window: Window, found: _Found, parts: list[list[int]], resume: int | None) -> Steps[Decoded]:
        context = self._context
        language = str(found.search.language)
        segments = [self._segment(window, found.result, tokens) for tokens in parts]
        segments = [segment for segment in segments if segment.text.strip()]
        seek = window.end if resume is None else min(window.start + resume * _SAMPLES_PER_TIMESTAMP, window.end)
        written = window.part(window.start, seek)
        if segments and context.is_doubtful(found.result):
            self._notices.append(
                notice_on(written, "doubted", "The model was unsure of this text, or repeated itself.")
            )
        if not segments or not (self._options.word_timestamps or _may_have_skipped(written, found.search, segments)):
            return Decoded(segments, language, seek, self._notices)
        outcome = (yield from _in_slot(found)).outcome
        assert outcome is not None
        span = (window.start / SAMPLE_RATE, window.end / SAMPLE_RATE)
        if not self._options.word_timestamps:
            tokens = [token for segment in segments for token in self._vocabulary.text_tokens(segment.tokens)]
            words = [word for word, _ in time_words([], tokens, outcome.forced_pass, context, language, span)]
            return Decoded(segments, language, seek, self._notices, words)
        last_speech = self._prior.segments[-1].end if self._prior.segments else 0.0
        segments = add_words(segments, outcome.forced_pass, context, language, span, last_speech)
        if resume is not None and (word_end := round(segments[-1].end * SAMPLE_RATE)) > window.start + HOP:
            seek = word_end
        return Decoded(segments, language, seek, self._notices)

    def _early_end(self, window: Window, tokens: list[int]) -> int | None:
        """The closing timestamp, if Whisper stopped there with speech still to come."""
        closed = tokens and self._vocabulary.is_timestamp(tokens[-1])
        step = tokens[-1] - self._vocabulary.first_timestamp if closed else 0
        return step if step > 0 and leaves_speech_out(window, window.start + step * _SAMPLES_PER_TIMESTAMP) else None

    def _segment(self, window: Window, result: Result, tokens: list[int]) -> Segment:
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
        )


def _in_slot(found: _Found) -> Steps[_Found]:
    """`found`, with a slot again if it has lost its own."""
    if found.outcome is None:
        (outcome,) = yield [found.search.again(context=found.search.context.one_token, previous=[])]
        return found._replace(outcome=outcome)
    return found


def _first_run(window: Window, parts: list[Window], languages: list[str]) -> tuple[Window, str]:
    count = next((index for index, code in enumerate(languages) if code != languages[0]), len(parts))
    return window.part(window.start, parts[count - 1].end), languages[0]


def _is_bare(text: str) -> bool:
    """Whether a sentence or more has neither a capital nor punctuation, in a script that has capitals."""
    return len(text.split()) >= _STYLE_WORDS and text.islower() and not set(text) & set(".,?!")


def _may_have_skipped(window: Window, search: Search, segments: list[Segment]) -> bool:
    """Whether the words should be timed, for the engine to hold them against the speech.

    Whisper passes over a sentence that it has just read or written, and its segment's times then cover that too.
    """
    speech = speech_in(window, window.start, window.end)
    if not speech:
        return False
    untimed = speech - sum(speech_in(window, *span_of(segment)) for segment in segments)
    return (
        bool(search.previous)
        or speech > _ALWAYS_TIMED
        or untimed > _UNTIMED
        or any(is_sparse(window, each) for each in segments)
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
