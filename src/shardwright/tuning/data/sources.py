"""From the path that a user names to the files that list its rows, and the reader of each."""

from __future__ import annotations

import collections
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwright.errors import DataError
from shardwright.tuning.data import hub, indexes, parquet, subtitles
from shardwright.tuning.data.columns import Columns, TextColumns
from shardwright.tuning.data.rows import RawRow

_FOLDER_INDEXES = ("metadata.csv", "metadata.jsonl", "metadata.tsv")
_INDEX_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
_SHARD = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+))(?:-[0-9a-f]{16})?(.*\.(?:parquet|jsonl?|[ct]sv|txt))")
_NUMBERED = re.compile(r"(\D*)(0*\d{1,3})()()(\.parquet)")


def read_rows(
    path: Path, columns: Columns, doubts: list[str], language: str | None = None, split: str | None = None
) -> Iterator[tuple[Path, RawRow]]:
    """Each row of a data set, with the file that lists it. `language` chooses among a recording's subtitles.

    Of several splits it reads `split`. It adds to `doubts` what may make the rows other than the user meant.

    Raises:
        DataError: It lists no rows, several things could be meant, or its columns cannot be told.
    """
    loaded = hub.files(path, split, folders=isinstance(columns, TextColumns))
    files = list(loaded) or _files(path, language, split)
    if files[0].suffix.lower() in subtitles.SUFFIXES:
        yield from subtitles.read_rows(files)
        return
    own: list[str] = []
    for file in files:
        if file.suffix.lower() == parquet.SUFFIX:
            rows = parquet.read_rows(file, columns, own, quiet=file != files[0], name=loaded.get(file, file))
            yield from ((loaded.get(file, file), row) for row in rows)
        else:
            yield from ((file, row) for row in indexes.read_rows(file, columns, own))
    doubts += [f"{path}: {doubt}" for doubt in own]


def shard_doubts(paths: Sequence[Path]) -> list[str]:
    """A doubt for each series of shards that the data sets at `paths` hold only a part of."""
    series: dict[tuple[str, ...], dict[int, Path]] = collections.defaultdict(dict)
    for path in paths:
        for file in _shards(path):
            # A file that is named for itself, such as 2024.parquet, is one of a series only if it says so.
            if named := _SHARD.fullmatch(file.name) or (file != path and _NUMBERED.fullmatch(file.name)):
                series[os.path.abspath(file.parent), named[1], named[4], named[5]][int(named[2])] = file
    doubts = []
    firsts: dict[tuple[str, ...], Path] = {}
    for (folder, name, stated, suffix), shards in series.items():
        first = shards[min(shards)]
        if (other := firsts.setdefault((folder, name, suffix), first)) != first:
            doubts.append(f"{other} and {first.name} are of two series, which may hold the same rows. Move one away.")
        count = int(stated) if stated else max(shards) - min(shards) + 1
        if len(shards) < count:
            doubts.append(
                f"{first} is one of {count:,} shards, and the data has only {len(shards):,} of them. "
                "Give them all, or add --allow-missing-shards."
            )
    return doubts


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return _files(path, None)
    if any((path / name).is_file() for name in _FOLDER_INDEXES):
        return []
    return [shard for shards in parquet.splits(path).values() for shard in shards]


def _files(path: Path, language: str | None, split: str | None = None) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else _named_split(path) or [path]
    found = [path / name for name in _FOLDER_INDEXES if (path / name).is_file()]
    if len(found) == 1:
        return found
    if not found and (chapters := sorted(path.rglob("[!.]*.trans.txt"))):
        return chapters
    if not found and (splits := parquet.splits(path)):
        return _only_split(path, {at: each for at, each in splits.items() if at.name == split} or splits)
    # Such as Common Voice's train.tsv and test.tsv: a guess could score a model on its own training data.
    near = found or sorted(file for file in (*path.glob("*"), *path.glob("*/metadata.*")) if _is_index(file))
    # Downloaders and transcribers leave a .json or a .tsv of the same name beside subtitles.
    cued = [] if found else subtitles.find_subtitles(path, language)
    if cued and {_first_name(file) for file in near} <= {_first_name(file) for file in cued}:
        return cued
    if near:
        raise DataError(f"Name the index in {path} that you mean: {', '.join(map(str, [*near[:8], *cued[:2]]))}.")
    raise DataError(
        f"{path} has no metadata.csv, no Parquet and no subtitles. "
        "Write a metadata.csv with the header file_name,text and a row for each clip."
    )


def _is_index(file: Path) -> bool:
    return file.suffix.lower() in _INDEX_SUFFIXES


def _first_name(file: Path) -> Path:
    return file.parent / file.name.split(".")[0]


def _named_split(path: Path) -> list[Path]:
    """The shards that FOLDER/train stands for, in FOLDER or, as on the hub, in FOLDER/data."""
    for split in (path, path.parent / "data" / path.name):
        there = split.is_dir() or any(split.parent.glob(f"{glob.escape(split.name)}*{parquet.SUFFIX}"))
        if there and (shards := parquet.splits(split.parent).get(split)):
            return _only_split(path, {split: shards})
    return []


def _only_split(path: Path, splits: dict[Path, list[Path]]) -> list[Path]:
    if len(splits) > 1:
        names = [str(shards[0] if shards[0].stem == split.name else split) for split, shards in splits.items()]
        raise DataError(f"{path} has several splits. Name the one that you mean: {', '.join(names[:12])}.")
    (shards,) = splits.values()
    return shards
