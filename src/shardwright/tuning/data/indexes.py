"""The index files of the five data layouts, read as rows of text fields."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from shardwright.common.text_files import open_text
from shardwright.errors import DataError
from shardwright.tuning.data.columns import Columns, TextColumns, column_key
from shardwright.tuning.data.rows import Nested, RawRow
from shardwright.tuning.data.tables import RECORDING_SUFFIX, find_header, looks_like_table, read_cells
from shardwright.tuning.data.unused import UnusedColumns

_TITLE_LINES = 50
_LONGEST_LINE = 1 << 20
_LONGEST_TEXT_LINE = 1 << 24  # It may hold a book.
_LARGEST_LIST = 1_000_000_000
_NAMES_RECORDING = re.compile(rf"{RECORDING_SUFFIX}$", re.IGNORECASE)
_STARTS_LIST = re.compile(r'\s*\[\s*\{\s*"')
_STARTS_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_NEEDED = ("audio", "text", "pair", "label", "score", "target", "messages")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")


class _Number(str):
    """A number in JSON, as it was written."""


# Numbers stay as they were written: a transcript may be 1.50. NaN is how data frames write a missing value.
_decode_json = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda word: None if word == "NaN" else word, strict=False
).decode


def read_rows(index: Path, columns: Columns, doubts: list[str]) -> Iterator[RawRow]:
    """The rows of one index file, whose layout is told from its name and its first lines. It adds to `doubts`."""
    with open_text(index) as file:
        try:
            yield from _rows(index, file, columns, doubts)
        except (json.JSONDecodeError, RecursionError) as error:
            raise DataError(f"{index} is not valid JSON: {error}.") from None
        except DataError as error:
            raise DataError(f"{index}: {error}") from None


def _rows(index: Path, file: TextIO, columns: Columns, doubts: list[str]) -> Iterator[RawRow]:
    is_txt = isinstance(columns, TextColumns) and index.suffix.lower() == ".txt"
    longest = _LONGEST_TEXT_LINE if isinstance(columns, TextColumns) else _LONGEST_LINE
    lines = iter(functools.partial(file.readline, longest + 1), "")
    head = list(itertools.islice(lines, _TITLE_LINES))
    start = "".join(head).lstrip()
    lines = _short(itertools.chain(head, lines), longest)
    if is_txt and (columns.plain_text or not _has_columns(index, head, columns)):
        yield from ((n, {"text": line.rstrip("\n")}) for n, line in enumerate(lines, 1) if line.strip())
    elif index.name.endswith(".trans.txt"):
        yield from _librispeech(lines)
    elif re.match(r"\[\s*\{", start):
        if index.stat().st_size > _LARGEST_LIST:
            raise DataError(f"a list in JSON may have up to {_LARGEST_LIST // 10**9} GB. Write it as JSON lines.")
        yield from _json_rows(enumerate(_decode_json("".join(head) + file.read()), 1), columns, doubts)
    else:
        is_json = start.startswith("{") or index.suffix.lower() in (".json", ".jsonl")
        try:
            if is_json:
                yield from _json_rows(_json_lines(lines), columns, doubts)
            elif start:
                yield from _table(index, list(_short(head, longest)), lines, columns, doubts)
        except DataError as error:
            if not is_txt:
                raise
            layout = "JSON" if is_json else "a table, whose first line must name its columns"
            raise DataError(f"{error} It looks like {layout}. To learn each line as it is, add --plain-text.") from None


def _has_columns(index: Path, head: list[str], columns: Columns) -> bool:
    """Whether a .txt file is JSON or a table, as editors and spreadsheet programs save them."""
    start = "".join(head)
    if Path(index.stem).suffix.lower() in _TABLE_SUFFIXES or _STARTS_LIST.match(start) or _STARTS_OBJECT.match(start):
        return True
    return bool(columns.label or columns.score or columns.target or columns.messages) or looks_like_table(head, columns)


def _short(lines: Iterable[str], longest: int) -> Iterator[str]:
    for line in lines:
        if len(line) > longest:
            raise DataError(f"a line has over {longest:,} characters. Give each row a line of its own.")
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


def _third_is_text(head: list[str]) -> bool:
    """Whether the third cells are the text, as in LJSpeech. Speech synthesis also has path|text|speaker."""
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in head]
    pairs = [row[:2] for row in rows if len(row) > 1 and row[1] and not any(row[2:])]
    if 2 * sum(itertools.starmap(_is_spelled_out, pairs)) >= len(pairs):
        return True
    columns = list(zip(*pairs, strict=True))
    second, third = map(_wordiness, columns)
    speakers, texts = sorted(columns, key=_wordiness)
    if second == third or (_wordiness(speakers) and len(set(texts)) < len(set(speakers))):  # Speakers repeat.
        raise DataError(
            f"either {pairs[0][0]!r} or {pairs[0][1]!r} could be the transcript. "
            "Add a first line that names the columns, such as file_name|text|speaker."
        )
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


def _json_rows(rows: Iterable[tuple[int, object]], columns: Columns, doubts: list[str]) -> Iterator[RawRow]:
    @functools.lru_cache(maxsize=256)
    def schema(keys: tuple[str, ...]) -> tuple[dict[str, str], UnusedColumns] | str:
        try:
            positions = columns.positions(keys)
        except DataError as error:
            return str(error)
        return {role: keys[at] for role, at in positions.items()}, UnusedColumns(columns, keys, positions, doubts)

    wrong_schema = None
    any_right = False
    for number, row in rows:
        if not isinstance(row, dict):
            cause = f" ({row.msg.lower()}, at column {row.colno})" if isinstance(row, json.JSONDecodeError) else ""
            yield number, f"it is not one JSON object{cause}."
            continue
        names = tuple(row)
        if isinstance(found := schema(names), str):
            wrong_schema = wrong_schema or found
            yield number, found
            continue
        any_right = True
        keys, unused = found
        if isinstance(audio := row.get(keys.get("audio")), dict) and audio.get("path"):
            row[keys["audio"]] = audio["path"]  # As `datasets` writes it.
        if nested := [key for key in keys.values() if isinstance(row[key], list | dict) and not columns.nested]:
            yield number, f"its {nested[0]!r} is a list or an object, not one value."
            continue
        fields = {role: _json_text(row[key]) for role, key in keys.items()}
        if unused.watched:
            unused.see({at: _json_text(row[names[at]]) for at in unused.watched}, fields)
        yield number, fields
    if wrong_schema and not any_right:
        raise DataError(wrong_schema)


def _json_text(value: object) -> str:
    """A list is given as JSON, as a table's cell would hold it."""
    if isinstance(value, list | dict):
        return Nested(json.dumps(_with_numbers(value)))
    return json.dumps(value) if isinstance(value, bool) else str(value or "")


