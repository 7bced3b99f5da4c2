"""Delimited text: where its header is, and the cells of its rows."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwright.errors import DataError
from shardwright.tuning.data.columns import Columns

RECORDING_SUFFIX = r"\.(?:wav|flac|mp3|ogg|opus|m4a|mp4|aac|aiff?|webm|wma)"

_DELIMITERS = ",;\t|"
_SWALLOWED_ROW = re.compile(rf"\n[^\n]*{RECORDING_SUFFIX}\s*(?:[,;\t|\n]|$)", re.IGNORECASE)
_FEWEST_ROWS = 3
_MOST = 0.8


class Header(NamedTuple):
    """A table's header, and its line, from 1."""

    line: int
    delimiter: str
    cells: list[str]


def find_header(head: Sequence[str], columns: Columns) -> Header:
    """The line among a table's first that names the most columns, and has only a title above it."""
    split = {delimiter: [_split(line, delimiter) for line in head] for delimiter in _DELIMITERS}
    candidates = [
        Header(number + 1, delimiter, split[delimiter][number])
        for number in range(len(head))
        for delimiter in _DELIMITERS
    ]
    candidates.sort(key=lambda each: (columns.recognised(each.cells), _filled(each.cells) > 1), reverse=True)
    return next(each for each in candidates if _follows_title(each, split[each.delimiter][: each.line - 1], columns))


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _follows_title(header: Header, above: Sequence[list[str]], columns: Columns) -> bool:
    """A row's cell may be a word such as "question". Then the lines above it are as wide as it is, being rows too."""
    wide = [cells for cells in above if _filled(cells) >= _filled(header.cells)]
    if not wide:
        return True
    apart = not _filled(above[-1])
    if not apart and any(map(columns.recognised, wide)):
        return False
    sure = columns.recognised(header.cells) > 1
    return (sure and apart) or ((sure or apart) and len(wide) == 1)


def looks_like_table(head: Sequence[str], columns: Columns) -> bool:
    """Whether these first lines of a text file have cells. In prose, a space follows a comma, and tabs are rare."""
    lines = [line.strip() for line in head if line.strip()]
    if not lines:
        return False
    header = find_header(head, columns)
    below = [len(_split(line, header.delimiter)) for line in head[header.line :] if line.strip()]
    if columns.recognised(header.cells) > 1 and 2 * below.count(len(header.cells)) >= len(below):
        return True
    for delimiter in _DELIMITERS:
        divides = re.compile(re.escape(delimiter) + (r"(?! |\d{3}\b)" if delimiter in ",;" else ""))
        widths = collections.Counter(len(_split(line, delimiter)) for line in lines if divides.search(line))
        del widths[1]
        enough = 1 if delimiter == "\t" else _FEWEST_ROWS
        if max(widths.values(), default=0) >= max(_MOST * len(lines), enough):
            return True
    return False


def read_cells(
    lines: Iterable[str], header: Header, literal: bool, spoken: bool
) -> Iterator[tuple[int, list[str] | str]]:
    """The line of each row after the header, with its cells or why it has none. With `literal`, quotes are text."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in itertools.islice(lines, header.line, None):
            taken.append(line)
            yield line

    def reader(source: Iterable[str]) -> Iterator[list[str]]:
        # The lax reader would join rows silently.
        quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
        return csv.reader(source, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]

    rows = reader(noted())
    advice = "Put double quotes around the whole cell, and double each one inside it."
    last = header.line
    while True:
        taken.clear()
        cells = _next_row(rows)
        if not taken:
            return
        if taken[-1].rstrip("\n").endswith(" "):  # Blanks at a row's end are in no cell, and offend after a quote.
            cells = _next_row(reader([*taken[:-1], taken[-1].rstrip(" \n")]))
        number = last + 1
        last += len(taken)
        if last > number and (cells is None or _holds_rows(cells, header.delimiter, spoken)):
            # Not a row's problem: skipping this one would drop the others uncounted.
            raise DataError(f"a double quote in row {number} is not closed, and swallows the rows to {last}. {advice}")
        yield number, f"its double quotes do not pair up. {advice}" if cells is None else cells


def _next_row(rows: Iterator[list[str]]) -> list[str] | None:
    try:
        return next(rows, [])
    except csv.Error:
        return None


def _holds_rows(cells: list[str], delimiter: str, spoken: bool) -> bool:
    """Whether the lines of a row that has several look like rows themselves. Prose has commas, but seldom tabs."""
    if spoken:
        return any(map(_SWALLOWED_ROW.search, cells))
    return delimiter == "\t" and {line.count("\t") for line in "\t".join(cells).split("\n")} == {len(cells) - 1} != {0}
