"""One channel of a recording: its windows become searches, and their results segments in order."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.transcript.transcript import Segment
from shardwright.speech.vad.regions import MARGIN
from shardwright.speech.vad.windows import Window, WindowCutter
from shardwright.speech.whisper.decoding.search import Probabilities, Reread, Result, Rules, Search, likeliest
from shardwright.speech.whisper.decoding.words import add_words
from shardwright.speech.whisper.longform.evidence import holds_speech
from shardwright.speech.whisper.longform.feed import Cut
from shardwright.speech.whisper.longform.language import (
    detections,
    likeliest_languages,
    needs_vote,
    phrase_windows,
    vote,
)
from shardwright.speech.whisper.longform.passage import Passage


class Channel:
    """In sequential mode it has one passage, which waits for each window; in chunked mode, one for each piece.

    Args:
        rules: The model, and the options.
        language: Its code, or None to detect it.
        submit: Queues a search. With `True` it goes before the others.
        on_change: Called after each result.

    Attributes:
        language: The one for all of it, once that is known.
        probabilities: Of the languages, from the first detection on speech.
        segments: Those that no open passage comes before, each with its language, for the recording to take.
        length: Its samples, once they have all been cut.
    """

    def __init__(
        self,
        rules: Rules,
        language: str | None,
        submit: Callable[[Search, bool], None],
        on_change: Callable[[], None],
    ) -> None:
        self.language = language
        self.probabilities: Probabilities | None = None
        self.segments: deque[tuple[Segment, str]] = deque()
        self.length: int | None = None
        self._rules = rules
        self._submit = submit
        self._on_change = on_change
        self._chunked = rules.options.mode == "chunked"
        self._passages: deque[Passage] = deque([] if self._chunked else [Passage(rules, language)])
        self._cut_to = 0
        self._detecting = False

    @property
    def reached(self) -> int:
        """The sample before which all segments are known."""
        return self._passages[0].seek if self._passages else self._cut_to

    @property
    def resume_at(self) -> int | None:
        """In sequential mode, where the next window starts."""
        return None if self._chunked else self.reached

    @property
    def done(self) -> bool:
        """Whether all of it has been transcribed."""
        return self.length is not None and not any(passage.window for passage in self._passages)

    def room(self, wanted: int) -> int:
        """How many of `wanted` new windows it can take now."""
        if self.length is not None or self._detecting:
            return 0
        return wanted if self._chunked else int(self._passages[0].window is None)

    def receive(self, cut: Cut) -> None:
        """Start on what was cut."""
        self._cut_to = cut.seek
        self.length = cut.length
        if self._chunked and cut.window:
            self._passages.append(Passage(self._rules, self.language, cut.window.start))
        elif not self._chunked:
            self._passages[0].seek = cut.window.start if cut.window else cut.seek
        if (window := cut.window) is None:
            return self._collect()
        passage = self._passages[-1]
        piece = window if self._chunked else None
        passage.window = window
        self._detecting = cut.detects
        if not cut.detects:
            self._begin(passage, piece, self.language, urgent=False)
        elif cut.sample is None:
            self._search(passage, piece, None, urgent=False)
        else:
            self._detect(passage, piece, [Window(0, cut.sample)], urgent=False)

    def _detect(self, passage: Passage, piece: Window | None, parts: list[Window], urgent: bool) -> None:
        """Settle the language on `parts`, and then search the passage's window."""

        def begin(found: list[Probabilities]) -> None:
            self._settle_language(vote(parts, found))
            self._search(passage, piece, self.language, urgent=True)

        for search in detections(self._rules, [part.samples for part in parts], begin):
            self._submit(search, urgent)

    def _begin(self, passage: Passage, piece: Window | None, language: str | None, urgent: bool) -> None:
        """Search the passage's window, or as much of it as is in one language."""
        window = passage.window
        assert window is not None
        if not self._rules.multilingual:
            return self._search(passage, piece, language, urgent)
        if window.doubtful:
            return self._search(passage, piece, None, urgent)
        parts = phrase_windows(window)

        def search_first_language(found: list[Probabilities]) -> None:
            self.probabilities = self.probabilities or found[0]
            languages = likeliest_languages(parts, found, passage.language)
            count = next((index for index, code in enumerate(languages) if code != languages[0]), len(parts))
            passage.window = window.part(window.start, parts[count - 1].end)
            self._search(passage, piece, languages[0], urgent=True)

        for search in detections(self._rules, [part.samples for part in parts], search_first_language):
            self._submit(search, urgent)

    def _search(self, passage: Passage, piece: Window | None, language: str | None, urgent: bool) -> None:
        window = passage.window
        assert window is not None
        detected: Probabilities = {}

        def note_language(probabilities: Probabilities) -> None:
            detected.update(probabilities)
            # What Whisper makes of music says nothing of the speech after it.
            if not window.doubtful and not needs_vote(window, probabilities):
                self._settle_language(probabilities)

        def conclude(search: Search, result: Result, reread: Reread) -> None:
            spoken = language or likeliest(detected)
            if detected and needs_vote(window, detected):
                self._detect(passage, piece, phrase_windows(window), urgent=True)
            elif search.rules is not self._rules and self._deserves_more(window, result, spoken):
                search.rules = self._rules
                self._submit(search, True)
            else:
                self._accept(passage, piece, spoken, result, reread)

        search = Search(
            rules=self._rules.one_pass if window.doubtful else self._rules,
            features=functools.partial(self._rules.features, window.samples),
            on_result=conclude,
            language=language,
            on_language=note_language,
            context=passage.context(language),
            seed=window.start,
            min_end_timestamp=passage.min_end_timestamp(),
        )
        self._submit(search, urgent)

    def _deserves_more(self, window: Window, result: Result, language: str) -> bool:
        """Whether a cheap pass found words, and the beams that were asked for or a retry would improve on it."""
        rules = self._rules
        looped = not result.ended and rules.needs_fallback(result)
        return (looped or rules.options.beam_size > 1) and holds_speech(rules, window, result, language)

    def _settle_language(self, probabilities: Probabilities) -> None:
        self.language = likeliest(probabilities)
        self.probabilities = probabilities
        self._detecting = False
        self._on_change()

    def _accept(self, passage: Passage, piece: Window | None, language: str, result: Result, reread: Reread) -> None:
        assert passage.window is not None
        span = (passage.window.start / SAMPLE_RATE, passage.window.end / SAMPLE_RATE)

        def time_words(segments: list[Segment], last_speech: float) -> list[Segment]:
            return add_words(segments, reread, self._rules, language, span, last_speech)

        passage.accept(result, language, time_words)
        if passage.window:
            self._search(passage, piece, language, urgent=True)
        elif piece and (rest := self._rest(piece, passage.seek)):
            passage.window = rest
            self._begin(passage, piece, language, urgent=True)
        self._collect()
        self._on_change()

    def _rest(self, piece: Window, seek: int) -> Window | None:
        """What is left of a piece from `seek` on, if that may hold words."""
        if piece.stretches is not None and not piece.doubtful:
            spoken = [s for s in piece.part(seek, piece.end).stretches or () if s.start > seek or s.length > MARGIN]
            return piece.part(max(seek, spoken[0].start - MARGIN), piece.end) if spoken else None
        gate = self._rules.options.energy_gate
        cutter = WindowCutter(self._rules.window_size, gate=gate, at_pauses=False, origin=piece.start)
        cutter.append(piece.samples)
        cutter.complete = True
        cutter.resume(seek)
        while not cutter.exhausted:
            if window := cutter.cut():
                return piece.part(window.start, window.end)
        return None

    def _collect(self) -> None:
        while self._passages:
            passage = self._passages[0]
            self.segments += passage.segments
            passage.segments.clear()
            if passage.window or not self._chunked:
                return
            self._passages.popleft()
