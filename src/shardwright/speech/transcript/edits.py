"""Edited text, laid over the timed text that it replaces, so that what has not changed keeps its times."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from shardwright.speech.text import graphemes
from shardwright.speech.text.languages import UNSPACED_LETTER
from shardwright.speech.transcript.segment import Segment, Word

# Texts are compared by words, and in an unspaced script by letters. Each has the space before it.
_UNIT = regex.compile(rf"\s*(?:{UNSPACED_LETTER}\p{{M}}*|(?:(?!{UNSPACED_LETTER})\S)+)")
# In a longer text, difflib saves time by starting no match at a common word. In a song, every word may be common.
_MOST_COMPARED_FULLY = 3000


def same_text(one: str, other: str) -> bool:
    """Whether two texts differ in nothing but the kind and the amount of their spaces."""
    return one.split() == other.split()


def words_text(segment: Segment) -> str:
    """What a segment's words say."""
    return "".join(word.word for word in segment.words or ())


def lacks_space(text: str) -> bool:
    """Whether an edit has taken away the space that parts a segment's text from the one before it."""
    return bool(text) and not text[0].isspace() and text[0] not in ",.;:!?" and not graphemes.is_unspaced(text)


def spaced(text: str) -> str:
    """A segment's text, ready to be joined to the one before it."""
    return f" {text}" if lacks_space(text) else text


def with_leading_space(segment: Segment) -> Segment:
    """`segment` with a space before its text, and before its first word."""
    words = segment.words
    if words and not words[0].word[:1].isspace():
        words = (replace(words[0], word=f" {words[0].word}"), *words[1:])
    return replace(segment, text=f" {segment.text}", words=words)


def differences(old: str, new: str) -> list[tuple[str, str]]:
    """Each changed stretch of a text, before and after."""
    before = _UNIT.findall(old)
    after = _UNIT.findall(new)
    changes = ((before[was], after[now]) for same, was, now in _compare(before, after) if not same)
    return [("".join(was).strip(), "".join(now).strip()) for was, now in changes]


def share_out(text: str, parts: Sequence[str]) -> list[str]:
    """`text`, an edit of the joined `parts`, cut into as many parts. What was added between two joins the first."""
    before = [(unit, index) for index, part in enumerate(parts) for unit in _UNIT.findall(part)]
    owners = [index for _, index in before] or [0]
    after = _UNIT.findall(spaced(text))
    shares = [""] * len(parts)
    for _, was, now in _compare([unit for unit, _ in before], after):
        takers = owners[was] or [owners[max(was.start - 1, 0)]]
        for place, unit in enumerate(after[now]):
            shares[takers[place * len(takers) // (now.stop - now.start)]] += unit
    return shares


def with_fitting_words(segment: Segment) -> Segment:
    """`segment` with words that say what its text says. New ones are certain, and share the time that they replace."""
    if not segment.words or same_text(words_text(segment), segment.text):
        return segment
    before = [(unit, word) for word in segment.words for unit in spread(_UNIT.findall(word.word), word)]
    after = _UNIT.findall(segment.text)
    ends = [segment.start, *(unit.end for unit, _ in before)]
    starts = [*(unit.start for unit, _ in before), segment.end]
    words: list[Word] = []
    for same, was, now in _compare([unit.word for unit, _ in before], after):
        if same:
            kept = [
                (replace(unit, word=text), word) for (unit, word), text in zip(before[was], after[now], strict=True)
            ]
            words += [
                _joined([unit for unit, _ in run]) for _, run in itertools.groupby(kept, lambda each: id(each[1]))
            ]
            continue
        start, end = sorted((starts[was.start], ends[was.stop]))  # For added words, those of the pause that they fill.
        neighbour = before[min(was.start, len(before) - 1)][1] if before else segment.words[0]
        words += spread(after[now], replace(neighbour, start=start, end=end, probability=1.0))
    return replace(segment, words=tuple(words))


def with_fitting_times(segment: Segment) -> Segment:
    """`segment` with words that start and end when it does. The inner ones move only if they have to."""
    if not segment.words:
        return segment
    words = list(segment.words)
    if words[0].end <= segment.start or words[-1].start >= segment.end:
        origin = words[0].start
        scale = (segment.end - segment.start) / (words[-1].end - origin or 1)

        def moved(time: float) -> float:
            return round(segment.start + scale * (time - origin), 3)

        words = [replace(word, start=moved(word.start), end=moved(word.end)) for word in words]
    words[0] = replace(words[0], start=segment.start)
    words[-1] = replace(words[-1], end=segment.end)
    return replace(segment, words=tuple(words))


def _compare(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[bool, slice, slice]]:
    """The stretches of two rows of units, and whether each is the same in both."""
    old = [unit.strip() for unit in before]
    new = [unit.strip() for unit in after]
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=len(new) > _MOST_COMPARED_FULLY)
    for tag, *edges in matcher.get_opcodes():
        yield tag == "equal", slice(*edges[:2]), slice(*edges[2:])


def spread(texts: Sequence[str], whole: Word) -> list[Word]:
    """Words that share the time of `whole` by their lengths."""
    offsets = list(itertools.accumulate(map(len, texts), initial=0))
    times = [round(whole.start + (whole.end - whole.start) * offset / (offsets[-1] or 1), 3) for offset in offsets]
    spans = zip(texts, itertools.pairwise(times), strict=True)
    return [replace(whole, word=text, start=start, end=end) for text, (start, end) in spans]


def _joined(units: Sequence[Word]) -> Word:
    return replace(units[0], word="".join(unit.word for unit in units), end=units[-1].end)
