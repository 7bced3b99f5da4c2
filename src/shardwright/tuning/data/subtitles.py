"""Recordings with SubRip or WebVTT files beside them, and the cues that those would have if they were clean."""

from __future__ import annotations

import collections
import html
import html.entities
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from shardwright.errors import DataError, OptionError
from shardwright.speech.audio.suffixes import MEDIA_SUFFIXES
from shardwright.speech.text.languages import UNSPACED_LETTER, language_code, possible_language
from shardwright.tuning.data.rows import RawRow
from shardwright.tuning.data.text_files import open_text

SUFFIXES = (".srt", ".vtt")
_LARGEST = 64_000_000
_NOT_LANGUAGES = ("sdh", "cc", "old", "new", "bak", "fix", "raw", "asr", "sub", "srt", "vtt")
_TAGS = "b|i|u|s|c|v|em|strong|font|span|lang|ruby|p|div"
_MARKUP = re.compile(
    rf"<rt\b.*?(</rt>|(?=</ruby>))|</?({_TAGS})([\s.][^<>]*)?>|</?\s+({_TAGS})\s*>|<[\d:]+\.\d+>"
    r"|\{\\[^{}]*\}|\{/?[biu]\}"
    "|[\ufeff\u2060\u200e\u200f\u202a-\u202e]",
    re.IGNORECASE,
)
_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
# Converters leave SubStation's \N and \h in. They are no such codes in a cue with a drive, or another backslash.
_PATH = re.compile(r"\b[A-Za-z]:\\(?!N[A-Z][a-z]|N\W)|\\[^Nnh]|(\b[A-Z]{3,}|%|\.\.|~)\\[Nh][a-z]")
_NOT_A_CUE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_SPEAKER = re.compile(r"^(?:- ?)?([^\s:][^:\n!?]{0,59}):\s+(?=\S)", re.MULTILINE)
_ENTITY = re.compile(r"&#?\w+;")  # HTML also takes some without their semicolon, as in "cut&copy".
_WRAPPED = regex.compile(rf"(?<={UNSPACED_LETTER})\n(?={UNSPACED_LETTER})")
_TIME = r"(?:\d+:)?\d+:\d+[.,]\d+"
_TIMING = re.compile(rf"\s*({_TIME})\s*-+>\s*({_TIME})")
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,2}):(\d{1,2})[.,](\d{1,3})")
_MEANT_AS_TIMING = re.compile(r"\W*(\d.*-->|\d+: ?\d+: ?\d+[.,:]\d+\W+\d+: ?\d+: ?\d+[.,:]\d+\W*$)")
_TOUCHING = 0.25  # Seconds between two cues of which the second may repeat the first one's lines.
_REPEATED_LINES = 20  # Letters. People seldom repeat so many as whole lines, or twice as many within lines.
_SLOPPY = 0.5  # An overlap of up to this is loose timing. A longer one may be two people who talk at once.


class Cue(NamedTuple):
    """A cue's `text` is said from `start` to `end` seconds. `number` is its place in the file, from 1."""

    start: float
    end: float
    text: str
    number: int = 0


def find_subtitles(folder: Path, language: str | None) -> list[Path]:
    """The subtitles below `folder`, one for each recording. Among several, those in `language` count.

    If there are any, the recordings that have none follow them.

    Raises:
        DataError: A recording has several that differ, and nothing chooses.
    """
    chosen: list[Path] = []
    bare: list[Path] = []
    files = sorted(file for file in folder.rglob("*") if _is_visible(file, folder))
    for _, group in itertools.groupby(sorted(files, key=lambda file: file.parent), lambda file: file.parent):
        siblings = list(group)
        recordings = _recordings(siblings)
        by_recording: dict[Path, list[Path]] = {}
        for file in siblings:
            if file.suffix.lower() in SUFFIXES:
                by_recording.setdefault(_recording_of(file, recordings)[0] or file, []).append(file)
        chosen += [_choose(among, recordings, language) for among in by_recording.values()]
        subtitled = {recording.stem for recording in by_recording}
        bare += [file for name, file in recordings.items() if name == file.name and file.stem not in subtitled]
    return chosen + bare if chosen else []


def _is_visible(file: Path, folder: Path) -> bool:
    return not any(part.startswith(".") for part in file.relative_to(folder).parts) and not file.is_dir()


