"""A transcript in each of its formats."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, ClassVar, Protocol

from shardwright.common.validation import require_choice
from shardwright.errors import OptionError
from shardwright.speech.transcript.broadcast import CHARACTERS_PER_SECOND, columns
from shardwright.speech.transcript.corrections import checksum, segment_checksums
from shardwright.speech.transcript.cues import ShownCue, make_cues, milliseconds
from shardwright.speech.transcript.labels import Voice, voice_of, with_names
from shardwright.speech.transcript.markdown import markdown
from shardwright.speech.transcript.pieces import Piece, one_line
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.speech.transcript.segment import Segment, Turn, Word

FORMATS = ("txt", "srt", "vtt", "tsv", "json", "md", "rttm")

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
    def text(self) -> str: ...

    @property
    def segments(self) -> Sequence[Segment]: ...

    @property
    def turns(self) -> Sequence[Turn]: ...

    @property
    def duration(self) -> float: ...


def render(
    transcript: _Transcript,
    format: str,
    options: RenderOptions | None = None,
    file: str | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> str:
    """The content of a file of `format`, one of `FORMATS`.

    json and rttm name the recording, if `file` is given. `warn` is told of what the options ask for and cannot have.
    """
    require_choice("output_format", format, FORMATS)
    options = options or RenderOptions()
    if options.speaker_names:
        named, turns = with_names(transcript.segments, transcript.turns, options.speaker_names, warn)
        transcript = dataclasses.replace(transcript, segments=named, turns=turns)
    if format == "json":
        return _json(transcript, file)
    segments = [segment for segment in transcript.segments if one_line(segment.text).strip()]
    if format == "txt":
        return "".join(map(text_line, segments))
    if format == "tsv":
        return _tsv(segments)
    if format == "md":
        return markdown(segments, options.mark_doubts)
    if format == "rttm":
        return _rttm(transcript.turns or segments, file)
    # A vtt voice is markup, and takes no room.
    indents = {voice: columns(_prefix(voice)) if format == "srt" else 0 for voice in map(voice_of, segments)}
    cues = make_cues(segments, options, transcript.duration, indents)
    if options.broadcast:
        _report_speed(cues, warn)
    return _subtitles(cues, format, options.highlight_words)


def text_line(segment: Segment) -> str:
    """A segment's line in txt. An aligned text keeps the blank lines between its paragraphs."""
    blank = "\n" if segment.text.startswith("\n\n") else ""
    return f"{blank}{_prefix(voice_of(segment))}{one_line(segment.text)}\n"


def spreadsheet_text(text: str) -> str:
    """`text` on one line, with an invisible word joiner in front if a spreadsheet would take it for a formula."""
    return re.sub("^(?=[-+=@])", "\u2060", one_line(text))


def live_fields(word: Word) -> dict[str, object]:
    """A live word as JSON has it. It has no speaker."""
    return {name: value for name, value in vars(word).items() if name != "speaker"}


def json_line(content: object) -> str:
    """`content` as one line of JSON, which holds no character that a terminal would obey."""
    return escape_controls(json.dumps(content, ensure_ascii=False)) + "\n"


def escape_controls(text: str) -> str:
    """`text` with each control character but line feeds and tabs spelled out, as in JSON, where it means the same."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: f"\\u{ord(control.group()):04x}", text)


def _prefix(voice: Voice) -> str:
    return f"[{voice.label}] " if voice.label else ""


def _tsv(segments: Sequence[Segment]) -> str:
    labels = [name for name in ("channel", "speaker") if any(getattr(each, name) is not None for each in segments)]
    rows = [["start", "end", "text", *labels]]
    for segment in segments:
        times = [str(milliseconds(time)) for time in (segment.start, segment.end)]
        values = [getattr(segment, name) for name in ("text", *labels)]
        rows.append(times + ["" if value is None else _cell(str(value)) for value in values])
    return "".join("\t".join(row) + "\n" for row in rows)


def _cell(text: str) -> str:
    """Quoted where a reader would see an opening quote, which swallows the rows after it."""
    text = spreadsheet_text(text)
    return '"' + text.replace('"', '""') + '"' if text.startswith('"') else text


def _json(transcript: _Transcript, file: str | None) -> str:
    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in pairs}

    content: dict[str, Any] = dataclasses.asdict(transcript, dict_factory=fields)
    words = [word for segment in content["segments"] for word in segment["words"] or ()]
    for part in (*words, *content["turns"]):
        _keep_known(part, ("speaker", "channel"))
    for segment, written in zip(transcript.segments, content["segments"], strict=True):
        _keep_known(written, [name for name, value in vars(segment).items() if value is None])
        if segment.words:
            written["checksums"] = segment_checksums(segment)
    if not transcript.turns:
        del content["turns"]
    content["checksum"] = checksum(transcript.text)
    return json_line(content if file is None else {"file": file} | content)


def _keep_known(fields: dict[str, object], optional: Sequence[str]) -> None:
    for name in optional:
        if name in fields and fields[name] is None:
            del fields[name]


def _rttm(turns: Sequence[Turn | Segment], file: str | None) -> str:
    """NIST's format, whose fields are parted by spaces and whose channels count from 1."""
    recording = _field(PurePath(file or "").stem) or "audio"
    lines = []
    for turn in turns:
        if not (label := voice_of(turn).label):
            raise OptionError("rttm says who speaks when, and this transcript does not. Transcribe with --diarize.")
        times = f"{turn.start:.3f} {turn.end - turn.start:.3f}"
        lines.append(f"SPEAKER {recording} {(turn.channel or 0) + 1} {times} <NA> <NA> {_field(label)} <NA> <NA>\n")
    return "".join(lines)


def _field(text: str) -> str:
    return "_".join(one_line(text).split())


def _report_speed(cues: Sequence[ShownCue], warn: Callable[[str], None]) -> None:
    fast = [f"{_clock(cue.start, 'vtt')} ({math.ceil(cue.speed)})" for cue in cues if cue.speed > CHARACTERS_PER_SECOND]
    if fast:
        warn(
            f"{len(fast):,} of {len(cues):,} cues {'is' if len(fast) == 1 else 'are'} too fast to read, with over "
            f"{CHARACTERS_PER_SECOND} characters a second. Shorten the text at {', '.join(fast)}."
        )


def _subtitles(cues: Sequence[ShownCue], format: str, highlight: bool) -> str:
    blocks = ["WEBVTT"] if format == "vtt" else []
    for cue in cues:
        for start, end, marked in _highlights(cue) if highlight else [(cue.start, cue.end, None)]:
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
    text = "\n".join(re.sub(" +", " ", text).strip(" ") for text in texts)
    if format == "vtt" and cue.voice.label:
        escaped = f"<v {_escape(cue.voice.label, format)}>{_escape(text, format)}"
    else:
        escaped = _escape(_prefix(cue.voice) + text, format)
    return escaped.replace("\x02", "<u>").replace("\x03", "</u>")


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
