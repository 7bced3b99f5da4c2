"""A transcript as txt, srt, vtt, tsv or json."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

from shardwright.common.validation import require_choice
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.transcript.cues import ShownCue, make_cues, milliseconds
from shardwright.speech.transcript.pieces import Piece, one_line
from shardwright.speech.transcript.segment import Segment

FORMATS = ("txt", "srt", "vtt", "tsv", "json")

# What players take for markup in SRT, which has no way to escape it. Each match ends inside such a code.
_SRT_MARKUP = re.compile(
    r"""
      < (?= [/A-Za-z] | [^<]* [>\x02\x03] )  # A tag. FFmpeg drops unknown ones, and allows spaces in known ones.
    | \{ (?= \\ | [A-Za-z]: )                # An override of SubStation's or MicroDVD's.
    | \\ (?= [Nnh{}\x02\x03] )               # SubStation's line breaks, hard space and escaped braces.
    | & (?= \#? \w+ ; )                      # An entity.
    | -- (?= > )                             # The arrow between a cue's times.
    """,
    re.VERBOSE,
)


class _Transcript(Protocol):
    """A `Transcript`, whose own module imports this one."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def segments(self) -> Sequence[Segment]: ...

    @property
    def duration(self) -> float: ...


def render(transcript: _Transcript, format: str, limits: CueLimits | None = None, file: str | None = None) -> str:
    """The content of a file of `format`, one of `FORMATS`. json names the recording, if `file` is given."""
    require_choice("output_format", format, FORMATS)
    if format == "json":
        return _json(transcript, file)
    segments = [segment for segment in transcript.segments if one_line(segment.text).strip()]
    if format == "txt":
        return "".join(map(text_line, segments))
    if format == "tsv":
        return _tsv(segments)
    return _subtitles(segments, format, limits or CueLimits(), transcript.duration)


def text_line(segment: Segment) -> str:
    """A segment's line in txt."""
    return f"{_label(segment.channel)}{one_line(segment.text)}\n"


def spreadsheet_text(text: str) -> str:
    """`text` on one line, with an invisible word joiner in front if a spreadsheet would take it for a formula."""
    return re.sub("^(?=[-+=@])", "\u2060", one_line(text))


def json_line(content: object) -> str:
    """`content` as one line of JSON, which holds no character that a terminal would obey."""
    return escape_controls(json.dumps(content, ensure_ascii=False)) + "\n"


def escape_controls(text: str) -> str:
    """`text` with each control character but line feeds and tabs spelled out, as in JSON, where it means the same."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: f"\\u{ord(control.group()):04x}", text)


def _label(channel: int | None) -> str:
    return "" if channel is None else f"[ch{channel}] "


def _tsv(segments: Sequence[Segment]) -> str:
    split = any(segment.channel is not None for segment in segments)
    rows: list[list[object]] = [["start", "end", "text", "channel"]]
    for segment in segments:
        channel = "" if segment.channel is None else segment.channel
        rows.append([milliseconds(segment.start), milliseconds(segment.end), _cell(segment.text), channel])
    return "".join("\t".join(map(str, row if split else row[:-1])) + "\n" for row in rows)


def _cell(text: str) -> str:
    """Quoted where a reader would see an opening quote, which swallows the rows after it."""
    text = spreadsheet_text(text)
    return '"' + text.replace('"', '""') + '"' if text.startswith('"') else text


def _json(transcript: _Transcript, file: str | None) -> str:
    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in pairs}

    content: dict[str, Any] = dataclasses.asdict(transcript, dict_factory=fields)
    for segment, written in zip(transcript.segments, content["segments"], strict=True):
        for name, value in vars(segment).items():
            if value is None:  # A segment has only what is known of it.
                del written[name]
    return json_line(content if file is None else {"file": file} | content)


def _subtitles(segments: Sequence[Segment], format: str, limits: CueLimits, duration: float) -> str:
    # A vtt voice is markup, and takes no room.
    indents = {segment.channel: len(_label(segment.channel)) if format == "srt" else 0 for segment in segments}
    blocks = ["WEBVTT"] if format == "vtt" else []
    for cue in make_cues(segments, limits, duration, indents):
        for start, end, marked in _highlights(cue) if limits.highlight_words else [(cue.start, cue.end, None)]:
            block = f"{_clock(start, format)} --> {_clock(end, format)}\n{_show(cue, marked, format)}"
            blocks.append(f"{len(blocks) + 1}\n{block}" if format == "srt" else block)
    return "".join(block + "\n\n" for block in blocks)


def _highlights(cue: ShownCue) -> Iterator[tuple[int, int, Piece | None]]:
    """A cue's time in parts, each with the piece that is being spoken, if any is."""
    shown_until = cue.start
    for piece in itertools.chain(*cue.lines):
        start = max(milliseconds(piece.start), shown_until)
        end = min(milliseconds(piece.end), cue.end)
        if start < end:
            if shown_until < start:
                yield shown_until, start, None
            yield start, end, piece
            shown_until = end
    if shown_until < cue.end:
        yield shown_until, cue.end, None


def _show(cue: ShownCue, marked: Piece | None, format: str) -> str:
    # A cue is escaped whole, since a tag can form across words and lines. Control characters mark the word.
    texts = (
        "".join(
            re.sub("[^ ](.*[^ ])?", "\x02\\g<0>\x03", piece.text) if piece is marked else piece.text for piece in line
        )
        for line in cue.lines
    )
    escaped = _escape("\n".join(re.sub(" +", " ", text).strip(" ") for text in texts), format)
    label = f"<v ch{cue.channel}>" if format == "vtt" and cue.channel is not None else _label(cue.channel)
    return label + escaped.replace("\x02", "<u>").replace("\x03", "</u>")


def _clock(time: int, format: str) -> str:
    minutes, rest = divmod(time, 60_000)
    hours, minutes = divmod(minutes, 60)
    clock = f"{minutes:02}:{rest // 1000:02}{',' if format == 'srt' else '.'}{rest % 1000:03}"
    return f"{hours:02}:{clock}" if hours or format == "srt" else clock


def _escape(text: str, format: str) -> str:
    if format == "vtt":
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # A word joiner is invisible, and stops a tag from being one.
    return _SRT_MARKUP.sub("\\g<0>\u2060", text)
