"""A transcript as txt, srt, vtt, tsv or json."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwright.config import require_choice, require_count
from shardwright.speech.transcript import Segment, Transcript, Word

FORMATS = ("txt", "srt", "vtt", "tsv", "json")

# A cue that spans segments ends at a pause of this length, so that text is not on screen long before it is spoken.
_PAUSE_SECONDS = 3.0
# Players render these in SRT, which has no way to escape them.
_SRT_MARKUP = re.compile(r"<(?=[/A-Za-z])|\{(?=\\)")


@dataclass(frozen=True, kw_only=True)
class CueLimits:
    """How srt and vtt cues are laid out. With no limit, a cue is one segment on one line.

    Attributes:
        max_line_width: Characters on a line. A longer word has a line to itself.
        max_line_count: Lines in a cue. With a width too, cues are filled across segments.
        max_words_per_line: Words on a line. Without a count, each line is a cue.
        highlight_words: Repeat each cue word by word, underlining the one being spoken.
    """

    max_line_width: int | None = None
    max_line_count: int | None = None
    max_words_per_line: int | None = None
    highlight_words: bool = False

    def __post_init__(self) -> None:
        for name in ("max_line_width", "max_line_count", "max_words_per_line"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    @property
    def need_words(self) -> bool:
        """Whether cues start or end inside segments, and so are only exact with word timestamps."""
        return bool(self.max_line_count or self.max_words_per_line or self.highlight_words)


def render(transcript: Transcript, format: str, limits: CueLimits | None = None) -> str:
    """The content of a file of `format`, one of `FORMATS`."""
    require_choice("output_format", format, FORMATS)
    if format == "json":
        return _json(transcript)
    segments = [segment for segment in transcript.segments if one_line(segment.text)]
    if format == "txt":
        return "".join(one_line(segment.text) + "\n" for segment in segments)
    if format == "tsv":
        rows = (f"{round(s.start * 1000)}\t{round(s.end * 1000)}\t{_cell(s.text)}\n" for s in segments)
        return "start\tend\ttext\n" + "".join(rows)
    blocks = ["WEBVTT"] if format == "vtt" else []
    for number, (start, end, text) in enumerate(_timed_texts(segments, format, limits or CueLimits()), 1):
        cue = f"{_clock(start, format)} --> {_clock(max(start, end), format)}\n{text}"
        blocks.append(f"{number}\n{cue}" if format == "srt" else cue)
    return "".join(block + "\n\n" for block in blocks)


def one_line(text: str) -> str:
    """`text` with each run of spaces, line breaks and control characters as one space, and none at its ends."""
    return _flatten(text).strip(" ")


def _flatten(text: str) -> str:
    breaks = {"Cc", "Zl", "Zp"}
    return re.sub(" +", " ", "".join(" " if unicodedata.category(char) in breaks else char for char in text))


def _cell(text: str) -> str:
    """Guarded where a reader would see a formula, or an opening quote that swallows the rows after it."""
    text = re.sub("^(?=[-+=@])", "\u2060", one_line(text))
    return '"' + text.replace('"', '""') + '"' if text.startswith('"') else text


def _json(transcript: Transcript) -> str:
    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        kept = ((name, value) for name, value in pairs if name != "words" or value is not None)
        return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in kept}

    return json.dumps(dataclasses.asdict(transcript, dict_factory=fields), ensure_ascii=False) + "\n"


def _clock(seconds: float, format: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    clock = f"{minutes:02}:{milliseconds // 1000:02}{',' if format == 'srt' else '.'}{milliseconds % 1000:03}"
    return f"{hours:02}:{clock}" if hours or format == "srt" else clock


def _escape(text: str, format: str) -> str:
    if format == "vtt":
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # A word joiner is invisible, and stops a tag from being one.
    return re.sub("-{2,}>", "->", _SRT_MARKUP.sub("\\g<0>\u2060", text))


def _timed_texts(segments: Sequence[Segment], format: str, limits: CueLimits) -> Iterator[tuple[float, float, str]]:
    def show(lines: list[list[Word]], marked: Word | None = None) -> str:
        # Lines are escaped whole, since an arrow or a tag can form across words. Control characters mark the word.
        texts = (
            "".join(re.sub("[^ ].*", "\x02\\g<0>\x03", w.word) if w is marked else w.word for w in line)
            for line in lines
        )
        escaped = "\n".join(_escape(re.sub(" +", " ", text).strip(" "), format) for text in texts)
        return escaped.replace("\x02", "<u>").replace("\x03", "</u>")

    for lines in _cues(segments, limits):
        words = [word for line in lines for word in line]
        if not limits.highlight_words:
            yield words[0].start, words[-1].end, show(lines)
            continue
        shown_until = words[0].start
        for word in words:
            if word.start > shown_until:
                yield shown_until, word.start, show(lines)
            yield word.start, word.end, show(lines, word)
            shown_until = word.end


def _cues(segments: Sequence[Segment], limits: CueLimits) -> Iterator[list[list[Word]]]:
    """Cues, as lines of words."""
    width, per_line = limits.max_line_width or math.inf, limits.max_words_per_line or math.inf
    count = limits.max_line_count or (1 if limits.max_words_per_line else math.inf)
    across_segments = limits.max_line_width and limits.max_line_count
    lines: list[list[Word]] = []
    for segment in segments:
        for index, word in enumerate(_words(segment)):
            if lines:
                line = lines[-1]
                full = len(line) >= per_line or len(("".join(w.word for w in line) + word.word).strip(" ")) > width
                apart = word.start - line[-1].end > _PAUSE_SECONDS if across_segments else index == 0
                if not (full or apart):
                    line.append(word)
                    continue
                if apart or len(lines) >= count:
                    yield lines
                    lines = []
            lines.append([word])
    if lines:
        yield lines


def _words(segment: Segment) -> list[Word]:
    """The segment's words. Without word timestamps, they share its time by their lengths."""
    words = [dataclasses.replace(word, word=_flatten(word.word)) for word in segment.words or ()]
    if not words:
        text = _flatten(segment.text).rstrip(" ")
        pace = (segment.end - segment.start) / len(text)
        # Chinese and Japanese lines may break before any ideograph or kana.
        for match in re.finditer(" ?[^ ][^ \u3041-\u30fa\u4e00-\u9fff]*", text):
            start, end = (segment.start + pace * offset for offset in match.span())
            words.append(Word(word=match.group(), start=start, end=end, probability=1.0))
        words[-1] = dataclasses.replace(words[-1], end=segment.end)
    return [word for word in words if word.word.strip(" ")]
