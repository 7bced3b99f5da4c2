"""Cutting a stream of audio into windows, while holding little more than one of them."""

from __future__ import annotations

import contextlib
import itertools
import queue
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.silence import FRAME, last_pause, loud, silences, sounding

T = TypeVar("T")

_MARGIN = SAMPLE_RATE // 2  # Kept on either side of a silence that is left out.
_LONGEST_LEAD = SAMPLE_RATE * 3 // 2  # A window's first timestamp is at most 1 s, so a longer lead would be mistimed.
_LONGEST_GAP = 4 * SAMPLE_RATE  # Skipping a shorter one would cost more in extra windows than it saves.
_CONTEXT = SAMPLE_RATE  # Heard before a window, so that a short one can be told from silence.


@dataclass(frozen=True)
class Window:
    """Samples for the model, and the index in the recording of the first."""

    start: int
    samples: np.ndarray

    @property
    def end(self) -> int:
        """The index after its last sample."""
        return self.start + len(self.samples)


class Tape:
    """Audio that is read forwards only.

    Args:
        blocks: The samples.
        size: The most samples in a window.
        gate: Leave long silences out.
        at_pauses: End a window at a pause, if audio follows it.
        clips: Seconds at which the parts to read start and end, in turn. Empty for all.
        origin: The index in the recording of the first sample.
    """

    def __init__(
        self,
        blocks: Iterator[np.ndarray],
        size: int,
        *,
        gate: bool,
        at_pauses: bool,
        clips: Sequence[float] = (),
        origin: int = 0,
    ) -> None:
        self._blocks, self._size, self._gate, self._at_pauses = blocks, size, gate, at_pauses
        edges = [round(seconds * SAMPLE_RATE) for seconds in clips] or [origin]
        self._clips = list(itertools.zip_longest(edges[::2], edges[1::2], fillvalue=sys.maxsize))
        self._held = Window(origin, np.empty(0, np.float32))

    @property
    def length(self) -> int:
        """How far the recording has been read, up to the end of the last clip."""
        return min(self._held.end, self._clips[-1][1])

    def window(self, seek: int) -> Window | None:
        """The first window at or after the sample `seek`, which may not go back. None if nothing is left."""
        for start, stop in self._clips:
            seek = max(seek, start)
            while seek < stop:
                # One sample more shows whether audio follows the window.
                before, samples = self._read(seek, min(seek + self._size + 1, stop))
                samples, more = samples[: self._size], len(samples) > self._size
                if not len(samples):
                    return None
                gaps = _gaps(before, samples) if self._gate else []
                lead = gaps.pop(0)[1] if gaps and gaps[0][0] == 0 else 0
                if lead >= len(samples) and not more:
                    seek += len(samples)
                elif lead > _LONGEST_LEAD or lead >= len(samples):
                    seek += max(lead - _MARGIN, lead // 2)
                elif cuts := [begin + _MARGIN for begin, end in gaps if end - begin >= _LONGEST_GAP]:
                    return Window(seek, samples[: cuts[0]])
                else:
                    return Window(seek, samples[: last_pause(samples)] if more and self._at_pauses else samples)
        return None

    def pieces(self) -> Generator[Window, None, None]:
        """All windows, each starting where the last one ended."""
        seek = 0
        while window := self.window(seek):
            seek = window.end
            yield window

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Whole frames just before `start`, and the samples from there to `stop`. Earlier ones are let go."""
        first, end, blocks = self._held.start, self._held.end, [self._held.samples]
        while end < stop and (block := next(self._blocks, None)) is not None:
            if end <= start - _CONTEXT:
                first, blocks = end, []
            blocks.append(block)
            end += len(block)
        keep = min(start - min(_CONTEXT, start - first) // FRAME * FRAME, end)
        self._held = Window(keep, np.concatenate(blocks)[keep - first :])
        return self._held.samples[: start - keep], self._held.samples[start - keep : stop - keep]


def _gaps(before: np.ndarray, samples: np.ndarray) -> list[tuple[int, int]]:
    """The silences in `samples`, or none if they are all too short to matter."""
    quiet = silences(loud(samples))
    if all(end - start < (_LONGEST_GAP if start else min(_LONGEST_LEAD, len(samples))) for start, end in quiet):
        return []
    return silences(sounding(np.append(before, samples))[len(before) // FRAME :])


class ReadAhead(Generic[T]):
    """An iterator that a thread keeps up to `depth` items ahead, so that audio is decoded while the model works."""

    def __init__(self, items: Generator[T, None, None], depth: int) -> None:
        self._ready: queue.Queue[T | BaseException] = queue.Queue(max(depth, 2))
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=(items,), name="shardwright-audio", daemon=True)
        self._thread.start()

    def _fill(self, items: Generator[T, None, None]) -> None:
        try:
            with contextlib.closing(items):
                for item in items:
                    self._ready.put(item)
                    if self._closed:
                        return
            self._ready.put(StopIteration())
        except BaseException as error:  # Raised in the reader's thread, in its turn.
            self._ready.put(error)

    def __iter__(self) -> ReadAhead[T]:
        return self

    def __next__(self) -> T:
        item = StopIteration() if self._closed else self._ready.get()
        if isinstance(item, BaseException):
            self._closed = True
            raise item
        return item

    def close(self) -> None:
        """Stop reading, and let go of what was read."""
        self._closed = True
        while not self._ready.empty():
            self._ready.get()
        self._thread.join(timeout=1)  # It may be waiting on a pipe that never delivers.
