"""The searches of a window: what they read first, and when one is made again."""

from __future__ import annotations

import difflib
import functools
from dataclasses import replace
from typing import NamedTuple

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import bare_words, speech_in
from shardwright.speech.model import Prior, Steps
from shardwright.speech.vad.energy import sounding
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result, WhisperContext
from shardwright.speech.whisper.decoding.search import Outcome, Search
from shardwright.speech.whisper.longform.evidence import holds_speech
from shardwright.speech.whisper.model.features import SAMPLES_PER_TIMESTAMP

_SHORTEST_DIVIDED = 4 * SAMPLE_RATE  # Of speech, or else so many lone words.
_FEWEST_DIVIDED = 2
_LONGEST_TAIL = 5 * SAMPLE_RATE  # Of silence: the gate has cut off a longer one.
_TIMESTAMP_SLACK = 15  # Sound often outlasts a closing timestamp by up to 0.3 s, which is less than a word.
_STYLE_PROMPT = " Hello."  # It says only that there are capitals and full stops.
_STYLE_WORDS = 5
_STYLE_COST = 0.5  # In mean log-probability. Punctuation is never certain, so it always costs some.


class Found(NamedTuple):
    """A search that has run, its result, and its slot if it still has one."""

    search: Search
    result: Result
    outcome: Outcome | None


class Searcher:
    """Makes and runs the searches of what follows `prior`."""

    def __init__(self, context: WhisperContext, prior: Prior) -> None:
        self._context = context
        self._vocabulary = context.vocabulary
        self._options = context.options
        self._prior = prior

    def search(self, window: Window, language: str | None) -> Search:
        """The search of `window` in `language`, or in the one that it detects."""
        context = self._context
        search = Search(
            context=context.one_pass if window.doubtful else context,
            features=functools.partial(context.features, window.samples),
            language=language,
            previous=self._earlier_text(window, language),
            seed=window.start,
            min_end_timestamp=self.min_end_timestamp(window),
            divisible=context.second_thoughts and _is_divisible(window),
        )
        return self._prefixed(search) if self._prior.opens and not context.second_thoughts else search

    def _prefixed(self, search: Search) -> Search:
        context = self._context
        opening = [self._vocabulary.first_timestamp] if self._options.timestamps else []
        prefix = opening + context.prefix
        return search.again(context=context, previous=context.before_prefix, prefix=prefix, divisible=False)

    def with_prefix(self, found: Found) -> Steps[Found]:
        """The window's text, starting with the user's prefix.

        Forced words would sway the checks of a window's language and of its speech, so those are made without them.
        """
        search, result, outcome = found
        if not search.prefix:
            search = self._prefixed(search)
            result, outcome = yield from search.run()
        logprobs = [0.0] * len(search.prefix) + list(result.logprobs)
        whole = replace(result, tokens=search.prefix + result.tokens, logprobs=logprobs)
        return Found(replace(search, prefix=[], queries=[]), whole, outcome)  # The prefix's tokens have no queries.

    def run(self, window: Window, search: Search) -> Steps[Found]:
        """Run a search of `window`. Doubtful sound gets one cheap pass, unless that finds words."""
        result, outcome = yield from search.run()
        if window.doubtful and self._deserves_more(window, result, str(search.language)):
            search.context = self._context
            result, outcome = yield from search.run()
        return Found(search, result, outcome)

    def decode(self, window: Window, language: str | None) -> Steps[Found]:
        """Make the search of `window`, and run it."""
        return self.run(window, self.search(window, language))

    def with_punctuation(self, found: Found) -> Steps[Found]:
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
        plain, styled = (bare_words(self._vocabulary.decode(each.tokens)) for each in (result, other))
        alike = difflib.SequenceMatcher(None, plain, styled).ratio() > 0.8
        if (
            alike
            and other.avg_logprob > result.avg_logprob - _STYLE_COST
            and not _is_bare(self._vocabulary.decode(other.tokens))
        ):
            return Found(prompted, other, outcome)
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

    def min_end_timestamp(self, window: Window) -> int | None:
        """For a piece, which ends at a pause: the timestamp token up to which it certainly has sound to transcribe."""
        if not self._prior.final or not self._options.timestamps:
            return None
        samples = window.samples
        sound = sounding(samples[-_LONGEST_TAIL:])
        silent = int(sound[::-1].argmax()) if sound.any() else len(sound)
        return self._vocabulary.first_timestamp + len(samples) // SAMPLES_PER_TIMESTAMP - silent - _TIMESTAMP_SLACK


def in_slot(found: Found) -> Steps[Found]:
    """`found`, with a slot again if it has lost its own."""
    if found.outcome is None:
        (outcome,) = yield [found.search.again(context=found.search.context.one_token, previous=[])]
        return found._replace(outcome=outcome)
    return found


def _is_divisible(window: Window) -> bool:
    lone_words = sum(stretch.word for stretch in window.stretches or ())
    return lone_words >= _FEWEST_DIVIDED or speech_in(window, window.start, window.end) > _SHORTEST_DIVIDED


def _is_bare(text: str) -> bool:
    """Whether a sentence or more has neither a capital nor punctuation, in a script that has capitals."""
    return len(text.split()) >= _STYLE_WORDS and text.islower() and not set(text) & set(".,?!")
