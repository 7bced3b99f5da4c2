"""Lists of recordings with their transcripts or labels: audiofolder, NeMo, Common Voice, LJSpeech and LibriSpeech."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardwright.errors import DataError, OptionError
from shardwright.speech.languages import language_code
from shardwright.speech.manifest_columns import Columns
from shardwright.speech.manifest_formats import read_records

_FOLDER_INDEXES = ("metadata.csv", "metadata.jsonl", "metadata.tsv")
_INDEX_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")


class Clip(NamedTuple):
    """One row. `text` and `label` are None where there is no such column; `duration` is None for "to the end"."""

    path: str
    text: str | None
    label: str | None
    language: str | None
    offset: float
    duration: float | None
    listed_in: str
    row: int


class Problem(NamedTuple):
    """Why a row cannot be used. Rows are numbered as an editor numbers lines."""

    listed_in: str
    row: int
    cause: str

    def __str__(self) -> str:
        return f"{self.listed_in}, row {self.row}: {self.cause}"


@dataclass(frozen=True)
class Manifest:
    """The rows that could be read, in order, and the problems of those that could not."""

    path: Path
    clips: Sequence[Clip]
    problems: Sequence[Problem]


def read_manifest(path: str | os.PathLike[str], columns: Columns | None = None) -> Manifest:
    """Read an index file, or the folder that holds one. No recording is opened.

    Raises:
        DataError: There is no index, it has no rows, or its columns cannot be told.
    """
    path = Path(path)
    clips, problems = [], []
    for index in _indexes(path):
        name, folder = str(index), os.path.dirname(index)
        for row, fields in read_records(index, columns or Columns()):
            try:
                if isinstance(fields, str):
                    raise DataError(fields)
                clips.append(_clip(fields, folder, name, row))
            except DataError as error:
                problems.append(Problem(name, row, str(error)))
    if not clips and not problems:
        raise DataError(f"{path} lists no recordings. Give it the header file_name,text and a row for each.")
    return Manifest(path, clips, problems)


def _indexes(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [path / name for name in _FOLDER_INDEXES if (path / name).is_file()]
    if len(found) == 1:
        return found
    if not found and (chapters := sorted(path.rglob("[!.]*.trans.txt"))):
        return chapters
    # Such as Common Voice's train.tsv and test.tsv: a guess could score a model on its own training data.
    near = found or sorted(file for file in (*path.glob("*"), *path.glob("*/metadata.*")) if _is_index(file))
    if near:
        raise DataError(f"Name the index in {path} that you mean: {', '.join(map(str, near[:8]))}.")
    raise DataError(f"{path} has no metadata.csv. Write one with the header file_name,text and a row for each clip.")


def _is_index(file: Path) -> bool:
    return file.suffix.lower() in _INDEX_SUFFIXES


def _clip(fields: dict[str, str], folder: str, index: str, row: int) -> Clip:
    audio = fields["audio"].strip().replace("\\", "/")
    if not audio:
        raise DataError("it names no recording.")
    text, label, language = fields.get("text"), fields.get("label"), fields.get("language", "").strip()
    if text is not None:
        text = " ".join(text.split())
    offset, duration = _slice(fields)
    code, objection = _language(language) if language else (None, None)
    if objection:
        raise DataError(objection)
    return Clip(
        os.path.join(folder, audio),
        text,
        None if label is None else sys.intern(label.strip()),
        code,
        offset,
        duration,
        index,
        row,
    )


def _slice(fields: dict[str, str]) -> tuple[float, float | None]:
    """Where a row's audio starts, and how long it lasts if not to the end."""
    if (offset := _seconds(fields, "offset")) is not None and (duration := _seconds(fields, "duration")):
        return offset, duration
    start, end = _seconds(fields, "start") if offset is None else offset, _seconds(fields, "end")
    if end is None:
        # Without a start, a duration only describes the file, often rounded: cutting to it would lose speech.
        return (0.0, None) if start is None else (start, _seconds(fields, "duration") or None)
    start = start or 0.0
    if end <= start:
        raise DataError(f"it ends at {end:g} s, which is not after its start at {start:g} s.")
    return start, end - start


@functools.lru_cache(maxsize=256)
def _language(name: str) -> tuple[str | None, str | None]:
    """Its code, or why it has none. Finding a near spelling is too slow to do for each of a million rows."""
    try:
        return language_code(name), None
    except OptionError as error:
        return None, f"{error} For a new language, give --language-column none and a related --language."


def _seconds(fields: dict[str, str], role: str) -> float | None:
    written = fields.get(role, "").strip()
    if not written:
        return None
    # A comma before exactly three digits may be a decimal mark or a thousands mark, so it is left to fail.
    number = written if re.fullmatch(r"[1-9]\d{0,2},\d{3}", written) else written.replace(",", ".")
    try:
        seconds = float(number)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise DataError(f"its {role} is {written!r}. Write it in seconds, such as 12.5.")
    return seconds
