"""Rows of data as clips: a recording or a slice of one, with its transcript or its label."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.errors import DataError, OptionError
from shardwright.speech.text.languages import UNSPACED, language_code
from shardwright.tuning.data.columns import Columns
from shardwright.tuning.data.parquet import Embedded
from shardwright.tuning.data.rows import Listing, Problem
from shardwright.tuning.data.sources import read_rows
from shardwright.tuning.data.subtitles import Cue

_TASKS = dict.fromkeys(("transcribe", "transcription", "asr"), "transcribe")
_TASKS |= dict.fromkeys(("translate", "translation", "ast", "s2t_translation"), "translate")
_TIME_MARK = re.compile(r"<\|(\d+(?:\.\d+)?)\|>")


class Timing(NamedTuple):
    """When a clip's words are said, in seconds from its start.

    Attributes:
        cues: The clip's cues, in order of their starts.
        before: The cues of the window that ends where this one starts, on that window's clock.
        following: Where the next cue starts, if the model's window would end in the middle of it.
        pause: The offset and the duration of a stretch of the recording, near by, that has no cue.
    """

    cues: tuple[Cue, ...]
    before: tuple[Cue, ...] = ()
    following: float | None = None
    pause: tuple[float, float] | None = None


class Clip(NamedTuple):
    """One row. `text` and `label` are None where there is no such column; `duration` is None for "to the end".

    Attributes:
        embedded: The Parquet cell that may hold the recording, in place of the file at `path`.
        maybe_cut: `offset` may only say where the file was cut from. Its length tells.
        whole: Whether the row is a whole subtitled recording, yet to be packed into windows.
    """

    path: str
    text: str | None
    label: str | None
    language: str | None
    offset: float
    duration: float | None
    listed_in: str
    row: int
    task: str | None = None
    timing: Timing | None = None
    embedded: Embedded | None = None
    maybe_cut: bool = False
    whole: bool = False

    def reference(self, language: str | None) -> str:
        """The clip's text. Cues are joined as `language` joins words."""
        if self.timing is None:
            return self.text or ""
        return ("" if language in UNSPACED else " ").join(cue.text for cue in self.timing.cues)


class Manifest(Listing[Clip]):
    """A listing of recordings."""

    @property
    def clips(self) -> Sequence[Clip]:
        return self.rows


def read_manifest(
    path: str | os.PathLike[str],
    columns: Columns | None = None,
    *,
    language: str | None = None,
    task: str | None = None,
    added: Collection[str] = (),
) -> Manifest:
    """Read an index, Parquet or subtitles, or the folder that holds them. No recording is opened.

    Args:
        path: The data set.
        columns: The user's names for its columns.
        language: The language that is spoken, if it is known. With `task`, it chooses among a recording's subtitles.
        task: The task of rows that name none.
        added: Language codes beyond Whisper's.

    Raises:
        DataError: There is no index, it has no rows, or its columns cannot be told.
    """
    path = Path(path)
    columns = columns or Columns()
    for role in ("target", "messages"):
        if getattr(columns, role) is not None:
            raise OptionError(f"--{role}-column is for a text model, and this one takes recordings.")
    if columns.plain_text:
        raise OptionError("--plain-text is for a text model, and this one takes recordings.")
    doubts: list[str] = []
    reader = _Reader(columns, task == "translate", frozenset(added))
    clips = []
    problems = []
    for file, (row, fields) in read_rows(path, columns, doubts, "en" if task == "translate" else language):
        try:
            if isinstance(fields, str):
                raise DataError(fields)
            clips.append(reader.clip(fields, str(file), row))
        except DataError as error:
            problems.append(Problem(str(file), row, str(error)))
    if not clips and not problems:
        raise DataError(f"{path} lists no recordings. Give it the header file_name,text and a row for each.")
    if reader.other_tasks:
        examples = ", ".join(map(repr, sorted(reader.other_tasks)[:3]))
        doubts.append(
            f"{path}: tasks such as {examples} are neither transcribe nor translate. Write one of those, or add "
            "--ignore-column with that column's name."
        )
    other = (clip for clip in clips if clip.whole and clip.language not in (None, language))
    if language and _language(language, frozenset(added))[0] == language and (clip := next(other, None)):
        doubts.append(
            f"{clip.listed_in} is named as {clip.language!r}, and --language is {language!r}. If it is an English "
            "translation, add --task translate. Else leave out --language, or add --language-column none."
        )
    return Manifest(path, clips, problems, doubts)


