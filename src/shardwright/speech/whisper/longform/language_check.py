"""Searching a window in its own language: detected, or checked against the one before it."""

from __future__ import annotations

from shardwright.speech.coverage import notice_on
from shardwright.speech.model import Prior, Probabilities, Steps, likeliest
from shardwright.speech.notice import Notice
from shardwright.speech.vad.prefetch import can_name_language
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.longform.language import (
    UNSURE,
    best_by_decoding,
    detect,
    groups,
    is_fluent,
    likeliest_languages,
    needs_vote,
    phrase_windows,
    rivals_of,
    short_phrases,
    strays,
    sure_languages,
    vote,
)
from shardwright.speech.whisper.longform.searcher import Found, Searcher, in_slot

_STRAY = 0.25  # A part in which the language is less probable is worth a pass of the encoder.
_ABSENT = 0.05  # The same, where the text's mean log-probability is above the next figure.
_PLAIN_TEXT = -0.37
_SUSPECT = 0.5  # If that pass finds another language more probable than this, each phrase gets one.


class LanguageCheck:
    """Finds the language of the window that follows `prior`.

    Attributes:
        notices: What it was unsure of.
    """

    def __init__(self, context: WhisperContext, prior: Prior) -> None:
        self.notices: list[Notice] = []
        self._context = context
        self._prior = prior
        self._searcher = Searcher(context, prior)

    def search(self, window: Window) -> Steps[tuple[Window, Found]]:
        """The part of `window` before its language changes, and what that decodes to."""
        context = self._context
        prior = self._prior
        decode = self._searcher.decode
        if window.doubtful:  # What Whisper makes of music says nothing of the speech after it.
            return window, (yield from decode(window, None if context.multilingual else prior.language))
        if context.multilingual and not prior.alone:
            parts = phrase_windows(window)
            heard = yield from detect(context, [part.samples for part in parts])
            window, language = _first_run(window, parts, likeliest_languages(parts, heard, prior.language))
            return window, (yield from decode(window, language))
        found = yield from self._detect(window) if prior.language is None else self._go_on(window, prior.language)
        parts = groups(window) if context.second_thoughts and not prior.fixed else []
        if len(parts) <= (prior.language is None and prior.sample is None):  # One part has just been detected.
            return window, found
        return (yield from self._follow_change(window, (yield from in_slot(found)), parts))

    def _go_on(self, window: Window, language: str) -> Steps[Found]:
        """Search `window` in `language`. At the start of a lane that may be out of date, so a sure detection wins."""
        search = self._searcher.search(window, language)

        def keep_unless_sure(probabilities: Probabilities) -> None:
            if max(probabilities.values()) < UNSURE:
                search.language = language

        in_doubt = self._prior.opens_lane and self._context.second_thoughts and not self._prior.fixed
        if in_doubt and window.stretches and can_name_language(window):
            search.language = None
            search.on_language = keep_unless_sure
        return self._searcher.run(window, search)

    def _follow_change(self, window: Window, found: Found, parts: list[Window]) -> Steps[tuple[Window, Found]]:
        """Look for another language in `parts`, by three tests. Each is dearer and surer than the last."""
        context = self._context
        language = str(found.search.language)
        assert found.outcome is not None
        least = _ABSENT if found.result.avg_logprob > _PLAIN_TEXT else _STRAY
        if not (suspects := strays(window, found.outcome, language, parts, least)):
            return window, found
        found = found._replace(outcome=None)
        heard = yield from detect(context, [part.samples for part in suspects])
        if not any(likeliest(each) != language and max(each.values()) > _SUSPECT for each in heard):
            return window, found
        parts = short_phrases(window)
        heard = yield from detect(context, [part.samples for part in parts])
        known = {str(segment.language) for segment in self._prior.segments}
        part, first = _first_run(window, parts, sure_languages(parts, heard, language, known))
        if (part.end, first) == (window.end, language):
            return window, found
        return part, (yield from self._searcher.decode(part, first))

    def _detect(self, window: Window) -> Steps[Found]:
        """Search `window` in the language that is detected, and tell the prior's owner as soon as that is settled."""
        context = self._context
        prior = self._prior
        searcher = self._searcher
        detected: Probabilities = {}

        def is_settled() -> bool:
            return not context.second_thoughts or max(detected.values()) >= UNSURE

        def note_language(probabilities: Probabilities) -> None:
            detected.update(probabilities)
            if is_settled():
                prior.on_language(likeliest(detected), probabilities)

        if prior.sample is not None:
            note_language((yield from detect(context, [prior.sample]))[0])
        search = searcher.search(window, likeliest(detected) if detected else None)
        search.on_language = note_language
        found = yield from searcher.run(window, search)
        if is_settled():
            return found
        can_wait = is_fluent(context, found.result) and len(groups(window)) > 1  # Its parts are checked afterwards.
        if prior.sample is None and not can_wait and needs_vote(window, detected):
            parts = phrase_windows(window)
            detected.update(vote(parts, (yield from detect(context, [part.samples for part in parts]))))
            found = found._replace(outcome=None)
            if search.language != likeliest(detected):
                found = yield from searcher.run(window, search.again(language=likeliest(detected)))
        language = likeliest(detected)
        if rivals := rivals_of(found.search, found.result, detected):
            language = yield from best_by_decoding(found.search, found.result, detected, rivals)
            found = found._replace(outcome=None)
        if detected[language] < 0.5:
            message = f"The language is unsure, and was taken to be {language}."
            self.notices.append(notice_on(window, "doubted", message))
        prior.on_language(language, detected)
        if language == found.search.language:
            return found
        return (yield from searcher.run(window, search.again(language=language)))


def _first_run(window: Window, parts: list[Window], languages: list[str]) -> tuple[Window, str]:
    count = next((index for index, code in enumerate(languages) if code != languages[0]), len(parts))
    return window.part(window.start, parts[count - 1].end), languages[0]
