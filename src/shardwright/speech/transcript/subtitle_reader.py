"""Reading SubRip and WebVTT as people and programs write them."""

from __future__ import annotations

import html
import html.entities
import itertools
import re
from collections.abc import Iterator, Sequence

from shardwright.errors import DataError

_TAGS = "b|i|u|s|c|v|em|strong|font|span|lang|ruby|p|div"
_MARKUP = re.compile(
    rf"<rt\b.*?(</rt>|(?=</ruby>))|</?({_TAGS})([\s.][^<>]*)?>|</?\s+({_TAGS})\s*>|<[\d:]+\.\d+>"
    r"|\{\\[^{}]*\}|\{/?[biu]\}|[\ufeff\u2060]",
    re.IGNORECASE,
)
_DIRECTION = re.compile("[\u200e\u200f\u202a-\u202e]")
_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
# Converters leave SubStation's \N and \h in. They are no such codes in a cue with a drive, or another backslash.
_PATH = re.compile(r"\b[A-Za-z]:\\(?!N[A-Z][a-z]|N\W)|\\[^Nnh]|(\b[A-Z]{3,}|%|\.\.|~)\\[Nh][a-z]")
_NOT_A_CUE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_ENTITY = re.compile(r"&#?\w+;")  # HTML also takes some without their semicolon, as in "cut&copy".
_TIME = r"(?:\d+:)?\d+:\d+[.,]\d+"
_TIMING = re.compile(rf"\s*({_TIME})\s*-+>\s*({_TIME})")
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,2}):(\d{1,2})[.,](\d{1,3})")
_MEANT_AS_TIMING = re.compile(r"\W*(\d.*-->|\d+: ?\d+: ?\d+[.,:]\d+\W+\d+: ?\d+: ?\d+[.,:]\d+\W*$)")


def before_cues(lines: Sequence[str]) -> str | None:
    """What comes before the first cue's times, or None if these are not the lines of subtitles."""
    return next(("\n".join(lines[:index]) for index, line in enumerate(lines) if _TIMING.match(line)), None)


def has_markup(lines: Sequence[str]) -> bool:
    """Whether `plain` takes any styling out of a cue's lines."""
    return any(len(found[0]) > 1 for line in lines for found in _MARKUP.finditer(line))


def blocks(name: str, text: str) -> Iterator[tuple[float, float, list[str]]]:
    """Each cue's start, end and lines."""
    lines = text.split("\n")
    vtt = text.lstrip().startswith("WEBVTT") or name.lower().endswith(".vtt")
    double_spaced = not any(lines[1::2])
    starts = [index for index, line in enumerate(lines) if _TIMING.match(line) or _MEANT_AS_TIMING.match(line)]
    for start, stop in itertools.pairwise([*starts, len(lines)]):
        timing = _TIMING.match(lines[start])
        clocks = [clock for time in timing.groups() if (clock := _CLOCK.match(time))] if timing else []
        if len(clocks) < 2:
            raise DataError(f"{name} has times that cannot be read in line {start + 1}. Write them as 00:01:02,500.")
        body = lines[start + 1 : stop]
        if vtt:
            body = _without_notes(body[1::2] if double_spaced else body, stop < len(lines))
        elif stop < len(lines):
            body = _without_next_number(body)
        yield _seconds(clocks[0]), _seconds(clocks[1]), body


def _seconds(clock: re.Match[str]) -> float:
    """The time is summed in whole milliseconds, since stored digests depend on the exact float."""
    hours, minutes, seconds, fraction = clock.groups("0")
    return (1000 * (3600 * int(hours) + 60 * int(minutes) + int(seconds)) + int(fraction.ljust(3, "0"))) / 1000


def _without_notes(body: list[str], followed: bool) -> list[str]:
    """The lines from a WebVTT timing to the next, less notes and the next cue's name. A blank line may hold spaces."""
    blocks = [list(lines) for filled, lines in itertools.groupby(body, lambda line: bool(line.strip())) if filled]
    if followed and blocks and body[-1].strip():
        named = len(blocks[-1]) == 1 and (len(blocks) > 1 or body[0] == "")
        blocks[-1] = [] if named else _without_next_number(blocks[-1])
    own = blocks[:1] if body and body[0] else []
    return [line for block in blocks if block in own or not (block and _NOT_A_CUE.match(block[0])) for line in block]


def _without_next_number(body: list[str]) -> list[str]:
    """The next cue's number stands right above its timing or, in a double-spaced file, alone between blank lines."""
    filled = [index for index, line in enumerate(body) if line.strip()]
    if not filled or not body[last := filled[-1]].strip(" \t\ufeff").isdecimal():
        return body
    spacing = len(body) - 1 - last
    apart = not spacing or last - (filled[-2] if len(filled) > 1 else -1) > 2 * spacing
    return body[:last] if apart else body


def plain(lines: Sequence[str], keep_direction: bool = False) -> str:
    """The text of `lines` without markup. Line breaks stay."""
    text = _MARKUP.sub("", _BREAK.sub("\n", "\n".join(lines)))
    if not _PATH.search(text):
        text = text.replace("\\N", "\n").replace("\\h", " ")
    text = _ENTITY.sub(_unescaped, text)
    if not keep_direction:
        text = _DIRECTION.sub("", text)
    return "\n".join(" ".join(line.split()) for line in _MARKUP.sub(_invisible, text).split("\n") if line.strip())


def _unescaped(match: re.Match[str]) -> str:
    return html.unescape(match[0]) if match[0][1] == "#" else html.entities.html5.get(match[0][1:], match[0])


def _invisible(match: re.Match[str]) -> str:
    """What was escaped is text, even if it looks like markup. Invisible marks are not."""
    return match[0] if len(match[0]) > 1 else ""
