"""Recordings with SubRip or WebVTT files beside them, and the cues that those would have if they were clean."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from shardwright.common.text_files import open_text
from shardwright.errors import DataError, OptionError
from shardwright.speech.audio.suffixes import MEDIA_SUFFIXES
from shardwright.speech.text.languages import UNSPACED_LETTER, language_code, possible_language
from shardwright.speech.transcript import subtitle_reader
from shardwright.tuning.data.rows import RawRow

SUFFIXES = (".srt", ".vtt")
_LARGEST = 64_000_000
_NOT_LANGUAGES = ("sdh", "cc", "old", "new", "bak", "fix", "raw", "asr", "sub", "srt", "vtt")
_SPEAKER = re.compile(r"^(?:- ?)?([^\s:][^:\n!?]{0,59}):\s+(?=\S)", re.MULTILINE)
_WRAPPED = regex.compile(rf"(?<={UNSPACED_LETTER})\n(?={UNSPACED_LETTER})")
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
    for number, (start, end, lines) in enumerate(subtitle_reader.blocks(str(file), text), 1):
        if plain := subtitle_reader.plain(lines):
            cues.append(Cue(start, end, plain, number))
    if not cues:
        raise DataError(f"{file} has no cue with text.")
    cues = _unrolled(_without_doubles(sorted(cues, key=lambda cue: cue.start)))
    cues = _without_speakers(cues)
    return [cue._replace(text=" ".join(_WRAPPED.sub("", cue.text).split())) for cue in _trimmed(cues)]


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
