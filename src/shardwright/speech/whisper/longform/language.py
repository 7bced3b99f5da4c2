"""Language detection on the surest speech, and for each phrase."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.vad.regions import MARGIN, Stretch, clear_speech, phrases
from shardwright.speech.vad.voice_filter import VoiceFilter
from shardwright.speech.vad.windows import Window, WindowCutter
from shardwright.speech.whisper.decoding.search import Probabilities, Rules, Search

HORIZON = 120 * SAMPLE_RATE
"""How far past the first speech a better sample is sought."""

ENOUGH = 6 * SAMPLE_RATE
"""A language that was detected on less speech is detected again when more comes."""

_UNSURE = 0.75  # A window that starts in one language and goes on in another gives each about a half.
_PAUSE = SAMPLE_RATE * 2 // 5  # The language may change at one of these.
_SHORTEST_PHRASE = SAMPLE_RATE * 3 // 2
_TELLING_SECONDS = 3  # What is detected on less counts for less.
_SWITCH = 2.5  # The log-probability that a change of language must gain.


def is_telling(window: Window) -> bool:
    """Whether it has enough plain speech, and little else, to speak for the recording's language."""
    if window.stretches is None:
        return True
    return clear_speech(window.stretches) >= max(ENOUGH, sum(stretch.length for stretch in window.stretches) * 2 / 3)


class Scout:
    """Reads on past a `first` window that is not telling, for better speech.

    Attributes:
        cutter: It needs the audio that comes.
    """

    def __init__(self, first: Window, cutter: WindowCutter) -> None:
        self.first = first
        self.cutter = cutter.fork(VoiceFilter(careful=False))
        self._windows = [first]

    @property
    def done(self) -> bool:
        """Whether it has read enough."""
        return self.cutter.exhausted or self.cutter.upcoming > self.first.end + HORIZON or is_telling(self._windows[-1])

    @property
    def speech(self) -> int:
        """The samples of sure speech that it has found. With no detector, any window counts as enough."""
        if self.first.stretches is None:
            return ENOUGH
        return sum(stretch.length for window in self._windows for stretch in window.stretches or () if stretch.sure)

    def advance(self) -> None:
        """Look at the next window. The cutter must not need audio."""
        if (window := self.cutter.cut()) and not window.doubtful:
            self._windows.append(window)

    def sample(self, size: int) -> np.ndarray | None:
        """Up to `size` samples of the surest speech, end to end. None if the first window has all that there is."""
        if len(self._windows) == 1:
            return None
        if is_telling(self._windows[-1]):
            return self._windows[-1].samples
        found = [(stretch, window) for window in self._windows for stretch in window.stretches or () if stretch.sure]
        chosen: list[Window] = []
        for stretch, window in sorted(found, key=lambda pair: -_surety(pair[0])):
            if sum(len(part.samples) for part in chosen) < 2 * ENOUGH:
                chosen.append(window.part(stretch.start - MARGIN // 4, stretch.end + MARGIN // 4))
        chosen.sort(key=lambda part: -len(part.samples))  # Whisper goes mostly by the first words.
        return np.concatenate([part.samples for part in chosen])[:size]


def _surety(stretch: Stretch) -> float:
    return stretch.confidence * min(stretch.length / SAMPLE_RATE, 1)


def detections(
    rules: Rules, samples: Sequence[np.ndarray], on_done: Callable[[list[Probabilities]], None]
) -> list[Search]:
    """Searches that only detect the language of each of `samples`. `on_done` is called after the last."""
    found: dict[int, Probabilities] = {}
    pending = set(range(len(samples)))

    def finish(index: int, *_: object) -> None:
        pending.remove(index)
        if not pending:
            on_done([found[index] for index in range(len(samples))])

    return [
        Search(
            rules=rules.one_token,
            features=functools.partial(rules.features, audio),
            on_language=functools.partial(found.__setitem__, index),
            on_result=functools.partial(finish, index),
        )
        for index, audio in enumerate(samples)
    ]


def phrase_windows(window: Window) -> list[Window]:
    """`window` in the parts that may each have their own language. They meet in the pauses."""
    spans = phrases([stretch for stretch in window.stretches or () if stretch.sure], _PAUSE, _SHORTEST_PHRASE)
    edges = [min(end + MARGIN, (end + start) // 2) for (_, end), (start, _) in itertools.pairwise(spans)]
    return [window.part(start, end) for start, end in zip([window.start, *edges], [*edges, window.end], strict=True)]


def needs_vote(window: Window, probabilities: Probabilities) -> bool:
    """Whether its first words may have misled the detection, so that each phrase should be asked."""
    return max(probabilities.values()) < _UNSURE and len(phrase_windows(window)) > 1


def vote(parts: Sequence[Window], found: Sequence[Probabilities]) -> Probabilities:
    """The mean of the probabilities of `parts`, by how much speech each has."""
    means = np.average([list(probabilities.values()) for probabilities in found], 0, list(map(_spoken, parts)))
    return dict(zip(found[0], means.tolist(), strict=True))


def _spoken(part: Window) -> int:
    return len(part.samples) if part.stretches is None else sum(stretch.length for stretch in part.stretches)


def likeliest_languages(parts: Sequence[Window], found: Sequence[Probabilities], before: str | None) -> list[str]:
    """The language of each of `parts`, by Viterbi's algorithm: a short or unsure one goes with its neighbours."""
    codes = list(found[0])
    scores = np.array([0.0 if before in (None, code) else -_SWITCH for code in codes])
    origins = []
    for part, probabilities in zip(parts, found, strict=True):
        weight = min(_spoken(part) / SAMPLE_RATE / _TELLING_SECONDS, 1)
        switched = scores.max() - _SWITCH
        origins.append(np.where(scores >= switched, np.arange(len(codes)), scores.argmax()))
        scores = np.maximum(scores, switched) + weight * np.log(np.maximum(list(probabilities.values()), 1e-30))
    path = [int(scores.argmax())]
    for origin in reversed(origins[1:]):
        path.append(int(origin[path[-1]]))
    return [codes[index] for index in reversed(path)]
