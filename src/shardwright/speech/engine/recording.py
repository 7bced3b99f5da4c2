"""The request for one recording, of any length."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence

from shardwright.speech.audio import SAMPLE_RATE, AudioSource
from shardwright.speech.engine.background import Background
from shardwright.speech.engine.scheduler import Client, Request, Scheduler
from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.transcript.transcript import Segment, Transcript
from shardwright.speech.whisper.decoding.search import Probabilities, Rules, Search
from shardwright.speech.whisper.longform.channel import Channel
from shardwright.speech.whisper.longform.feed import Cut, Feed


class Recording(Request[Cut | int]):
    """It starts to read at once. `on_change` is called, within a step, when it has got further or is done.

    Its first news is the number of its channels.

    Attributes:
        source: Kept until it has succeeded.
        segments: Those known so far.
        seconds: How much of it is done.
        language: The one that was given, or was detected for all of it, once that is known.
        probabilities: Of the languages, from the first detection on speech.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        client: Client,
        rules: Rules,
        source: AudioSource,
        language: str | None,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(client)
        self.source: AudioSource | None = source
        self.segments: list[Segment] = []
        self.seconds = 0.0
        self.language = language
        self.probabilities: Probabilities | None = None
        self.transcript: Transcript | None = None
        self._rules = rules
        self._on_change = on_change
        self._channels: list[Channel] = []
        self._spoken = Counter[str]()
        detects = language is None and not rules.multilingual
        self._feed = Feed(rules, source, detects, scheduler.wake) if scheduler.reads_audio else None
        # On a CPU the model has all the cores, and one more thread would only slow it.
        self._background = Background[Cut](scheduler.wake) if rules.runtime.device.type == "cuda" else None

    def poll(self, wanted: int) -> Sequence[Cut | int]:
        assert self._feed is not None
        if not self._channels:
            return [count] if (count := self._feed.count_channels()) else []
        rooms = [(channel.room(wanted), channel.resume_at) for channel in self._channels]
        if not any(room for room, _ in rooms):
            return []
        work = functools.partial(self._feed.cut_for, rooms)
        return self._background.poll(work) if self._background else work()

    def receive(self, news: Cut | int) -> None:
        if isinstance(news, int):
            self._channels = [Channel(self._rules, self.language, self._submit, self._collect) for _ in range(news)]
        else:
            self._channels[news.channel].receive(news)
            self._collect()

    def _submit(self, search: Search, urgent: bool) -> None:
        (self.waiting.appendleft if urgent else self.waiting.append)(search)

    def _collect(self) -> None:
        channels = self._channels
        while (number := self._next_speaker()) is not None:
            self._add(*channels[number].segments.popleft(), number)
        self.seconds = min(channel.reached for channel in channels) / SAMPLE_RATE
        if len(channels) == 1:
            self.language = channels[0].language
            self.probabilities = channels[0].probabilities
        if not all(channel.done for channel in channels):
            return self._on_change()
        self.transcript = self._conclude()
        self.source = None  # It may be a large array, and its turn may be far off.
        self.finish()

    def _next_speaker(self) -> int | None:
        """The channel with the earliest segment, unless another may yet find an earlier one."""
        earliest = [
            (channel.segments[0][0].start if channel.segments else channel.reached / SAMPLE_RATE, number)
            for number, channel in enumerate(self._channels)
            if channel.segments or not channel.done
        ]
        return number if earliest and self._channels[number := min(earliest)[1]].segments else None

    def _add(self, segment: Segment, language: str, channel: int) -> None:
        options = self._rules.options
        number = channel if options.channels == "split" else None
        segment = dataclasses.replace(segment, id=len(self.segments), channel=number)
        if self.segments and (language not in UNSPACED or options.task == "translate"):
            segment = _spaced(self.segments[-1], segment)
        self.segments.append(segment)
        self._spoken[language] += round((segment.end - segment.start) * SAMPLE_RATE)

    def _conclude(self) -> Transcript:
        """Where channels or phrases differ in their language, the transcript has the one that is spoken longest."""
        settled = [channel.language for channel in self._channels if channel.language and not self._rules.multilingual]
        language = max(settled or self._spoken, key=self._spoken.__getitem__, default=self.language)
        found = [channel.probabilities[language] for channel in self._channels if channel.probabilities and language]
        return Transcript(
            text="".join(segment.text for segment in self.segments).strip(),
            segments=tuple(self.segments),
            language=language,
            language_probability=None if self._rules.multilingual else max(found, default=None),
            duration=(self._channels[0].length or 0) / SAMPLE_RATE,
        )

    def stop_reading(self) -> None:
        if (feed := self._feed) is not None:
            feed.close()

    def finish(self, error: Exception | None = None) -> None:
        super().finish(error)
        self._channels = []
        self._feed = None
        self._on_change()


def _spaced(last: Segment, segment: Segment) -> Segment:
    """Many tuned models start a window's text with no space, which would join it to the word before."""
    same_window = (last.seek, last.channel) == (segment.seek, segment.channel)
    if same_window or last.text[-1].isspace() or segment.text[0].isspace():
        return segment
    words = segment.words
    if words:
        words = (dataclasses.replace(words[0], word=" " + words[0].word), *words[1:])
    return dataclasses.replace(segment, text=" " + segment.text, words=words)
