"""Where speech starts and stops, in audio that is still arriving."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwright.common.options import check_options, option
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.regions import raised
from shardwright.speech.vad.silero import CHUNK, Silero

MILLISECOND = SAMPLE_RATE // 1000

_HOLD = 0.7  # Speech goes on while its probability is above this share of the threshold, as with Silero's own.
_SHORTEST = 4 * CHUNK  # No word is shorter.
_LEVEL_FRAMES = 2 * SAMPLE_RATE // CHUNK


@dataclass(frozen=True, kw_only=True)
class TurnOptions:
    """What counts as a turn. The names and defaults are those of OpenAI's `server_vad`."""

    threshold: float = option(0.5, "The probability of speech that starts a turn.", high=1)
    prefix_padding_ms: int = option(300, "The audio before the speech that belongs to its turn.", high=10_000)
    silence_duration_ms: int = option(500, "The pause that ends a turn, and belongs to it.", high=60_000)

    def __post_init__(self) -> None:
        check_options(self)


class TurnDetector:
    """Follows one stream of 16 kHz samples. What it finds does not depend on how they are divided.

    Attributes:
        options: They may be replaced at any time.
        speaking: A turn has started, and has not ended.
        position: The samples that have been judged. A turn that is open lasts at least as far.
    """

    def __init__(self, options: TurnOptions, origin: int = 0) -> None:
        self.options = options
        self.speaking = False
        self.position = origin
        self._silero = Silero()
        self._held = np.zeros(0, np.float32)
        self._power = np.zeros(_LEVEL_FRAMES, np.float32)
        self._earliest = origin  # Turns do not overlap.
        self._onset: int | None = None  # Of the voice that is heard now, if it has reached the threshold.
        self._voice_end = origin

    def feed(self, samples: np.ndarray) -> list[int]:
        """The samples at which turns have been found to start and to end, in order."""
        edges = []
        origin = self.position
        levelled = self._levelled(samples)
        while len(rest := levelled[self.position - origin :]):
            for probability in self._silero.feed(rest).tolist():
                self.position += CHUNK
                if (edge := self._judge(probability)) is None:
                    continue
                self.speaking = not self.speaking
                self._earliest = edge
                edges.append(edge)
                if not self.speaking:  # With what it remembers of one turn, the detector misses some lone words.
                    self._silero = Silero()
                    break
        return edges

    def _levelled(self, samples: np.ndarray) -> np.ndarray:
        """The whole frames that `samples` complete, with quiet sound raised."""
        held = np.concatenate([self._held, samples])
        whole, self._held = np.split(held, [len(held) // CHUNK * CHUNK])
        if not len(whole):
            return whole
        frames = whole.reshape(-1, CHUNK)
        centred = frames - frames.mean(1, keepdims=True)
        power = np.concatenate([self._power, np.square(centred).mean(1)])
        self._power = power[-_LEVEL_FRAMES:]
        return raised(centred, sliding_window_view(power, _LEVEL_FRAMES + 1).max(1))

    def _judge(self, probability: float) -> int | None:
        """The start or the end of a turn, if the frame before `position` settles one."""
        options = self.options
        if probability < _HOLD * options.threshold:
            self._onset = None
        elif self._onset is None and probability >= options.threshold:
            self._onset = self.position - CHUNK
        if self._onset is None:
            has_ended = self.speaking and self.position - self._voice_end >= options.silence_duration_ms * MILLISECOND
            return self.position if has_ended else None
        self._voice_end = self.position
        if self.speaking or self.position - self._onset < _SHORTEST:
            return None
        return max(self._onset - options.prefix_padding_ms * MILLISECOND, self._earliest)


def find_turns(blocks: Iterable[np.ndarray], options: TurnOptions) -> tuple[list[float], float]:
    """The seconds at which a whole recording's turns start and end, as `clip_timestamps` takes them, and its length."""
    detector = TurnDetector(options)
    edges = []
    length = 0
    for block in blocks:
        edges += detector.feed(block)
        length += len(block)
    if detector.speaking:
        edges.append(length)
    return [edge / SAMPLE_RATE for edge in edges], length / SAMPLE_RATE