def _recordings(files: Sequence[Path]) -> dict[str, Path]:
    """Each recording under its name, and under its stem. Of talk.mp4 and talk.wav, the smaller has the stem."""
    media = [file for file in files if file.suffix.lower() in (*MEDIA_SUFFIXES, ".ts") and file.exists()]
    media.sort(key=lambda file: -file.stat().st_size)
    return {file.stem: file for file in media} | {file.name: file for file in media}


def _recording_of(subtitles: Path, recordings: dict[str, Path]) -> tuple[Path | None, str]:
    """The recording that `subtitles` are named for, and the language in their name, if any."""
    parts = subtitles.stem.split(".")
    for kept in range(len(parts), 0, -1):
        if recording := recordings.get(".".join(parts[:kept])):
            return recording, next(filter(_is_language, parts[kept:]), "")
    return None, ""


def _is_language(word: str) -> bool:
    try:
        return bool(word) and word.lower() not in _NOT_LANGUAGES and bool(possible_language(word))
    except OptionError:
        return False


def _choose(among: list[Path], recordings: dict[str, Path], language: str | None) -> Path:
    if len(among) > 1 and language:
        named = [file for file in among if _names(_recording_of(file, recordings)[1], language)]
        among = named or among
    if len(among) > 1 and len({tuple(cue.text for cue in read_cues(file)) for file in among}) > 1:
        raise DataError(
            f"{among[0]} and {among[1].name} are different subtitles for one recording, and one may be a translation. "
            "Choose with --language, or name the files that you mean in place of the folder."
        )
    return among[0]


def _names(suffix: str, language: str) -> bool:
    try:
        return bool(suffix) and language_code(suffix, [language]) == language
    except OptionError:
        return False


def read_rows(files: Sequence[Path]) -> Iterator[tuple[Path, RawRow]]:
    """One row for each file: its whole recording, with `cues`."""
    for folder, group in itertools.groupby(files, lambda file: file.parent):
        recordings = _recordings(sorted(folder.glob("*")))
        for file in group:
            recording, language = _recording_of(file, recordings)
            try:
                if file.suffix.lower() not in SUFFIXES:
                    raise DataError(f"this recording has no subtitles, such as {file.stem}.srt.")
                cues = read_cues(file)
                if recording is None:
                    raise DataError(f"no recording beside it has its name, as {file.stem.split('.')[0]}.mp3 would.")
                yield file, (1, {"audio": recording.name, "cues": cues, "text_language": language})
            except DataError as error:
                yield file, (1, str(error))


def read_cues(file: Path) -> list[Cue]:
    """The cues of `file` in order of time, as plain text, each said once."""
    with open_text(file) as opened:
        if file.stat().st_size > _LARGEST:
            raise DataError(f"{file} has over {_LARGEST // 1_000_000} MB, which no subtitles have.")
        text = opened.read()
    cues = []
    for number, (start, end, lines) in enumerate(_blocks(file, text), 1):
        if plain := _plain(lines):
            cues.append(Cue(start, end, plain, number))
    if not cues:
        raise DataError(f"{file} has no cue with text.")
    cues = _unrolled(_without_doubles(sorted(cues, key=lambda cue: cue.start)))
    cues = _without_speakers(cues)
    return [cue._replace(text=" ".join(_WRAPPED.sub("", cue.text).split())) for cue in _trimmed(cues)]


def _blocks(file: Path, text: str) -> Iterator[tuple[float, float, list[str]]]:
    """Each cue's start, end and lines."""
    lines = text.split("\n")
    vtt = text.lstrip().startswith("WEBVTT") or file.suffix.lower() == ".vtt"
    double_spaced = not any(lines[1::2])
    starts = [index for index, line in enumerate(lines) if _TIMING.match(line) or _MEANT_AS_TIMING.match(line)]
    for start, stop in itertools.pairwise([*starts, len(lines)]):
        timing = _TIMING.match(lines[start])
        clocks = [clock for time in timing.groups() if (clock := _CLOCK.match(time))] if timing else []
        if len(clocks) < 2:
            raise DataError(f"{file} has times that cannot be read in line {start + 1}. Write them as 00:01:02,500.")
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


