"""Language detection for a window, and for each of its phrases."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.model import Probabilities, Steps
from shardwright.speech.vad.regions import MARGIN, phrases
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.decoding.search import Search

_UNSURE = 0.75  # A window that starts in one language and goes on in another gives each about a half.
_PAUSE = SAMPLE_RATE * 2 // 5  # The language may change at one of these.
_SHORTEST_PHRASE = SAMPLE_RATE * 3 // 2
_TELLING_SECONDS = 3  # What is detected on less counts for less.
_SWITCH = 2.5  # The log-probability that a change of language must gain.


def detect(context: WhisperContext, samples: Sequence[np.ndarray]) -> Steps[list[Probabilities]]:
    """The probabilities of the languages for each of `samples`."""
    found: list[Probabilities] = [{} for _ in samples]
    searches = [
        Search(context=context.one_token, features=functools.partial(context.features, audio), on_language=each.update)
        for audio, each in zip(samples, found, strict=True)
    ]
    outcomes = yield searches
    for search, outcome in zip(searches, outcomes, strict=True):
        search.result(outcome.hypotheses, outcome.no_speech_prob)  # It refuses an output that is not finite.
    return found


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
