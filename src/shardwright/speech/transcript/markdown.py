"""A transcript as Markdown: paragraphs by speaker and pause, each with its time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import regex

from shardwright.errors import OptionError
from shardwright.speech.text.sentences import SENTENCE_END
from shardwright.speech.transcript.broadcast import columns
from shardwright.speech.transcript.edits import spaced, with_fitting_words
from shardwright.speech.transcript.labels import voice_of
from shardwright.speech.transcript.pieces import flatten
from shardwright.speech.transcript.segment import Segment

_DOUBTED = 0.5  # A word that is less probable than this.
# The pause that ends a paragraph: in the middle of a sentence, and after one.
_LONG_PAUSE_SECONDS = 5.0
_PAUSE_SECONDS = 2.0
# In columns. A long paragraph ends with its next sentence, and one with no punctuation at twice the length.
_LONG = 600

# A line starts with our own text, so only what is markup within a line matters.
_MARKUP = regex.compile(r"[\\`*_\[\]~$]")
_HTML = regex.compile(r"<|&(?=#?\w+;)")
# Asterisks are sure to open and close emphasis only beside a letter or a digit.
_CORE = regex.compile(r"[\p{L}\p{N}](?:.*[\p{L}\p{N}])?\p{M}*")
_MARK = "\x02"


def markdown(segments: Sequence[Segment], mark_doubts: bool) -> str:
    """The paragraphs of `segments`, each of which has text."""
    if mark_doubts and segments and not any(segment.words for segment in segments):
        raise OptionError("mark_doubts needs the words' probabilities. Transcribe with --word-timestamps.")
    return "\n".join(_paragraph(paragraph, mark_doubts) for paragraph in _paragraphs(segments))


def _paragraphs(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    paragraph: list[Segment] = []
    size = 0
    for segment in segments:
        if paragraph and _ends_paragraph(paragraph[-1], segment, size):
            yield paragraph
            paragraph = []
            size = 0
        paragraph.append(segment)
        size += columns(segment.text)
    if paragraph:
        yield paragraph


def _ends_paragraph(last: Segment, following: Segment, size: int) -> bool:
    pause = following.start - last.end
    if voice_of(last).label != voice_of(following).label or pause >= _LONG_PAUSE_SECONDS or size >= 2 * _LONG:
        return True
    return bool(SENTENCE_END.search(last.text)) and (pause >= _PAUSE_SECONDS or size >= _LONG)


def _paragraph(segments: Sequence[Segment], mark_doubts: bool) -> str:
    texts = (_marked(segment) if mark_doubts else flatten(spaced(segment.text)) for segment in segments)
    text = regex.sub(" +", " ", "".join(texts)).strip().replace(2 * _MARK, "")
    text = _escape(text).replace(_MARK, "*")
    minutes, seconds = divmod(int(segments[0].start), 60)
    time = f"({minutes // 60}:{minutes % 60:02}:{seconds:02})"
    label = voice_of(segments[0]).label
    return f"**{_escape(label)}** {time}: {text}\n" if label else f"{time} {text}\n"


def _marked(segment: Segment) -> str:
    """A segment's text, with a mark on either side of each run of doubted words."""
    if not (words := with_fitting_words(segment).words):
        return flatten(spaced(segment.text))
    parts = []
    for doubted, run in itertools.groupby(words, lambda word: word.probability < _DOUBTED):
        text = flatten("".join(word.word for word in run))
        parts.append(_CORE.sub(rf"{_MARK}\g<0>{_MARK}", text) if doubted else text)
    return spaced("".join(parts))


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _HTML.sub(lambda match: "&lt;" if match[0] == "<" else "&amp;", text))
