"""A text's words get the times of those that were heard, and what only one of the two has is reported."""

from __future__ import annotations

import bisect
import itertools
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from shardwright.errors import DataError
from shardwright.speech.coverage import USUAL_RATE, bare_words, letters, word_key
from shardwright.speech.notice import Notice, excerpt
from shardwright.speech.script.matching import Side, are_related, match
from shardwright.speech.script.reading import Script
from shardwright.speech.text.graphemes import is_unspaced, line_breaks
from shardwright.speech.text.sentences import ends_sentence
from shardwright.speech.transcript.edits import spread
from shardwright.speech.transcript.transcript import Segment, Transcript, Word

_PAUSE_SECONDS = 0.5
# In letters.
_MISHEARD = 12  # A model's version of some words may be so much longer or shorter, or else by the next factor.
_MISHEARD_RATIO = 2.5
_REWORDED = 25  # So many in a row are more than a model's slip.
_SLIP = 4  # A model adds and swallows words of up to this length.
_INSTANT = 0.002  # Seconds. A line with no time at all would take some from its neighbours in subtitles.


def time_script(script: Script, heard: Transcript) -> Transcript:
    """The script as a transcript, with a segment for each line. A word that was not recognised has the probability 0.

    Raises:
        DataError: It is not the text of this recording.
    """
    keys = set(map(_key, script.words))
    parts = (part for segment in heard.segments for word in segment.words or () for part in _parts(word))
    timer = _Timer(script, [part for part in parts if bare_words(part.word) or _key(part.word) in keys])
    words = timer.run(heard.duration)
    lines = [words[start:end] for start, end in itertools.pairwise([*script.lines, len(words)])]
    segments = tuple(
        Segment(id=index, start=line[0].start, end=line[-1].end, text=_text(line), words=tuple(line))
        for index, line in enumerate(lines)
    )
    notices = [*(notice for notice in heard.notices if notice.kind == "lost"), *timer.notices]
    notices.sort(key=lambda notice: notice.start)
    return replace(heard, text=_text(words).strip(), segments=segments, notices=tuple(notices))


