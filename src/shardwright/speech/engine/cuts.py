"""What is cut from a channel, and which lane each piece goes to. That follows from the audio alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardwright.speech.model import DecodeContext
from shardwright.speech.notice import Notice
from shardwright.speech.vad.prefetch import can_name_language
from shardwright.speech.vad.windows import Window

_LANE_WINDOWS = 3  # With more, a recording of ten minutes would not fill a batch.
_MOST_IN_LANE = 8  # Up to so many, a piece with too little speech to name its language stays with those before it.
_MOST_JOINED = 4  # A piece of so many windows ends at its quietest place, pause or not.


@dataclass(frozen=True)
class Cut:
    """What one channel's cutter did.

    Attributes:
        channel: Its number.
        seek: The sample that it reached.
        window: What it cut, unless it only passed over some audio.
        lane: The number of the lane that the window belongs to, if it is a piece, which is not cut again and may be
            longer than the model can hear at once.
        detects: The language is to be detected now, for this window and those after it.
        sample: Surer speech than the window's, to detect it on.
        length: The channel's samples, once they have all been cut.
        notices: What the reader has said since the last cut, of any channel.
    """

    channel: int
    seek: int
    window: Window | None = None
    lane: int | None = None
    detects: bool = False
    sample: np.ndarray | None = None
    length: int | None = None
    notices: tuple[Notice, ...] = ()


class LanePlanner:
    """Makes pieces of one channel's windows, and deals them to lanes: a few to each, or in chunked mode one.

    Outside chunked mode, windows with no pause between them are one piece, so the model chooses where they meet.
    """

    def __init__(self, context: DecodeContext) -> None:
        self._lane_windows = 1 if context.chunked else _LANE_WINDOWS
        self._most_in_lane = 1 if context.chunked else _MOST_IN_LANE
        self._most_joined = _MOST_JOINED if context.options.timestamps and not context.chunked else 1
        self._held: Cut | None = None
        self._joined = 0
        self._lane = 0
        self._in_lane = 0

    def next_cut(self, cut_once: Callable[[], Cut | None]) -> Cut | None:
        """The next cut, or None if `cut_once` gives that because it must wait."""
        while (held := self._held) is None or self._may_run_on(held):
            if (cut := cut_once()) is None:
                return None
            if held is None:
                self._held = cut
                self._joined = 1
            elif held.window and cut.window and not cut.detects and _goes_on(held.window, cut.window):
                self._held = replace(held, seek=cut.seek, window=held.window.followed_by(cut.window))
                self._joined += 1
            else:
                return self._deal(held, cut)
        return self._deal(held, None)

    def _may_run_on(self, cut: Cut) -> bool:
        if cut.window is None or self._joined == self._most_joined:
            return False
        return not cut.window.stretches or cut.window.doubtful or cut.window.stretches[-1].end == cut.window.end

    def _deal(self, cut: Cut, following: Cut | None) -> Cut:
        if cut.window is not None:
            if self._in_lane >= (self._lane_windows if can_name_language(cut.window) else self._most_in_lane):
                self._lane += 1
                self._in_lane = 0
            self._in_lane += self._joined
            cut = replace(cut, lane=self._lane)
        self._held = following
        self._joined = 1
        return cut


def _goes_on(window: Window, following: Window) -> bool:
    return following.start == window.end and following.doubtful == window.doubtful
