"""From a window's tokens to its words, and from those to segments that a reader can take in."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.coverage import word_key
from shardwright.speech.model import ScoredSegment, TokenScore
from shardwright.speech.recognizer.protocol import Token
from shardwright.speech.text.graphemes import is_unspaced, line_breaks
from shardwright.speech.text.sentences import ends_sentence
from shardwright.speech.transcript.segment import Segment, Word
from shardwright.speech.vad.regions import MARGIN
from shardwright.speech.vad.windows import Window

# In seconds.
_PAUSE = 1.0  # It ends a segment, wherever it is.
_LONGEST_SEGMENT = 12.0
_COMMA_WORTH = 0.5  # A longer segment is split at its longest pause, and a comma counts as one of this length.


class SpelledWord(NamedTuple):
    """A word and the tokens that spell it."""

    word: Word
    tokens: Sequence[Token]

    @property
    def scores(self) -> tuple[TokenScore, ...]:
        """The spelling and the log-probability of each of its tokens."""
        return tuple(TokenScore(token.text.encode(), token.logprob) for token in self.tokens)


def words_of(tokens: Sequence[Token], window: Window) -> list[SpelledWord]:
    """The words of `window`, in order and within it. Those of an untimed network each span all of its speech."""
    earliest, latest = _span(window, timed=all(token.start is not None for token in tokens))
    origin = window.start / SAMPLE_RATE
    words: list[SpelledWord] = []
    for group in _grouped(tokens):
        text = "".join(token.text for token in group).rstrip()
        if not words:
            text = text.lstrip() if is_unspaced(text.lstrip()[0]) else " " + text.lstrip()
        # Marks and spaces come out at any time between two words.
        spoken = [token for token in group if not token.text or word_key(token.text)] or group
        start, end = earliest, latest
        if spoken[0].start is not None and spoken[-1].end is not None:
            start = min(max(origin + spoken[0].start, earliest), latest)
            end = earliest = min(max(origin + spoken[-1].end, start), latest)
        probability = statistics.fmean(math.exp(token.logprob) for token in spoken)
        word = Word(word=text, start=round(start, 3), end=round(end, 3), probability=probability)
        words.append(SpelledWord(word, group))
    return words


def segment_of(words: Sequence[SpelledWord], scored: bool = False) -> Segment:
    """One segment with all of `words`, and if it is to be `scored`, with the scores of their tokens."""
    segment = Segment(
        start=words[0].word.start,
        end=words[-1].word.end,
        text="".join(each.word.word for each in words),
        tokens=tuple(token.id for each in words for token in each.tokens),
        words=tuple(each.word for each in words),
    )
    if not scored:
        return segment
    return ScoredSegment(**vars(segment), scores=tuple(score for each in words for score in each.scores))


def sentences(words: Sequence[SpelledWord]) -> list[Sequence[SpelledWord]]:
    """Timed `words` in runs that end with a sentence or at a pause, and are not too long."""
    ends = [count for count in range(1, len(words)) if _ends_segment(words[count - 1].word, words[count].word)]
    return [part for start, end in itertools.pairwise([0, *ends, len(words)]) for part in _shortened(words[start:end])]


def passages(words: Sequence[SpelledWord]) -> list[Sequence[SpelledWord]]:
    """Untimed `words` in the runs that were heard together."""
    return [list(run) for _, run in itertools.groupby(words, lambda each: each.word.start)]


def _span(window: Window, timed: bool) -> tuple[float, float]:
    if not timed and window.stretches and not window.doubtful:
        window = window.part(window.stretches[0].start - MARGIN, window.stretches[-1].end + MARGIN)
    return window.start / SAMPLE_RATE, window.end / SAMPLE_RATE


def _grouped(tokens: Sequence[Token]) -> list[list[Token]]:
    """The tokens of each word. Marks join the word before them, or else the first. Marks alone are no text."""
    breaks = line_breaks("".join(token.text for token in tokens))
    runs: list[list[Token]] = [[]]
    offset = 0
    for token in tokens:
        if offset in breaks:
            breaks.remove(offset)
            runs.append([])
        runs[-1].append(token)
        offset += len(token.text)
    groups: list[list[Token]] = []
    leading: list[Token] = []
    for run in runs:
        if any(word_key(token.text) for token in run):
            groups.append(run if groups else leading + run)
        else:
            (groups[-1] if groups else leading).extend(run)
    return groups


def _ends_segment(word: Word, following: Word) -> bool:
    return following.start - word.end >= _PAUSE or ends_sentence(word.word, following.word)


def _shortened(words: Sequence[SpelledWord]) -> list[Sequence[SpelledWord]]:
    if len(words) < 2 or words[-1].word.end - words[0].word.start <= _LONGEST_SEGMENT:
        return [words] if words else []

    def merit(count: int) -> float:
        before = words[count - 1].word
        pause = words[count].word.start - before.end + (0 if before.word[-1].isalnum() else _COMMA_WORTH)
        return (pause + 0.01) * math.sqrt(count * (len(words) - count))

    count = max(range(1, len(words)), key=merit)
    return _shortened(words[:count]) + _shortened(words[count:])
