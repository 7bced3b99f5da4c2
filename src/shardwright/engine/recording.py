"""The request for one recording, of any length."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from shardwright.engine.channel import Channel, Cut
from shardwright.engine.scheduler import Client, Request, Scheduler
from shardwright.engine.search import Rules, Search
from shardwright.speech.audio import SAMPLE_RATE, AudioSource, stream_audio
from shardwright.speech.read_ahead import ReadAhead
from shardwright.speech.transcript import Segment, Transcript


class Recording(Request[Cut]):
    """It starts to read at once. `on_change` is called, within a step, when it has got further or is done.

    Attributes:
        source: Kept until it has succeeded.
        segments: Those known so far.
        seconds: How much of it is done.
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
        self.transcript: Transcript | None = None
        self._wake = scheduler.wake
        self._on_change = on_change
        self._channels = [Channel(rules, language, self._submit, self._collect)]
        self._reader: ReadAhead[np.ndarray] | None = None
        if scheduler.reads_audio:
            self._reader = ReadAhead(stream_audio(source), rules.window_size // SAMPLE_RATE + 2, scheduler.wake)

    def poll(self, wanted: int) -> list[Cut]:
        (channel,), cuts = self._channels, list[Cut]()
        for _ in range(channel.room(wanted)):
            if not self._read(channel):
                break
            cuts.append(channel.cut())
            if cuts[-1].length is not None:
                break
        return cuts

    def _read(self, channel: Channel) -> bool:
        """Pass on audio until `channel` can cut, if there is that much."""
        assert self._reader is not None
        while channel.cutter.needs_audio:
            if (block := self._reader.take()) is not None:
                channel.cutter.append(block)
            elif self._reader.exhausted:
                channel.cutter.complete = True
            else:
                return False
        return True

    def receive(self, news: Cut) -> None:
        self._channels[0].receive(news)
        self._collect()

    def _submit(self, search: Search, urgent: bool) -> None:
        (self.waiting.appendleft if urgent else self.waiting.append)(search)

    def _collect(self) -> None:
        (channel,) = self._channels
        while channel.segments:
            self.segments.append(dataclasses.replace(channel.segments.popleft(), id=len(self.segments)))
        self.seconds = channel.reached / SAMPLE_RATE
        if not channel.done:
            return self._on_change()
        self.transcript = Transcript(
            text="".join(segment.text for segment in self.segments).strip(),
            segments=tuple(self.segments),
            language=channel.language,
            language_probability=channel.language_probability,
            duration=(channel.length or 0) / SAMPLE_RATE,
        )
        self.source = None  # It may be a large array, and its turn may be far off.
        self.finish()

    def stop_reading(self) -> None:
        if self._reader is not None:
            self._reader.close()

    def finish(self, error: Exception | None = None) -> None:
        super().finish(error)
        self._channels = []
        self._on_change()
