"""The side of a recording that reads it and cuts it into windows. It runs on rank 0 alone."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE, AudioSource, stream_audio, stream_channels
from shardwright.speech.audio.read_ahead import ReadAhead
from shardwright.speech.engine.cuts import Cut, LanePlanner
from shardwright.speech.model import DecodeContext
from shardwright.speech.notice import Notice
from shardwright.speech.vad.crosstalk import without_crosstalk
from shardwright.speech.vad.prefetch import ENOUGH, HORIZON, Prefetcher
from shardwright.speech.vad.voice_filter import VoiceFilter
from shardwright.speech.vad.windows import WindowCutter

_ONE_LANE = 4  # A recording of up to so many windows' length would gain little from lanes, and is decoded in sequence.


class Feed:
    """It starts to read at once, and calls `on_audio` from another thread when more has come.

    If it `detects`, it seeks speech for each channel's language until it has found enough. `on_block` is given all the
    sound that it takes, in the thread that cuts. If that gives True, other work gets a step before more is read.
    """

    def __init__(
        self,
        context: DecodeContext,
        source: AudioSource,
        detects: bool,
        on_audio: Callable[[], None],
        on_block: Callable[[np.ndarray], bool] | None = None,
    ) -> None:
        self._context = context
        self._on_audio = on_audio
        self._on_block = on_block
        self._notices: deque[Notice] = deque()
        self._reader = ReadAhead(self._blocks(source), context.window_size // SAMPLE_RATE + 2, on_audio)
        self._cutters: list[WindowCutter] = []
        self._prefetchers: dict[int, Prefetcher] = {}
        self._prefetched_to = defaultdict[int, int](lambda: 0 if detects else sys.maxsize)
        self._most_speech = defaultdict[int, int](int)
        self._planners: list[LanePlanner] = []  # With none, each channel is one lane.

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
        """0 until enough audio has come to say how it is cut."""
        while not self._cutters or self._may_need_lanes():
            if not self._read() or not self._cutters:
                return 0
        if self._context.chunked or (self._context.options.mode == "lanes" and self._is_long()):
            for cutter in self._cutters:
                cutter.make_final()
                self._planners.append(LanePlanner(self._context))
        return len(self._cutters)

    def _may_need_lanes(self) -> bool:
        return self._context.options.mode == "lanes" and not self._cutters[0].has_all and not self._is_long()

    def _is_long(self) -> bool:
        cutter = self._cutters[0]
        return cutter.length - cutter.upcoming > _ONE_LANE * self._context.window_size

    def cut_for(self, rooms: Sequence[tuple[int, int | None]]) -> list[Cut]:
        """Cut each channel up to as often as it has room for, from where it resumes."""
        cuts = []
        for channel, (room, resume_at) in enumerate(rooms):
            for _ in range(room):
                if (cut := self._next(channel, resume_at)) is None:
                    break
                cuts.append(replace(cut, notices=tuple(self._notices.popleft() for _ in range(len(self._notices)))))
                if cut.length is not None or cut.detects:
                    break
        return cuts

    def _next(self, channel: int, resume_at: int | None) -> Cut | None:
        if not self._planners:
            return self.cut(channel, resume_at)
        return self._planners[channel].next_cut(lambda: self.cut(channel, None))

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
            sample = prefetcher.sample(self._context.window_size)
            cut = Cut(channel, cutter.seek, prefetcher.first, detects=True, sample=sample)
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
        if block is not None and self._on_block and self._on_block(block):
            self._on_audio()
            return False
        return block is not None or self._reader.exhausted

    def _new_cutter(self) -> WindowCutter:
        options = self._context.options
        return WindowCutter(
            self._context.window_size,
            gate=options.energy_gate,
            at_pauses=not options.timestamps,
            clips=options.clip_timestamps,
            voice=VoiceFilter(careful=options.vad_filter is None) if options.detects_voice else None,
            final=False,
        )
