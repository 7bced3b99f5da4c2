"""Parquet as `datasets` writes it. Audio stays in the file until a row is loaded."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import json
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.errors import DataError
from shardwright.tuning.data.columns import Columns, TextColumns, column_key
from shardwright.tuning.data.rows import Nested, RawRow
from shardwright.tuning.data.unused import OPAQUE, UnusedColumns

if TYPE_CHECKING:
    import pyarrow.parquet

logger = logging.getLogger(__name__)

SUFFIX = ".parquet"
_SHARD_NUMBER = re.compile(r"(-\d+-of-\d+.*|(^|[-_])\d+([-_.].*)?|(?<=[a-z])\d+)$")
_ROWS_AT_ONCE = 16
_LARGE_GROUP = 500_000_000


class Embedded(NamedTuple):
    """A cell that may hold a recording's bytes. `name` is the path beside them, which counts if there are none."""

    file: str
    column: str
    group: int
    place: int
    name: str

    def read(self) -> bytes | None:
        """The recording's bytes, if the cell has any."""
        with _errors(self.file):
            status = Path(self.file).stat()
            return _cursor(self.file, self.column, self.group, (status.st_size, status.st_mtime_ns)).read(self.place)


class _Cursor:
    """Reads one column of a row group, a few rows at a time. Parquet cannot seek within a group."""

    def __init__(self, file: str, column: str, group: int) -> None:
        self._file = file
        self._column = column
        self._group = group
        self._lock = threading.Lock()
        self._batches: Iterator[pyarrow.RecordBatch] = iter(())
        # Threads ask for neighbouring rows in any order, so the batch before the last is kept too.
        self._recent: collections.deque[tuple[int, pyarrow.RecordBatch]] = collections.deque(maxlen=2)
        self._next = 0

    def read(self, place: int) -> bytes | None:
        with self._lock:
            if not self._recent or place < self._recent[0][0]:
                table = _open(self._file)
                self._batches = table.iter_batches(_ROWS_AT_ONCE, [self._group], [self._column], use_threads=False)
                self._recent.clear()
                self._next = 0
            try:
                while place >= self._next:
                    cells = next(self._batches).column(0)
                    self._recent.append((self._next, cells))
                    self._next += len(cells)
            except BaseException:
                self._recent.clear()
                raise
            first, cells = next(pair for pair in reversed(self._recent) if pair[0] <= place)
            cell = cells[place - first].as_py()
            return cell["bytes"] if isinstance(cell, dict) else cell


@functools.lru_cache(maxsize=2)
def _cursor(file: str, column: str, group: int, _version: tuple[int, int]) -> _Cursor:
    return _Cursor(file, column, group)


def _open(file: str | Path) -> pyarrow.parquet.ParquetFile:
    import pyarrow.parquet

    # With a buffer, pages are read as they are needed, and not a group at once.
    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


@contextlib.contextmanager
def _errors(file: str | Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, pyarrow.ArrowException, StopIteration) as error:
        raise DataError(f"Cannot read {file} as Parquet: {str(error).strip() or 'it has changed'}") from None


def splits(folder: Path) -> dict[Path, list[Path]]:
    """The shards below `folder`, by split: data/train for data/train-00000-of-00002.parquet or data/train/0.parquet."""
    found: dict[Path, list[Path]] = {}
    for shard in sorted(folder.rglob(f"[!.]*{SUFFIX}"), key=_natural):
        if shard.is_file() and not any(part.startswith(".") for part in shard.relative_to(folder).parts):
            found.setdefault(shard.parent / _SHARD_NUMBER.sub("", shard.stem), []).append(shard)
    return found


