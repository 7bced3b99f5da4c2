"""One channel of a recording: its windows go to the model, and their segments come back in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardwright.speech.engine.checking import transcribe_checked
from shardwright.speech.engine.feed import Cut
from shardwright.speech.model import DecodeContext, Prior, Probabilities, SpeechModel, Steps
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.segment import Segment
from shardwright.speech.vad.regions import MARGIN
from shardwright.speech.vad.windows import Window, WindowCutter

_LEADING = 224  # No model reads more earlier segments than these.


@dataclass
class _Lane:
    """Windows that are decoded one after another: all of the channel in sequential mode, or a piece in chunked mode.

    Attributes:
        seek: The sample that decoding has reached.
        busy: It has a window with the model.
        segments: What has been decoded, until the lanes before it are done.
        language: That of its last sure speech.
        leading: The last of the segments that the next window follows.
    """

    seek: int = 0
    busy: bool = False
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None
    leading: deque[Segment] = field(default_factory=lambda: deque(maxlen=_LEADING))


class Channel:
    """It takes the feed's cuts, and calls `on_change` when it has got further.

    Attributes:
        language: The one that was given, or was detected for all of it. Parts may yet turn out to be in another.
        probabilities: Those of the languages, from the last detection that speaks for the channel.
        segments: Those that no busy lane comes before, each with its language, for the recording to take.
        notices: Those that the recording has yet to take.
        length: Its samples, once they have all been cut.
    """

    def __init__(
        self, model: SpeechModel, context: DecodeContext, language: str | None, on_change: Callable[[], None]
    ) -> None:
        self.language = language
        self.probabilities: Probabilities | None = None
        self.segments: deque[Segment] = deque()
        self.notices: list[Notice] = []
        self.length: int | None = None
        self._fixed = language is not None
        self._model = model
        self._context = context
        self._on_change = on_change
        self._lanes: deque[_Lane] = deque()
        self._cut_to = 0
        self._detecting = False

    @property
    def reached(self) -> int:
        """The sample before which all segments are known."""
        return self._lanes[0].seek if self._lanes else self._cut_to

    @property
    def resume_at(self) -> int | None:
        """The sample at which the next window starts, or None in chunked mode."""
        return None if self._context.chunked else self.reached

    @property
    def done(self) -> bool:
        """Whether all of it has been transcribed."""
        return self.length is not None and not any(lane.busy for lane in self._lanes)

    def room(self, wanted: int) -> int:
        """How many of `wanted` new windows it can take now."""
        if self.length is not None or self._detecting:
            return 0
        return wanted if self._context.chunked else int(not any(lane.busy for lane in self._lanes))

    def receive(self, cut: Cut) -> Steps[None]:
        """Transcribe what was cut."""
        self._cut_to = cut.seek
        self.length = cut.length
        if cut.window is not None:
            yield from self._transcribe(cut, cut.window)
        elif self._lanes and not self._context.chunked:
            self._lanes[0].seek = cut.seek
        self._collect()

    def _transcribe(self, cut: Cut, piece: Window) -> Steps[None]:
        if self._context.chunked or not self._lanes:
            self._lanes.append(_Lane())
        lane = self._lanes[-1]
        lane.seek = piece.start
        lane.busy = True
        self._detecting = cut.detects
        prior = Prior(
            language=None if cut.detects else lane.language or self.language,
            fixed=self._fixed,
            sample=cut.sample,
            on_language=self._settle_language,
            segments=lane.leading,
        )
        window: Window | None = piece
        while window is not None:
            decoded = yield from transcribe_checked(self._model, self._context, window, prior)
            lane.seek = decoded.seek
            lane.segments += decoded.segments
            self.notices += decoded.notices
            if not window.doubtful:
                lane.leading += decoded.segments
                lane.language = decoded.language
            prior = replace(prior, language=decoded.language, sample=None)
            window = self._rest(piece, lane.seek) if self._context.chunked else None
            if window is not None:
                self._collect()
        lane.busy = False

    def _settle_language(self, language: str, probabilities: Probabilities) -> None:
        self.language = language
        self.probabilities = probabilities
        self._detecting = False
        self._on_change()

    def _rest(self, piece: Window, seek: int) -> Window | None:
        """What is left of a piece from `seek` on, if that may hold words."""
        if piece.stretches is not None and not piece.doubtful:
            spoken = [s for s in piece.part(seek, piece.end).stretches or () if s.start > seek or s.length > MARGIN]
            return piece.part(max(seek, spoken[0].start - MARGIN), piece.end) if spoken else None
        gate = self._context.options.energy_gate
        cutter = WindowCutter(self._context.window_size, gate=gate, at_pauses=False, origin=piece.start)
        cutter.append(piece.samples)
        cutter.complete = True
        cutter.resume(seek)
        while not cutter.exhausted:
            if window := cutter.cut():
                return piece.part(window.start, window.end)
        return None

    def _collect(self) -> None:
        while self._lanes:
            lane = self._lanes[0]
            self.segments += lane.segments
            lane.segments.clear()
            if lane.busy or not self._context.chunked:
                break
            self._lanes.popleft()
        self._on_change()
