"""The request for one recording, of any length."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from shardwright.speech.audio import SAMPLE_RATE, AudioSource
from shardwright.speech.engine.background import Background
from shardwright.speech.engine.channel import Channel
from shardwright.speech.engine.cuts import Cut
from shardwright.speech.engine.diarizing import new_diarizer
from shardwright.speech.engine.feed import Feed
from shardwright.speech.engine.request import Client, Host, Request
from shardwright.speech.model import DecodeContext, Probabilities
from shardwright.speech.notice import Notice
from shardwright.speech.speakers.words import with_speakers
from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.transcript.edits import with_leading_space
from shardwright.speech.transcript.transcript import Segment, Transcript, Turn

if TYPE_CHECKING:
    from shardwright.speech.speakers.diarizer import Diarizer


class Progress(NamedTuple):
    """The segments and notices since the last look, the seconds that are done, and whether it has ended."""

    segments: list[Segment]
    notices: list[Notice]
    seconds: float
    done: bool


class Recording(Request[Transcript]):
    """It starts to read when it is submitted. Callers read it by `follow`, or by `take` after each change.

    Its first event is the number of its channels, and the others are cuts. With speakers, the last is their turns, and
    only then are there segments to take. A `diarizer` of the caller's own is only given the sound.

    Attributes:
        source: It is kept until the recording has succeeded.
        probabilities: Those of the languages, once one has been detected for all of it.
    """

    def __init__(
        self,
        source: AudioSource,
        context: DecodeContext,
        language: str | None,
        client: Client | None = None,
        on_change: Callable[[], None] = lambda: None,
        diarizer: Diarizer | None = None,
    ) -> None:
        super().__init__(client, on_change)
        self.source: AudioSource | None = source
        self.probabilities: Probabilities | None = None
        self._context = context
        self._language = language
        self._segments: list[Segment] = []
        self._seconds = 0.0
        self._notices: list[Notice] = []
        self._taken = 0
        self._notices_taken = 0
        self._channels: list[Channel] = []
        self._spoken = Counter[str]()
        self._feed: Feed | None = None
        self._diarizer = new_diarizer(context.options) if context.options.diarize else diarizer
        self._labelled: Iterator[Segment] = iter(())

    def take(self) -> Progress:
        """What is new. It does not wait."""
        # Another thread may be taking a step. In this order, nothing is said to be done before its segments are taken.
        done = self.done
        seconds = self._seconds
        progress = Progress(self._segments[self._taken :], self._notices[self._notices_taken :], seconds, done)
        self._taken += len(progress.segments)
        self._notices_taken += len(progress.notices)
        if self._context.options.diarize:
            return progress._replace(segments=list(self._labelled) if done else [])
        return progress

    def follow(self) -> Generator[Progress, None, None]:
        """Yield each advance as it comes, and raise any error at the end. Closing the generator cancels the work."""
        with self:
            while True:
                yield (progress := self.take())
                if progress.done:
                    break
                self.wait(lambda: len(self._segments) > self._taken or self._seconds != progress.seconds)
        self.result()

    def begin(self, host: Host) -> None:
        super().begin(host)
        if host.model.ranks.rank == 0:
            context = self._context
            detects = self._language is None and context.detects_language and not context.multilingual
            hear = self._diarizer.hear if self._diarizer else None
            self._feed = Feed(context, cast(AudioSource, self.source), detects, host.wake, hear)
        # On a CPU the model has all the cores, and one more thread would only slow it.
        self._background = Background[Cut](host.wake) if host.model.device.type == "cuda" else None

    def poll(self, wanted: int) -> Sequence[Cut | int | list[Turn]]:
        assert self._feed is not None
        if not self._channels:
            return [count] if (count := self._feed.count_channels()) else []
        if self._diarizer and self._context.options.diarize and all(channel.done for channel in self._channels):
            return [self._diarizer.turns()]
        if self.waiting and not self._context.chunked:
            wanted = 0  # A lane holds minutes of audio, so only one waits for a slot.
        rooms = [(channel.room(wanted), channel.resume_at) for channel in self._channels]
        if not any(room for room, _ in rooms):
            return []
        work = functools.partial(self._feed.cut_for, rooms)
        return self._background.poll(work) if self._background else work()

    def receive(self, event: Cut | int | list[Turn]) -> None:
        if isinstance(event, int):
            model = self._host.model
            self._channels = [Channel(model, self._context, self._language, self._collect) for _ in range(event)]
        elif isinstance(event, list):
            transcript = with_speakers(self._conclude(), event, self._context.options.speaker_range[0])
            self._notices += [notice for notice in transcript.notices if notice not in self._notices]
            self._labelled = iter(transcript.segments)
            self.finish(transcript)
        else:
            self._notices += event.notices
            self.run(self._channels[event.channel].receive(event))

    def _collect(self) -> None:
        channels = self._channels
        while (number := self._next_channel()) is not None:
            self._add(channels[number].segments.popleft(), number)
        for number, channel in enumerate(channels):
            self._notices += [dataclasses.replace(notice, channel=self._label(number)) for notice in channel.notices]
            channel.notices.clear()
        self._seconds = min(channel.reached for channel in channels) / SAMPLE_RATE
        if len(channels) == 1:
            self.probabilities = channels[0].probabilities
        if not all(channel.done for channel in channels):
            self._on_change()
            return
        self.source = None  # It may be a large array, and its turn may be far off.
        if self._context.options.diarize:
            self._host.wake()
        else:
            self.finish(self._conclude())

    def _next_channel(self) -> int | None:
        """The channel with the earliest segment, unless another may yet find an earlier one."""
        earliest = [
            (channel.segments[0].start if channel.segments else channel.reached / SAMPLE_RATE, number)
            for number, channel in enumerate(self._channels)
            if channel.segments or not channel.done
        ]
        return number if earliest and self._channels[number := min(earliest)[1]].segments else None

    def _label(self, channel: int) -> int | None:
        return channel if self._context.options.channels == "split" else None

    def _add(self, segment: Segment, channel: int) -> None:
        """Once a second language has been heard, segments say which is theirs."""
        options = self._context.options
        if language := segment.language:
            self._spoken[language] += round((segment.end - segment.start) * SAMPLE_RATE)
        named = language if options.multilingual or len(self._spoken) > 1 else None
        segment = dataclasses.replace(segment, id=len(self._segments), channel=self._label(channel), language=named)
        if self._segments and language and (language not in UNSPACED or options.task == "translate"):
            segment = _spaced(self._segments[-1], segment)
        self._segments.append(segment)

    def _conclude(self) -> Transcript:
        """Where channels or phrases differ in their language, the transcript has the one that is spoken longest."""
        settled = [channel.language for channel in self._channels if channel.language]
        language = max(self._spoken or settled, key=self._spoken.__getitem__, default=None)
        found = [
            channel.probabilities[language]
            for channel in self._channels
            if channel.probabilities and language and channel.language == language
        ]
        segments = self._segments
        if len(self._spoken) > 1:  # Those before the first change could not know that they would need it.
            first = next(iter(self._spoken))
            segments = [dataclasses.replace(each, language=each.language or first) for each in segments]
        return Transcript(
            text="".join(segment.text for segment in self._segments).strip(),
            segments=tuple(segments),
            language=language,
            language_probability=None if self._context.multilingual else max(found, default=None),
            notices=tuple(sorted(self._notices, key=lambda notice: notice.start)),
            duration=(self._channels[0].length or 0) / SAMPLE_RATE,
        )

    def stop_reading(self) -> None:
        if (feed := self._feed) is not None:
            feed.close()

    def finish(self, value: Transcript | None = None, error: Exception | None = None) -> None:
        self.stop_reading()
        self._feed = None
        self._diarizer = None
        self._channels = []
        super().finish(value, error)


def _spaced(last: Segment, segment: Segment) -> Segment:
    """Many tuned models start a window's text with no space, which would join it to the word before."""
    same_window = last.seek is not None and (last.seek, last.channel) == (segment.seek, segment.channel)
    if same_window or last.text[-1].isspace() or segment.text[0].isspace():
        return segment
    return with_leading_space(segment)
