"""One channel of a recording: its windows become searches, and their results segments in order."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from shardwright.engine.passage import Passage
from shardwright.engine.search import Reread, Result, Rules, Search
from shardwright.engine.words import add_words
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.languages import UNSPACED
from shardwright.speech.transcript import Segment
from shardwright.speech.windows import Window, WindowCutter


@dataclass(frozen=True)
class Cut:
    """What a channel's cutter did: it reached `seek`, perhaps with a window. `length` is given once it is exhausted."""

    seek: int
    window: Window | None = None
    length: int | None = None


class Channel:
    """In sequential mode it has one passage, which waits for each window; in chunked mode, one for each piece.

    Args:
        rules: The model, and the options.
        language: Its code, or None to detect it.
        submit: Queues a search. With `True` it goes before the others.
        on_change: Called after each result.

    Attributes:
        cutter: Used on rank 0 alone.
        segments: Those that no open passage comes before, for the recording to take.
        length: Its samples, once they have all been cut.
    """

    def __init__(
        self,
        rules: Rules,
        language: str | None,
        submit: Callable[[Search, bool], None],
        on_change: Callable[[], None],
    ) -> None:
        options = rules.options
        self.language = language
        self.language_probability: float | None = None
        self.segments: deque[Segment] = deque()
        self.length: int | None = None
        self._rules = rules
        self._submit = submit
        self._on_change = on_change
        self._chunked = options.mode == "chunked"
        self.cutter = WindowCutter(
            rules.window_size,
            gate=options.energy_gate,
            at_pauses=self._chunked or not options.timestamps,
            clips=options.clip_timestamps,
        )
        self._passages: deque[Passage] = deque([] if self._chunked else [Passage(rules)])
        self._cut_to = 0
        self._detecting = False
        self._last: Segment | None = None

    @property
    def reached(self) -> int:
        """The sample before which all segments are known."""
        return self._passages[0].seek if self._passages else self._cut_to

    @property
    def done(self) -> bool:
        """Whether all of it has been transcribed."""
        return self.length is not None and not any(passage.window for passage in self._passages)

    def room(self, wanted: int) -> int:
        """How many of `wanted` new windows it can take now. The first speaks for the language of the others."""
        if self.length is not None or self._detecting:
            return 0
        if self._chunked:
            return wanted if self.language else 1
        return int(self._passages[0].window is None)

    def cut(self) -> Cut:
        """Cut once, on rank 0. The cutter must not need audio."""
        if self.cutter.exhausted:
            return Cut(self.cutter.seek, length=self.cutter.length)
        window = self.cutter.cut()
        return Cut(self.cutter.seek, window)

    def receive(self, cut: Cut) -> None:
        """Start on what was cut."""
        self._cut_to = cut.seek
        self.length = cut.length
        if self._chunked and cut.window:
            self._continue_piece(Passage(self._rules, cut.window.start), cut.window, first=True)
        elif not self._chunked:
            self._passages[0].seek = cut.window.start if cut.window else cut.seek
            if cut.window:
                self._search(self._passages[0], cut.window, None, urgent=False)
        self._collect()

    def _continue_piece(self, passage: Passage, piece: Window, first: bool = False) -> None:
        """Search what is left of a piece, if that holds sound."""
        if first:
            self._passages.append(passage)
        gate = self._rules.options.energy_gate
        cutter = WindowCutter(self._rules.window_size, gate=gate, at_pauses=False, origin=piece.start)
        cutter.append(piece.samples)
        cutter.complete = True
        cutter.seek = passage.seek
        while not cutter.exhausted:
            if window := cutter.cut():
                return self._search(passage, window, piece, urgent=not first)

    def _search(self, passage: Passage, window: Window, piece: Window | None, urgent: bool) -> None:
        passage.window = window
        self._detecting = self.language is None
        search = Search(
            rules=self._rules,
            features=functools.partial(self._rules.features, window.samples),
            on_result=functools.partial(self._accept, passage, piece),
            language=self.language,
            on_language=self._set_language,
            context=passage.context(),
            seed=window.start,
            min_end_timestamp=passage.min_end_timestamp(),
        )
        self._submit(search, urgent)

    def _set_language(self, language: str, probability: float) -> None:
        self.language = language
        self.language_probability = probability
        self._detecting = False

    def _accept(self, passage: Passage, piece: Window | None, result: Result, reread: Reread) -> None:
        assert passage.window is not None
        span = (passage.window.start / SAMPLE_RATE, passage.window.end / SAMPLE_RATE)

        def time_words(segments: list[Segment], last_speech: float) -> list[Segment]:
            return add_words(segments, reread, self._rules, str(self.language), span, last_speech)

        passage.accept(result, time_words)
        if passage.window:
            self._search(passage, passage.window, piece, urgent=True)
        elif piece:
            self._continue_piece(passage, piece)
        else:
            self.cutter.seek = passage.seek
        self._collect()
        self._on_change()

    def _collect(self) -> None:
        while self._passages:
            passage = self._passages[0]
            for segment in passage.segments:
                self._last = self._spaced(segment)
                self.segments.append(self._last)
            passage.segments.clear()
            if passage.window or not self._chunked:
                return
            self._passages.popleft()

    def _spaced(self, segment: Segment) -> Segment:
        """Many tuned models start a window's text with no space, which would join it to the word before."""
        if (last := self._last) is None or last.seek == segment.seek:
            return segment
        unspaced = self.language in UNSPACED and self._rules.options.task != "translate"
        if unspaced or last.text[-1].isspace() or segment.text[0].isspace():
            return segment
        words = segment.words
        if words:
            words = (dataclasses.replace(words[0], word=" " + words[0].word), *words[1:])
        return dataclasses.replace(segment, text=" " + segment.text, words=words)