def _plain(lines: Sequence[str]) -> str:
    """The text of `lines` without markup. Line breaks stay."""
    text = _MARKUP.sub("", _BREAK.sub("\n", "\n".join(lines)))
    if not _PATH.search(text):
        text = text.replace("\\N", "\n").replace("\\h", " ")
    text = _ENTITY.sub(_unescaped, text)
    return "\n".join(" ".join(line.split()) for line in _MARKUP.sub(_invisible, text).split("\n") if line.strip())


def _unescaped(match: re.Match[str]) -> str:
    return html.unescape(match[0]) if match[0][1] == "#" else html.entities.html5.get(match[0][1:], match[0])


def _invisible(match: re.Match[str]) -> str:
    """What was escaped is text, even if it looks like markup. Marks of direction are not."""
    return match[0] if len(match[0]) > 1 else ""


def _without_doubles(cues: list[Cue]) -> list[Cue]:
    """One cue for those that show the same text at the same time."""
    kept: list[Cue] = []
    for cue in cues:
        if kept and cue.text == kept[-1].text and cue.start < (kept[-1].start + kept[-1].end) / 2:
            kept[-1] = kept[-1]._replace(end=max(cue.end, kept[-1].end))
        else:
            kept.append(cue)
    return kept


def _unrolled(cues: list[Cue]) -> list[Cue]:
    """Rolling captions with each line once. People repeat themselves too, so it is the file that must roll."""
    added = [cues[0].text, *(_added(before, cue) for before, cue in itertools.pairwise(cues))]
    steps = [
        (cue.text.removesuffix(new), new)
        for before, cue, new in zip(cues, cues[1:], added[1:], strict=False)
        if new and cue.start - before.end <= _TOUCHING
    ]
    repeated = [shown for shown, _ in steps if shown]
    letters = sum(len(shown.strip()) + 2 * len(regex.findall(UNSPACED_LETTER, shown)) for shown in repeated)
    by_line = any(shown.endswith("\n") for shown in repeated)
    long = letters >= _REPEATED_LINES if by_line else len(repeated) > 1 and letters >= 2 * _REPEATED_LINES
    rolls = [bool(shown) and new not in shown for shown, new in steps]
    rolls_on = any(map(all, itertools.pairwise(rolls)))
    if not (long or rolls_on) or 3 * len(repeated) < len(steps):
        return cues
    return [cue._replace(text=new) for cue, new in zip(cues, added, strict=True) if new]


def _added(before: Cue, cue: Cue) -> str:
    """The text of `cue`, less what the last lines of the cue before it showed."""
    lines = before.text.split("\n")
    for first in range(len(lines) if cue.start - before.end <= _TOUCHING else 0):
        shown = "\n".join(lines[first:])
        if cue.text.startswith(shown) and not cue.text[len(shown) :][:1].strip():
            return cue.text[len(shown) :].strip()
    return cue.text


def _without_speakers(cues: list[Cue]) -> list[Cue]:
    """The cues without the "Name: " that meeting programs put before them. Speech has colons too, but seldom so."""
    counts = collections.Counter(name for cue in cues for name in _SPEAKER.findall(cue.text))
    leading = [found[1] for cue in cues if (found := _SPEAKER.match(cue.text))]
    proper = set(filter(_is_proper, counts))
    recurring = {name for name, count in counts.items() if count > 1}
    # Users call themselves what they like, so in a longer file any words that recur will do.
    named = proper >= set(leading) or any(len(cues) > 4 or name in proper or name.islower() for name in recurring)
    if 2 * len(leading) > len(cues) and named:
        names = set(leading) if len(cues) > 1 else {name for name in proper if " " in name}
    elif len(recurring & proper) > 1:  # Only a change of speaker is marked.
        names = proper
    else:
        return cues
    return [
        cue._replace(text=_SPEAKER.sub(lambda found: "" if found[1] in names else found[0], cue.text)) for cue in cues
    ]


def _is_proper(name: str) -> bool:
    """Whether it is written as a name is, unlike "He said" and "Step 2"."""
    words = re.sub(r"(?<=.)\(.*\)|(?i:(?<=speaker) \d+)", "", name).split()
    return len(words) <= 4 and all(word[0].isalpha() and not word.islower() for word in (words[0], words[-1]))


def _trimmed(cues: list[Cue]) -> Iterator[Cue]:
    for cue, after in itertools.pairwise(cues):
        lingers = cue.start < after.start < cue.end <= min(after.start + _SLOPPY + 1e-6, after.end)
        yield cue._replace(end=after.start) if lingers else cue
    yield cues[-1]
