"""The index files of the five data layouts, read as rows of text fields."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from shardwright.errors import DataError
from shardwright.tuning.data.columns import Columns, TextColumns, column_key
from shardwright.tuning.data.rows import RawRow

logger = logging.getLogger(__name__)

_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_LONGEST_LINE = 1 << 20
_RECORDING = r"\.(?:wav|flac|mp3|ogg|opus|m4a|mp4|aac|aiff?|webm|wma)"
_SWALLOWED_ROW = re.compile(rf"\n[^\n]*{_RECORDING}\s*(?:[,;\t|\n]|$)", re.IGNORECASE)
_NAMES_RECORDING = re.compile(rf"{_RECORDING}$", re.IGNORECASE)


class _Number(str):
    """A number in JSON, as it was written."""


# Numbers stay as they were written: a transcript may be 1.50. NaN is how data frames write a missing value.
_decode_json = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda word: None if word == "NaN" else word, strict=False
).decode


def read_rows(index: Path, columns: Columns) -> Iterator[RawRow]:
    """The rows of one index file, whose layout is told from its name and its first lines."""
    try:
        with open(index, encoding="utf-8-sig") as file:
            lines = _lines(file)
            head = list(itertools.islice(lines, _TITLE_LINES))
            lines = itertools.chain(head, lines)
            start = "".join(head).lstrip()
            if isinstance(columns, TextColumns) and index.suffix.lower() == ".txt":
                yield from ((n, {"text": line.rstrip("\n")}) for n, line in enumerate(lines, 1) if line.strip())
            elif index.name.endswith(".trans.txt"):
                yield from _librispeech(lines)
            elif re.match(r"\[\s*\{", start):
                yield from _json_rows(index, enumerate(_decode_json("".join(lines)), 1), columns)
            elif start.startswith("{") or index.suffix.lower() in (".json", ".jsonl"):
                yield from _json_rows(index, _json_lines(lines), columns)
            elif start:
                yield from _table(index, head, lines, columns)
    except UnicodeDecodeError:
        raise DataError(
            f"{index} is not UTF-8 text. Save it as UTF-8; in a spreadsheet program, choose the type 'CSV UTF-8'."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {index}: {error.strerror}.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{index} is not valid JSON: {error}.") from None
    except DataError as error:
        raise DataError(f"{index}: {error}") from None


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_LONGEST_LINE + 1):
        if len(line) > _LONGEST_LINE:
            raise DataError(f"a line has over {_LONGEST_LINE:,} characters. Give each row a line of its own.")
        yield line


def _librispeech(lines: Iterable[str]) -> Iterator[RawRow]:
    for number, line in enumerate(lines, 1):
        if words := line.split(maxsplit=1):
            yield number, {"audio": f"{words[0]}.flac", "text": "".join(words[1:])}


def _ljspeech(lines: Iterable[str], third_is_text: bool) -> Iterator[RawRow]:
    for number, line in itertools.dropwhile(lambda row: "|" not in row[1], enumerate(lines, 1)):
        name, *texts = (cell.strip() for cell in line.split("|"))
        if not name and not any(texts):
            continue
        if not texts or any(texts[2:]):
            yield number, f"it has {len(texts) + 1} cells, not the id|text|normalised text of LJSpeech."
            continue
        audio = name if _NAMES_RECORDING.search(name) else f"{name}.wav"
        folder = "" if "/" in audio or "\\" in audio else "wavs/"
        normalised = "".join(texts[1:]) if third_is_text else ""
        yield number, {"audio": folder + audio, "text": normalised or texts[0]}


def _third_is_text(index: Path, head: list[str]) -> bool:
    """Whether the third cells are the text, as in LJSpeech. Speech synthesis also has path|text|speaker."""
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in head]
    pairs = [row[:2] for row in rows if len(row) > 1 and row[1] and not any(row[2:])]
    if 2 * sum(itertools.starmap(_is_spelled_out, pairs)) >= len(pairs):
        return True
    second, third = (_wordiness(cells) for cells in zip(*pairs, strict=True))
    if second == third:
        raise DataError(
            f"either {pairs[0][0]!r} or {pairs[0][1]!r} could be the transcript. "
            "Add a first line that names the columns, such as file_name|text|speaker."
        )
    if second > third:
        logger.warning("%s: the third cells, such as %r, are no transcripts. Using the second.", index, pairs[0][1])
    return third > second


def _is_spelled_out(written: str, spoken: str) -> bool:
    """Whether the second has most of the first one's words, as a normalised text does."""
    words = re.findall(r"[^\W\d_]+", written.casefold())
    return bool(words) and 2 * sum(word in spoken.casefold() for word in words) > len(words)


def _wordiness(cells: Iterable[str]) -> int:
    """A column rates 0 for numbers, 1 for what may be names, and 2 for several words or another script."""
    return max(2 if " " in cell or not cell.isascii() else int(bool(re.search("[a-zA-Z]", cell))) for cell in cells)