class _Reader:
    def __init__(self, columns: Columns, translating: bool, added: frozenset[str]) -> None:
        self._columns = columns
        self._translating = translating
        self._added = added
        self.other_tasks: set[str] = set()

    def clip(self, fields: dict[str, Any], index: str, row: int) -> Clip:
        embedded = fields["audio"] if isinstance(fields["audio"], Embedded) else None
        audio = (embedded.name if embedded else fields["audio"]).strip().replace("\\", "/")
        if not audio and not embedded:
            raise DataError("it names no recording.")
        path = os.path.join(os.path.dirname(index), audio) if audio else f"{index}#{row}"
        if "cues" in fields:
            stated = None if self._columns.language == "none" else self._language(fields["text_language"])
            if self._translating and stated not in (None, "en"):
                raise DataError(f"its name says that it is in {stated!r}, and --task translate needs English text.")
            spoken = None if self._translating else stated
            timing = Timing(tuple(fields["cues"]))
            return Clip(path, "", None, spoken, 0.0, None, index, row, timing=timing, whole=True)
        text = fields.get("text")
        label = fields.get("label")
        offset, duration, maybe_cut = _slice(fields)
        language = self._language(fields.get("language"))
        clip = Clip(
            path,
            None if text is None else " ".join(text.split()),
            None if label is None else sys.intern(label.strip()),
            language,
            offset,
            duration,
            index,
            row,
            task=self._task(fields, language),
            embedded=embedded,
            maybe_cut=maybe_cut,
        )
        marked = clip.text and "<|" in clip.text and _TIME_MARK.search(clip.text)
        return _with_marks(clip) if marked else clip

    def _language(self, name: str | None) -> str | None:
        code, objection = _language(name.strip(), self._added) if name and name.strip() else (None, None)
        if objection:
            raise DataError(objection)
        return code

    def _task(self, fields: dict[str, Any], language: str | None) -> str | None:
        named = fields.get("task", "").strip()
        task = _TASKS.get(named.lower().strip("<|>"))
        if named and task is None and len(self.other_tasks) < 10:
            self.other_tasks.add(named)
        if self._columns.language == "none" or (target := self._language(fields.get("target_language"))) is None:
            return task
        if target != "en" and (task == "translate" or language not in (None, target)):
            raise DataError(f"its text is a translation into {target!r}, and Whisper translates only into English.")
        if language is None:
            return task
        if task == "transcribe" and language != target:
            raise DataError(f"its task is {named!r}, but its text is in English and its speech in {language!r}.")
        return "transcribe" if language == target else "translate"


def _with_marks(clip: Clip) -> Clip:
    """Turn the timestamp tokens that were typed into a clip's text into cues."""
    assert clip.text is not None
    parts = [part.strip() for part in _TIME_MARK.split(clip.text)]
    times = [float(time) for time in parts[1::2]]
    texts = parts[2:-1:2]
    cues = [Cue(start, end, text) for start, end, text in zip(times, times[1:], texts, strict=False) if text]
    if parts[0] or parts[-1] or times != sorted(times) or any(cue.end <= cue.start for cue in cues):
        raise DataError(
            "its text has timestamp tokens, but not in rising order around all of its words, as in "
            "<|0.00|> Yes.<|1.20|><|1.20|> Go on.<|2.50|>"
        )
    return clip._replace(text=" ".join(cue.text for cue in cues), timing=Timing(tuple(cues)))


def _slice(fields: dict[str, Any]) -> tuple[float, float | None, bool]:
    """Where a row's audio starts, how long it lasts if not to the end, and whether that may be where it came from."""
    if (offset := _seconds(fields, "offset")) is not None and (duration := _seconds(fields, "duration")):
        return offset, duration, False
    start = _seconds(fields, "start") if offset is None else offset
    maybe_cut = start is None
    start = _in_any_unit(fields, "start") if start is None else start
    end = _in_any_unit(fields, "end")
    if start is None and fields.keys() & {"offset", "start", "start_s", "start_ms"}:
        start = 0.0  # The cell is empty.
    maybe_cut = maybe_cut and bool(start)
    if end is None:
        # Without a start, a duration only describes the file, often rounded: cutting to it would lose speech.
        return (0.0, None, False) if start is None else (start, _in_any_unit(fields, "duration") or None, maybe_cut)
    start = start or 0.0
    if end <= start:
        raise DataError(f"it ends at {end:g} s, which is not after its start at {start:g} s.")
    return start, end - start, maybe_cut


def _in_any_unit(fields: dict[str, Any], role: str) -> float | None:
    for name, in_a_second in ((role, 1), (f"{role}_s", 1), (f"{role}_ms", 1000)):
        if (number := _seconds(fields, name)) is not None:
            return number / in_a_second
    return None


@functools.lru_cache(maxsize=256)
def _language(name: str, added: frozenset[str]) -> tuple[str | None, str | None]:
    """A language's code, or why it has none. Finding a near spelling is too slow to repeat for a million rows."""
    try:
        return language_code(name, added), None
    except OptionError as error:
        return None, f"{error} A new language needs --borrow-language; --language-column none ignores the column."


def _seconds(fields: dict[str, Any], role: str) -> float | None:
    written = fields.get(role, "").strip()
    if not written:
        return None
    try:
        if clock := re.fullmatch(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)", written):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        # A comma before exactly three digits may be a decimal mark or a thousands mark, so it is left to fail.
        seconds = float(written if re.fullmatch(r"[1-9]\d{0,2},\d{3}", written) else written.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise DataError(
            f"its {role.partition('_')[0]} is {written!r}. Write it in seconds, such as 12.5, "
            "or leave the column out with --ignore-column."
        )
    return seconds