def _natural(path: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def read_rows(file: Path, columns: Columns, doubts: list[str], quiet: bool, name: Path) -> Iterator[RawRow]:
    """The rows of the shard that the user knows as `name`. It adds to `doubts`. With `quiet`, it gives no warning."""
    with _errors(file):
        table = _open(file)
        schema = table.schema_arrow
        try:
            positions = _positions(schema, columns)
        except DataError as error:
            raise DataError(f"{name}: {error}") from None
        roles = {role: schema.names[position] for role, position in positions.items()}
        unused = UnusedColumns(columns, schema.names, positions, doubts)
        unused.see({at: OPAQUE for at in unused.watched if _is_opaque(schema.field(at))}, {})
        watched = {at: schema.names[at] for at in unused.watched if not _is_opaque(schema.field(at))}
        classes = _class_names(schema)
        audio = schema.field(roles.pop("audio")) if "audio" in roles else None
        bytes_in, path_in = _audio_columns(audio) if audio else ("", "")
        wanted = [*dict.fromkeys([*roles.values(), *watched.values()]), *filter(None, [path_in])]
        groups = [table.metadata.row_group(group) for group in range(table.num_row_groups)]
        if bytes_in and not quiet and (size := max((g.total_byte_size for g in groups), default=0)) > _LARGE_GROUP:
            logger.warning(
                "%s has a row group of %d MB, so its rows are slow to read in random order. "
                "Write it again with row_group_size=100.",
                file,
                size // 1_000_000,
            )
        number = 0
        for group in range(len(groups)):
            for place, row in enumerate(table.read_row_group(group, wanted, use_threads=False).to_pylist()):
                number += 1
                fields: dict[str, Any] = {role: _text(row[name], classes.get(name)) for role, name in roles.items()}
                unused.see({at: _text(row[name], classes.get(name)) for at, name in watched.items()}, fields)
                if audio:
                    cell = row[audio.name] if path_in else None
                    path = (cell["path"] if isinstance(cell, dict) else cell) or ""
                    fields["audio"] = Embedded(str(file), bytes_in, group, place, path) if bytes_in else path
                yield number, fields


def _is_opaque(field: pyarrow.Field) -> bool:
    import pyarrow

    return pyarrow.types.is_nested(field.type) or "binary" in str(field.type)


def _positions(schema: pyarrow.Schema, columns: Columns) -> dict[str, int]:
    """The column of each role. One that holds sound wins over `path` and `file`, which name files long gone."""
    import pyarrow

    usable = [field for field in schema if column_key(field.name) not in columns.named]
    sound = [field.name for field in usable if _audio_columns(field)[0]]
    if not isinstance(columns, TextColumns) and columns.audio is None and (len(sound) == 1 or "audio" in sound):
        columns = dataclasses.replace(columns, audio="audio" if "audio" in sound else sound[0])
    positions = columns.positions(schema.names)
    for role, position in positions.items():
        field = schema.field(position)
        if role == "audio" and not any(_audio_columns(field)):
            raise DataError(
                f"its column {field.name!r} is a {field.type}, with neither a recording's bytes nor its path. "
                "Cast it to datasets.Audio() and write it again, or name another with --audio-column."
            )
        if role != "audio" and not columns.nested and pyarrow.types.is_nested(field.type):
            raise DataError(f"its column {field.name!r} is a {field.type}, not one value. Add --ignore-column.")
    return positions


def _audio_columns(field: pyarrow.Field) -> tuple[str, str]:
    """The Parquet columns of a field's bytes and of its path, or "" for those that it lacks."""
    import pyarrow

    if pyarrow.types.is_struct(field.type):
        parts = {part.name: f"{field.name}.{part.name}" for part in field.type if not pyarrow.types.is_null(part.type)}
        return parts.get("bytes", ""), parts.get("path", "")
    kind = str(field.type)
    holds_path = "string" in kind and not pyarrow.types.is_nested(field.type)
    return field.name if "binary" in kind else "", field.name if holds_path else ""


def _class_names(schema: pyarrow.Schema) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column's numbers, or of those in its lists."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features") or {}
    kinds = {name: kind.get("feature", kind) for name, kind in features.items() if isinstance(kind, dict)}
    return {name: kind["names"] for name, kind in kinds.items() if "names" in kind}


def _text(value: object, classes: Sequence[str] | None) -> str:
    """A cell as a CSV would have it."""
    if isinstance(value, list | dict):
        return Nested(json.dumps([_text(each, classes) for each in value] if classes else value, default=str))
    if classes is not None and isinstance(value, int):
        return classes[value] if 0 <= value < len(classes) else ""  # -1 is how a test split hides its labels.
    if value is None or value != value:
        return ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
