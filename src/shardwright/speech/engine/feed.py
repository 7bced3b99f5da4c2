"""The side of a recording that reads it and cuts it into windows. It runs on rank 0 alone."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE, AudioSource, stream_audio, stream_channels
from shardwright.speech.audio.read_ahead import ReadAhead
from shardwright.speech.model import DecodeContext
from shardwright.speech.notice import Notice
from shardwright.speech.vad.crosstalk import without_crosstalk
from shardwright.speech.vad.prefetch import ENOUGH, HORIZON, Prefetcher
from shardwright.speech.vad.voice_filter import VoiceFilter
from shardwright.speech.vad.windows import Window, WindowCutter


@dataclass(frozen=True)
class Cut:
    """What one channel's cutter did.

    Attributes:
        channel: Its number.
        seek: The sample that it reached.
        window: What it cut, unless it only passed over some audio.
        detects: The language is to be detected now, for this window and those after it.
        sample: Surer speech than the window's, to detect it on.
        length: The channel's samples, once they have all been cut.
        notices: What the reader has said since the last cut, of any channel.
    """

    channel: int
    seek: int
    window: Window | None = None
    detects: bool = False
    sample: np.ndarray | None = None
    length: int | None = None
    notices: tuple[Notice, ...] = ()


class Feed:
    """It starts to read at once, and calls `on_audio` from another thread when more has come.

    If it `detects`, it seeks speech for each channel's language until it has found enough.
    """

    def __init__(
        self, context: DecodeContext, source: AudioSource, detects: bool, on_audio: Callable[[], None]
    ) -> None:
        self._context = context
        self._notices: deque[Notice] = deque()
        self._reader = ReadAhead(self._blocks(source), context.window_size // SAMPLE_RATE + 2, on_audio)
        self._cutters: list[WindowCutter] = []
        self._prefetchers: dict[int, Prefetcher] = {}
        self._prefetched_to = defaultdict[int, int](lambda: 0 if detects else sys.maxsize)
        self._most_speech = defaultdict[int, int](int)

    def _blocks(self, source: AudioSource) -> Generator[np.ndarray, None, None]:
        options = self._context.options
        stream = stream_channels if options.channels == "split" else stream_audio
        blocks = stream(
            source,
            track=options.track,
            sample_rate=options.sample_rate,
            allow_damage=options.allow_damage,
            on_notice=self._notices.append,
        )
        return without_crosstalk(blocks) if options.channels == "split" and options.detects_voice else blocks

    def count_channels(self) -> int:
        """0 until the first audio has come."""
        if not self._cutters:
            self._read()
        return len(self._cutters)

    def cut_for(self, rooms: Sequence[tuple[int, int | None]]) -> list[Cut]:
        """Cut each channel up to as often as it has room for, from where it resumes."""
        cuts = []
        for channel, (room, resume_at) in enumerate(rooms):
            for _ in range(room):
                if (cut := self.cut(channel, resume_at)) is None:
                    break
                cuts.append(replace(cut, notices=tuple(self._notices.popleft() for _ in range(len(self._notices)))))
                if cut.length is not None or cut.detects:
                    break
        return cuts

    def cut(self, channel: int, resume_at: int | None) -> Cut | None:
        """Cut once, or give None if that must wait for audio or for another channel."""
        cutter = self._cutters[channel]
        if channel not in self._prefetchers:
            if resume_at is not None:
                cutter.resume(resume_at)
            if not self._supply(cutter):
                return None
            if cutter.exhausted:
                return Cut(channel, cutter.seek, length=cutter.length)
            window = cutter.cut()
            if window is None or window.doubtful or window.end <= self._prefetched_to[channel]:
                return Cut(channel, cutter.seek, window)
            self._prefetchers[channel] = Prefetcher(window, cutter)
        prefetcher = self._prefetchers[channel]
        while not prefetcher.done:
            if not self._supply(prefetcher.cutter):
                return None
            if not prefetcher.done:
                prefetcher.advance()
        del self._prefetchers[channel]
        if prefetcher.speech <= self._most_speech[channel]:
            cut = Cut(channel, cutter.seek, prefetcher.first)
        else:
            cut = Cut(channel, cutter.seek, prefetcher.first, True, prefetcher.sample(self._context.window_size))
            self._most_speech[channel] = prefetcher.speech
        self._prefetched_to[channel] = prefetcher.cutter.upcoming if prefetcher.speech < ENOUGH else sys.maxsize
        return cut

    def close(self) -> None:
        """Stop reading. Any thread may call it."""
        self._reader.close()

    def _supply(self, cutter: WindowCutter) -> bool:
        """Read until `cutter` can cut. A silent channel waits for a busy one, which would else hold all the audio."""
        most = HORIZON + 2 * self._context.window_size
        while cutter.needs_audio:
            busy = (other for index, other in enumerate(self._cutters) if index not in self._prefetchers)
            if any(other.ahead > most for other in busy) or not self._read():
                return False
        return True

    def _read(self) -> bool:
        block = self._reader.take()
        planes = [] if block is None else list(np.atleast_2d(block))
        self._cutters = self._cutters or [self._new_cutter() for _ in planes]
        prefetching = [(channel, prefetcher.cutter) for channel, prefetcher in self._prefetchers.items()]
        for channel, cutter in [*enumerate(self._cutters), *prefetching]:
            cutter.complete = self._reader.exhausted
            if planes:
                cutter.append(planes[channel])
        return block is not None or self._reader.exhausted

    def _new_cutter(self) -> WindowCutter:
        options = self._context.options
        chunked = self._context.chunked
        return WindowCutter(
            self._context.window_size,
            gate=options.energy_gate,
            at_pauses=chunked or not options.timestamps,
            clips=options.clip_timestamps,
            voice=VoiceFilter(careful=options.vad_filter is None) if options.detects_voice else None,
            final=chunked,
        )