def _json_lines(lines: Iterable[str]) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _decode_json(line.rstrip().removesuffix(","))
            except json.JSONDecodeError as error:
                yield number, error


def _json_rows(index: Path, rows: Iterable[tuple[int, object]], columns: Columns) -> Iterator[RawRow]:
    @functools.lru_cache(maxsize=256)
    def roles(keys: tuple[str, ...]) -> dict[str, str] | str:
        try:
            positions = columns.positions(keys)
        except DataError as error:
            return str(error)
        columns.warn_of_lookalikes(index, keys, positions)
        return {role: keys[position] for role, position in positions.items()}

    for number, row in rows:
        if not isinstance(row, dict):
            cause = f" ({row.msg.lower()}, at column {row.colno})" if isinstance(row, json.JSONDecodeError) else ""
            yield number, f"it is not one JSON object{cause}."
            continue
        keys = roles(tuple(row))
        if isinstance(keys, str):
            yield number, keys
            continue
        if isinstance(audio := row.get(keys.get("audio")), dict) and audio.get("path") and not columns.first_release:
            row[keys["audio"]] = audio["path"]  # As `datasets` writes it.
        if nested := [k for role, k in keys.items() if isinstance(row[k], list | dict) and role not in columns.nested]:
            yield number, f"its {nested[0]!r} is a list or an object, not one value."
        else:
            yield number, {role: _json_text(row[key]) for role, key in keys.items()}


def _json_text(value: object) -> str:
    """A list is given as JSON, as a table's cell would hold it."""
    return json.dumps(_with_numbers(value)) if isinstance(value, bool | list | dict) else str(value or "")


def _with_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, _Number) else value


def _table(index: Path, head: list[str], lines: Iterator[str], columns: Columns) -> Iterator[RawRow]:
    candidates = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(head, 1)
        for delimiter in _DELIMITERS
    ]
    first, delimiter, header = max(candidates, key=lambda row: (columns.recognised(row[2]), len(row[2]) > 1))
    barred = sum("|" in line for line in head) * 2 >= sum(bool(line.strip()) for line in head)
    spoken = not isinstance(columns, TextColumns)
    if spoken and barred and not columns.named and columns.recognised(header) < (1 if delimiter == "|" else 2):
        yield from _ljspeech(lines, columns.first_release or _third_is_text(index, head))
        return
    positions = columns.positions(header)
    columns.warn_of_lookalikes(index, header, positions)
    audio_key = column_key(header[positions["audio"]]) if spoken else None
    common_voice = audio_key == "path" and "sentence" in map(column_key, header)
    folder = "clips/" if audio_key == "path" and (index.parent / "clips").is_dir() else ""
    literal = common_voice and delimiter == "\t" and '"' not in head[first - 1]
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    needed = max(positions[role] for role in ("audio", "text", "label", "target", "messages") if role in positions) + 1
    body = itertools.islice(lines, first, None)
    for number, cells in _cells(body, first, delimiter, literal, spoken):
        if isinstance(cells, str):
            yield number, cells
        elif cells == header or not any(map(str.strip, cells)):  # Joined files repeat their header.
            continue
        elif len(cells) < needed or any(map(str.strip, cells[width:])):
            hint = f" Put double quotes around text that has a {delimiter!r} in it." if len(cells) > width else ""
            yield number, f"it has {len(cells)} cells, and the header has {width}.{hint}"
        else:
            fields = {role: cells[position] for role, position in positions.items() if position < len(cells)}
            name = fields.get("audio", "").strip()
            if folder and name and not name.startswith(("/", "./", "clips/", "clips\\")):
                fields["audio"] = folder + name
            yield number, fields


def _holds_rows(cells: list[str], delimiter: str, spoken: bool) -> bool:
    """Whether the lines of a row that has several look like rows themselves. Prose has commas, but seldom tabs."""
    if spoken:
        return any(map(_SWALLOWED_ROW.search, cells))
    return delimiter == "\t" and {line.count("\t") for line in "\t".join(cells).split("\n")} == {len(cells) - 1} != {0}


def _cells(
    lines: Iterable[str], before: int, delimiter: str, literal: bool, spoken: bool
) -> Iterator[tuple[int, list[str] | str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    # Blanks after a closing quote would offend the strict reader, which we need: the lax one joins rows silently.
    trimmed = (line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    advice = "Put double quotes around the whole cell, and double each one inside it."
    while True:
        number = before + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        last = before + reader.line_num
        if last > number and (cells is None or _holds_rows(cells, delimiter, spoken)):
            # Not a row's problem: skipping this one would drop the others uncounted.
            raise DataError(f"a double quote in row {number} is not closed, and swallows the rows to {last}. {advice}")
        yield number, f"its double quotes do not pair up. {advice}" if cells is None else cells