def _with_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, _Number) else value


def _table(index: Path, head: list[str], lines: Iterator[str], columns: Columns, doubts: list[str]) -> Iterator[RawRow]:
    found = find_header(head, columns)
    first, delimiter, header = found
    barred = sum("|" in line for line in head) * 2 >= sum(bool(line.strip()) for line in head)
    spoken = not isinstance(columns, TextColumns)
    if spoken and barred and not columns.named and columns.recognised(header) < (1 if delimiter == "|" else 2):
        yield from _ljspeech(lines, _third_is_text(head))
        return
    positions = columns.positions(header)
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    unused = UnusedColumns(columns, header, positions, doubts)
    names = _names(header)
    audio_key = column_key(header[positions["audio"]]) if spoken else None
    common_voice = audio_key == "path" and "sentence" in map(column_key, header)
    folder = "clips/" if audio_key == "path" and (index.parent / "clips").is_dir() else ""
    literal = common_voice and delimiter == "\t" and '"' not in head[first - 1]
    needed = max(at for role, at in positions.items() if role.partition(":")[0] in _NEEDED) + 1
    for number, cells in read_cells(lines, found, literal, spoken):
        if isinstance(cells, str):
            yield number, cells
        elif cells == header or not any(map(str.strip, cells)):  # Joined files repeat their header.
            continue
        elif width > 1 and _is_name(cells[0], names) and sorted(_names(cells)) == sorted(names):
            if _names(cells) != names:
                raise DataError(f"row {number} is a header with the columns in another order. Give one order to all.")
        elif len(cells) < needed or any(map(str.strip, cells[width:])):
            hint = f" Put double quotes around text that has a {delimiter!r} in it." if len(cells) > width else ""
            yield number, f"it has {len(cells)} cells, and the header has {width}.{hint}"
        else:
            fields = {role: cells[position] for role, position in positions.items() if position < len(cells)}
            name = fields.get("audio", "").strip()
            if folder and name and not name.startswith(("/", "./", "clips/", "clips\\")):
                fields["audio"] = folder + name
            if unused.watched:
                unused.see({at: cells[at] for at in unused.watched if at < len(cells)}, fields)
            yield number, fields


def _names(cells: Iterable[str]) -> list[str]:
    return [column_key(cell.strip('\ufeff"')) for cell in cells if cell.strip()]


def _is_name(cell: str, names: list[str]) -> bool:
    """A quick test, before a whole row is held against the header."""
    return cell.strip('\ufeff" ').lower()[:2] in [name[:2] for name in names]
