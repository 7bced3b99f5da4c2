"""One channel of a recording: its windows go to the model, and their segments come back in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardwright.speech.engine.checking import transcribe_checked
from shardwright.speech.engine.cuts import Cut
from shardwright.speech.model import DecodeContext, Prior, Probabilities, SpeechModel, Steps
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.segment import Segment
from shardwright.speech.vad.regions import MARGIN
from shardwright.speech.vad.windows import Window, WindowCutter

_LEADING = 224  # No model reads more earlier segments than these.


@dataclass
class _Lane:
    """Windows that are decoded one after another: all of the channel, a few pieces, or in chunked mode one.

    Attributes:
        number: As its cuts give it.
        cuts: The one that is with the model and those that wait, each with the channel's language when it was cut.
        seek: The sample that decoding has reached.
        segments: What has been decoded, until the lanes before it are done.
        language: That of its last sure speech.
        leading: The last of the segments that the next window follows.
    """

    number: int | None
    cuts: deque[tuple[Cut, str | None]] = field(default_factory=deque)
    seek: int = 0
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
        self._in_pieces = context.chunked
        # The prefix belongs to the first window that gives any text, so until then they are decoded in turn.
        self._opening = bool((context.options.prefix or "").strip())

    @property
    def reached(self) -> int:
        """The sample before which all segments are known."""
        return next((lane.seek for lane in self._lanes if lane.cuts or not self._in_pieces), self._cut_to)

    @property
    def resume_at(self) -> int | None:
        """The sample at which the next window starts, or None if that is the last one's end."""
        return None if self._in_pieces else self.reached

    @property
    def done(self) -> bool:
        """Whether all of it has been transcribed."""
        return self.length is not None and not any(lane.cuts for lane in self._lanes)

    def room(self, wanted: int) -> int:
        """How many of `wanted` new windows it can take now."""
        if self.length is not None or self._detecting:
            return 0
        return wanted if self._in_pieces and not self._opening else int(not any(lane.cuts for lane in self._lanes))

    def receive(self, cut: Cut) -> Steps[None]:
        """Transcribe what was cut, or leave it to its lane if that is busy."""
        self._cut_to = cut.seek
        self.length = cut.length
        if cut.window is not None:
            self._in_pieces = cut.lane is not None
            self._detecting = cut.detects
            if not self._lanes or self._lanes[-1].number != cut.lane:
                self._lanes.append(_Lane(cut.lane))
            lane = self._lanes[-1]
            lane.cuts.append((cut, self.language))
            if len(lane.cuts) == 1:
                yield from self._work_through(lane)
        elif self._lanes and not self._in_pieces:
            self._lanes[0].seek = cut.seek
        self._collect()

    def _work_through(self, lane: _Lane) -> Steps[None]:
        while lane.cuts:
            yield from self._transcribe(lane, *lane.cuts[0])
            lane.cuts.popleft()
            if lane.cuts:
                self._collect()

    def _transcribe(self, lane: _Lane, cut: Cut, language: str | None) -> Steps[None]:
        assert cut.window is not None
        lane.seek = cut.window.start
        prior = Prior(
            language=None if cut.detects else lane.language or language,
            fixed=self._fixed,
            sample=cut.sample,
            on_language=self._settle_language,
            segments=lane.leading,
            opens_lane=bool(lane.number) and lane.language is None,
        )
        rest: Window | None = cut.window
        while rest is not None:
            window = rest.part(rest.start, rest.start + self._context.window_size)
            is_cut_off = len(window.samples) == self._context.window_size and window.end < cut.window.end
            prior = replace(prior, opens=self._opening, final=self._in_pieces and not is_cut_off)
            decoded = yield from transcribe_checked(self._model, self._context, window, prior)
            self._opening = self._opening and not decoded.segments
            lane.seek = decoded.seek
            lane.segments += decoded.segments
            self.notices += decoded.notices
            if not window.doubtful:
                lane.leading += decoded.segments
                lane.language = decoded.language
            prior = replace(prior, language=decoded.language, sample=None, opens_lane=False)
            rest = self._rest(cut.window, lane.seek) if self._in_pieces else None
            if rest is not None:
                self._collect()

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
            if lane.cuts or len(self._lanes) == 1:  # The last may get more windows.
                break
            self._lanes.popleft()
        self._on_change()