class _Timer:
    def __init__(self, script: Script, heard: list[Word]) -> None:
        self.notices: list[Notice] = []
        self._texts = script.words
        self._heard = heard
        self._words: list[Word] = []
        starts = set(script.lines)
        self._breaks = [True, *itertools.starmap(ends_sentence, itertools.pairwise(script.words)), True]
        self._breaks = [ends or index in starts for index, ends in enumerate(self._breaks)]

    def run(self, duration: float) -> list[Word]:
        heard = self._heard
        pauses = [
            after.start - before.end > _PAUSE_SECONDS or ends_sentence(before.word, after.word)
            for before, after in itertools.pairwise(heard)
        ]
        text = Side([_key(each) or each for each in self._texts], self._breaks)
        spoken = Side([_key(word.word) for word in heard], [True, *pauses, True])
        pairs = match(text, spoken)
        if not are_related(text, spoken, pairs):
            says = f'says "{excerpt(_text(heard))}"' if heard else "seems to have no speech"
            raise DataError(
                f'This is not the text of this recording. The text reads "{excerpt("".join(self._texts))}", and the '
                f"recording {says}. Check the two files and the language."
            )
        unmatched = 0
        for row, column in pairs:
            self._fill_around_pause(row, heard[unmatched:column], heard[column].start)
            self._words.append(replace(heard[column], word=self._texts[row]))
            unmatched = column + 1
        self._fill_around_pause(len(self._texts), heard[unmatched:], max(duration, heard[-1].end))
        return self._words

    def _fill_around_pause(self, stop: int, heard: list[Word], latest: float) -> None:
        """`_fill`, but the end of one sentence and the start of the next keep to their sides of the longest pause."""
        first = len(self._words)
        breaks = [index for index in range(first, stop + 1) if self._breaks[index]]
        ends = [self._words[-1].end if first else math.inf, *(word.end for word in heard)]
        starts = [*(word.start for word in heard), latest if stop < len(self._texts) else -math.inf]
        cut = max(range(len(ends)), key=lambda index: starts[index] - ends[index])
        if heard and breaks and (breaks[0], breaks[-1]) != (first, stop) and starts[cut] - ends[cut] > _PAUSE_SECONDS:
            sizes = list(itertools.accumulate(map(_size, self._texts[first:stop]), initial=0))
            before = sizes[-1] * _size(_text(heard[:cut])) / _size(_text(heard))
            self._fill(min(breaks, key=lambda index: abs(sizes[index - first] - before)), heard[:cut], starts[cut])
            heard = heard[cut:]
        self._fill(stop, heard, latest)

    def _fill(self, stop: int, heard: list[Word], latest: float) -> None:
        """Time the words before the one numbered `stop`, in whose place `heard` was heard."""
        first = len(self._words)
        texts = self._texts[first:stop]
        written = sum(map(_size, texts))
        spoken = sum(_size(word.word) for word in heard)
        # Words stay with their sentence: up to the first break with the match before, and after the last with the next.
        breaks = [index - first for index in range(first, stop + 1) if self._breaks[index]] or [len(texts)]
        head, middle, tail = texts[: breaks[0]], texts[breaks[0] : breaks[-1]], texts[breaks[-1] :]
        least, most = sorted((written, spoken))
        if least and (most - least <= _MISHEARD or most <= _MISHEARD_RATIO * least):
            self._share(texts, heard)
            if middle or least >= _REWORDED:
                message = f'The text has "{excerpt("".join(texts))}", but "{excerpt(_text(heard))}" was heard.'
                self._note("doubted", heard, message)
        elif spoken > written and not middle:
            after_head = _count_within(heard, head)
            before_tail = max(len(heard) - _count_within(heard[::-1], tail), after_head)
            self._share(head, heard[:after_head] or heard[:1])
            self._share(tail, heard[before_tail:] or heard[-1:])
            self._drop(heard[after_head:before_tail])
        elif texts:
            self._squeeze(head, middle, tail, latest)
            if written > _SLIP or (written and middle):
                self._note("doubted", self._words[first:], f'This text was not heard: "{excerpt("".join(texts))}"')
            self._drop(heard)

    def _drop(self, heard: Sequence[Word]) -> None:
        if _size(_text(heard)) > _SLIP:
            self._note("dropped", heard, f'This speech is not in the text: "{excerpt(_text(heard))}"')

    def _share(self, texts: Sequence[str], heard: Sequence[Word]) -> None:
        """Lay `texts` over other words by their letters."""
        if len(texts) == len(heard):
            for text, word in zip(texts, heard, strict=True):
                self._add(text, word.start, word.end)
            return
        offsets = list(itertools.accumulate((_size(word.word) for word in heard), initial=0))
        own = list(itertools.accumulate(map(_size, texts), initial=0))

        def time_at(offset: float, index: int) -> float:
            index = min(max(index, 0), len(heard) - 1)
            share = (offset - offsets[index]) / (offsets[index + 1] - offsets[index])
            return heard[index].start + share * (heard[index].end - heard[index].start)

        places = [offset * offsets[-1] / max(own[-1], 1) for offset in own]
        for text, (start, end) in zip(texts, itertools.pairwise(places), strict=True):
            # Less than a letter of a word is not worth the pause beside it.
            first = bisect.bisect_right(offsets, start + 0.5) - 1
            last = bisect.bisect_left(offsets, end - 0.5) - 1
            self._add(text, time_at(max(start, offsets[first]), first), time_at(min(end, offsets[last + 1]), last))

    def _squeeze(self, head: list[str], middle: list[str], tail: list[str], latest: float) -> None:
        """Put words that nothing was heard for into the gap that ends at `latest`, at a speaker's pace or faster."""
        if middle and self._words and (needed := latest - _INSTANT * len(middle)) < self._words[-1].end:
            last = self._words[-1]
            self._words[-1] = replace(last, end=round(max(needed, (last.start + last.end) / 2), 3))
        earliest = self._words[-1].end if self._words else 0.0
        sizes = [(_size(text) or _REWORDED) + 1 for text in (*head, *middle, *tail)]
        pace = min(1 / USUAL_RATE, (latest - earliest) / sum(sizes))
        staying = len(head) + len(middle) if self._words else 0
        for index, text in enumerate((*head, *middle, *tail)):
            start = latest - pace * sum(sizes[index:]) if index == staying else self._words[-1].end
            self._add(text, start, min(start + pace * sizes[index], latest))

    def _add(self, text: str, start: float, end: float) -> None:
        start = max(start, self._words[-1].end if self._words else 0)
        self._words.append(Word(word=text, start=round(start, 3), end=round(max(end, start), 3), probability=0.0))

    def _note(self, kind: Literal["dropped", "doubted"], words: Sequence[Word], message: str) -> None:
        self.notices.append(Notice(kind=kind, start=words[0].start, end=words[-1].end, message=message))


def _parts(word: Word) -> list[Word]:
    """A heard word, cut as a script's would be. Marks alone are left out."""
    cuts = [0, *sorted(line_breaks(word.word) if is_unspaced(word.word) else ()), len(word.word)]
    parts = spread([word.word[start:end] for start, end in itertools.pairwise(cuts)], word)
    return [part for part in parts if _key(part.word)]


def _count_within(heard: Sequence[Word], texts: Sequence[str]) -> int:
    """How many of the first words it takes to have as many letters as `texts`."""
    offsets = list(itertools.accumulate((_size(word.word) for word in heard), initial=0))
    return bisect.bisect_left(offsets, sum(map(_size, texts)))


def _key(text: str) -> str:
    return word_key(unicodedata.normalize("NFKC", text))


def _size(text: str) -> int:
    return letters(_key(text))


def _text(words: Sequence[Word]) -> str:
    return "".join(word.word for word in words)
