"""Language detection for a window, and for each of its phrases."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import letters
from shardwright.speech.model import Probabilities, Steps
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.context import Result, WhisperContext
from shardwright.speech.whisper.decoding.search import Outcome, Search
from shardwright.speech.whisper.model.features import SAMPLES_PER_TIMESTAMP

UNSURE = 0.9
"""A language that is less probable than this is put to the test."""

_SPLIT = 0.75  # A window that starts in one language and goes on in another gives each about a half.
_PAUSE = SAMPLE_RATE * 2 // 5  # The language may change at one of these.
_SHORTEST_PHRASE = SAMPLE_RATE * 3 // 2
_LONGEST_PHRASE = 6 * SAMPLE_RATE  # With more speech, it may hide a change at a shorter pause or at none.
_TELLING_SECONDS = 3  # What is detected on less counts for less, and on more for up to the next figure.
_MOST_WEIGHT = 2
_SWITCH = 2.5  # The log-probability that a change of language must gain.
_RIVALS = 2  # At most so many other languages are tried, each with this share of the first one's probability or more.
_RIVAL_SHARE = 0.05
_ENGLISH = 0.12  # English is given at least this probability as a rival.
_FLUENT = -0.55  # Text in the wrong language has a lower mean log-probability.
_FEWEST_TOKENS = 4  # On a word or two, decoding settles nothing.
_GROUP = 5 * SAMPLE_RATE  # A window's language is checked for parts of about this length.
SURE_CHANGE = 0.85
_QUOTATION = 7 * SAMPLE_RATE // 2  # Less speech in another language is taken for a name or a quotation.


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
    return window.phrases(_PAUSE, _SHORTEST_PHRASE)


def short_phrases(window: Window) -> list[Window]:
    """Its phrases, with the long ones divided."""
    parts = phrase_windows(window)
    while long := [index for index, part in enumerate(parts) if part.stretches and _spoken(part) > _LONGEST_PHRASE]:
        parts[long[0] : long[0] + 1] = parts[long[0]].halves()
    return parts


def is_fluent(context: WhisperContext, result: Result) -> bool:
    """Whether the text is too likely to be in the wrong language."""
    return result.avg_logprob > _FLUENT and not context.loops(result)


def rivals_of(search: Search, result: Result, probabilities: Probabilities) -> list[str]:
    """The languages that are worth decoding too, after `search` gave `result` in the one that was detected."""
    context = search.context
    first = str(search.language)
    is_short = len(context.vocabulary.text_tokens(result.tokens)) < _FEWEST_TOKENS
    if probabilities[first] >= UNSURE or is_short or is_fluent(context, result):
        return []
    chances = _chances(probabilities)
    ranked = sorted((code for code in chances if code != first), key=chances.__getitem__, reverse=True)
    return [code for code in ranked[:_RIVALS] if chances[code] >= _RIVAL_SHARE * chances[first]]


def _chances(probabilities: Probabilities) -> Probabilities:
    """Whisper takes English with a strong accent for the speaker's own language, and may then all but rule it out."""
    return {code: max(chance, _ENGLISH) if code == "en" else chance for code, chance in probabilities.items()}


def best_by_decoding(search: Search, result: Result, probabilities: Probabilities, rivals: list[str]) -> Steps[str]:
    """The language with the likeliest text: that of `search`, which gave `result`, or one of its `rivals`."""
    context = search.context
    first = str(search.language)
    limit = 2 * len(result.tokens) + 10
    trials = [search.again(context=context.one_pass, language=code, token_limit=limit) for code in rivals]
    outcomes = yield trials
    found = {first: result}
    for code, trial, outcome in zip(rivals, trials, outcomes, strict=True):
        rival = trial.result(outcome.hypotheses, outcome.no_speech_prob)
        # A stock phrase is likely for being short, and a loop for being a loop.
        full = 2 * letters(context.vocabulary.decode(rival.tokens)) > letters(context.vocabulary.decode(result.tokens))
        if rival.ended and full and not context.loops(rival) and rival.avg_logprob > result.avg_logprob:
            found[code] = rival
    chances = _chances(probabilities)
    return max(
        found, key=lambda code: found[code].avg_logprob * (len(found[code].tokens) + 1) + math.log(chances[code])
    )


def strays(window: Window, outcome: Outcome, language: str, parts: Sequence[Window], least: float) -> list[Window]:
    """The `parts` of a window that is still in its slot in which `language` is less probable than `least`.

    It is a rough test, as the encoder has mixed the parts. But it needs no new pass of the encoder.
    """
    positions = [tuple((edge - window.start) // SAMPLES_PER_TIMESTAMP for edge in _extent(part)) for part in parts]
    heard = {(first, last): part for (first, last), part in zip(positions, parts, strict=True) if last > first}
    found = outcome.languages_of(list(heard)) if heard else []
    return [part for part, each in zip(heard.values(), found, strict=True) if each[language] < least]


def groups(window: Window) -> list[Window]:
    """`window` in parts that each have a few seconds of speech, and in none if it has too little to tell."""
    parts = []
    for part in window.phrases(_PAUSE, _GROUP * 3 // 5):
        start, end = _extent(part)
        edges = np.linspace(start, end, max((end - start) // _GROUP, 1) + 1).astype(int).tolist()
        parts += [part.part(first, last) for first, last in itertools.pairwise(edges)]
    return [part for part in parts if _spoken(part) >= _GROUP * 2 // 5]


def _extent(part: Window) -> tuple[int, int]:
    return (part.stretches[0].start, part.stretches[-1].end) if part.stretches else (part.start, part.end)


def sure_languages(
    parts: Sequence[Window], found: Sequence[Probabilities], before: str, known: Collection[str]
) -> list[str]:
    """The language of each of `parts`, which stays the one `before` but for a sure change, or one to a `known` one."""
    languages: list[str] = []
    for code, run in itertools.groupby(likeliest_languages(parts, found, before)):
        span = slice(len(languages), len(languages) + len(list(run)))
        heard = zip(parts[span], found[span], strict=True)
        spoken = sum(_spoken(part) for part, probabilities in heard if probabilities[code] >= SURE_CHANGE)
        edges = (span.start == 0) + (span.stop == len(parts))  # Past each of the window's, there may be more of it.
        sure = spoken * 1.5**edges >= _QUOTATION
        languages += [code if sure or code in known else [before, *languages][-1]] * len(parts[span])
    return languages


def needs_vote(window: Window, probabilities: Probabilities) -> bool:
    """Whether its first words may have misled the detection, so that each phrase should be asked."""
    return max(probabilities.values()) < _SPLIT and len(phrase_windows(window)) > 1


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
        weight = min(_spoken(part) / SAMPLE_RATE / _TELLING_SECONDS, _MOST_WEIGHT)
        switched = scores.max() - _SWITCH
        origins.append(np.where(scores >= switched, np.arange(len(codes)), scores.argmax()))
        scores = np.maximum(scores, switched) + weight * np.log(np.maximum(list(probabilities.values()), 1e-30))
    path = [int(scores.argmax())]
    for origin in reversed(origins[1:]):
        path.append(int(origin[path[-1]]))
    return [codes[index] for index in reversed(path)]
