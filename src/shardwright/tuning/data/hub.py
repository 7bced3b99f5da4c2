"""Data sets that the `datasets` library loads: by their name on the hub, or from a folder that is laid out like one."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from shardwright.errors import DataError

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.+=-]*){1,3}")
_OF_FILES = re.compile(r"\.(jsonl?|[ct]sv|txt|parquet|srt|vtt|gz|zip)$", re.IGNORECASE)
_READ_HERE = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet")
_SAVED = ("dataset_dict.json", "state.json")
_SPLIT = re.compile(r"(^|[-._ /\d])(train|test|validation|dev)[-._ /\d]")
_ROWS_IN_GROUP = 100  # Recordings are read in random order, and Parquet cannot seek within a group.


def is_hub_name(path: Path, start: Path = Path()) -> bool:
    """Whether `path` is like owner/name, perhaps with a config and a split, and leads to nothing from `start`."""
    name = path.as_posix()
    if not _NAME.fullmatch(name) or _OF_FILES.search(name):
        return False
    return not (start / path.parts[0]).is_dir()


def files(path: Path, split: str | None, folders: bool) -> dict[Path, Path]:
    """The files with the rows of DATASET[/CONFIG][/SPLIT], each with the name to show for it.

    There are none if `path` is for other readers. DATASET is a hub's name or, with `folders`, a folder.
    """
    source = Path(*path.parts[:2]) if is_hub_name(path) else None
    if source is None and folders:
        source = _folder_of(path)
    if source is None:
        return {}
    if importlib.util.find_spec("datasets") is None:
        if path.is_dir() and not _is_saved(path):
            return {}
        raise DataError(f"{path} is no file. To read it as a data set of the hub's kind: pip install datasets")
    choices = list(path.relative_to(source).parts)
    with _errors(path, source):
        import datasets

        if _is_saved(source):
            saved = datasets.load_from_disk(str(source))
            if choices and not isinstance(saved, dict):
                raise DataError(f"{source} has no split {'/'.join(choices)!r}: it was saved with no splits.")
            rows = saved[_chosen(source, saved, choices, split)] if isinstance(saved, dict) else saved
            return {_as_parquet(rows): path}
        # A folder's path must not be taken for the name of a format, such as text.
        place = str(source.resolve()) if source.is_dir() else source.as_posix()
        config = None
        if len(choices) == 2 or (choices and choices[0] in datasets.get_dataset_config_names(place)):
            config = choices.pop(0)
        builder = datasets.load_dataset_builder(place, config)
        by_split = builder.config.data_files or builder.info.splits
        if source.is_dir() and not choices and not _has_configs(source):
            _require_all_in_splits(source, by_split)
        name = _chosen(source / (config or ""), by_split, choices, split)
        own = list(map(Path, by_split[name])) if source.is_dir() else []
        # Our readers keep a text such as 007 as it is, and number rows as an editor does.
        if own and builder.info.features is None and all(file.suffix.lower() in _READ_HERE for file in own):
            return {file: file for file in own}
        builder.download_and_prepare()
        return {_as_parquet(builder.as_dataset(split=name)): path}


def _folder_of(path: Path) -> Path | None:
    """The folder for `datasets` that `path` is, or names a config or a split of."""
    folder = next((each for each in (path, *path.parents[:2]) if each.exists()), None)
    if folder is None or not folder.is_dir() or (folder != path and _OF_FILES.search(path.name)):
        return None
    if _is_saved(folder):
        return folder
    if folder != path and folder.resolve() == Path.cwd():
        return None
    names = [file.relative_to(folder).as_posix() for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    if any(name.startswith("metadata.") or name.endswith(".parquet") for name in names):
        return folder if _has_configs(folder) and folder != path else None
    # Without splits, `datasets` would join all files, held-out ones included.
    return folder if _has_configs(folder) or any(map(_SPLIT.search, names)) else None


def _is_saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED)


def _has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"^(configs|dataset_info):", card.read_bytes(), re.MULTILINE))


def _require_all_in_splits(folder: Path, by_split: dict[str, list[str]]) -> None:
    """`datasets` passes over a file whose name has no split in it."""
    used = {Path(file).resolve() for files in by_split.values() for file in files}
    beside = {other for file in used for other in file.parent.glob("[!.]*")} | set(folder.glob("[!.]*"))
    tables = {file.suffix for file in used} | set(_READ_HERE) - {".txt", ".json"}
    if left := sorted(file.name for file in beside if file.suffix in tables and file.resolve() not in used):
        raise DataError(f"{folder} has {left[0]}, which is in no split. Name the files that you mean.")


def _chosen(source: Path, splits: Collection[str], choices: list[str], default: str | None) -> str:
    names = list(map(str, splits))
    wanted = "/".join(choices) or default or (names[0] if len(names) == 1 else None)
    if wanted not in names:
        cause = f"has no split {wanted!r}" if wanted else "has several splits"
        raise DataError(f"{source} {cause}. Name the one that you mean: {', '.join(str(source / n) for n in names)}.")
    return wanted


def _as_parquet(rows: Any) -> Path:
    """A copy of the rows in the cache of `datasets`, by their fingerprint and the state of their files."""
    import datasets

    # A fingerprint says how the rows were made, and not what came of it.
    states = [(each["filename"], os.stat(each["filename"]).st_mtime_ns) for each in rows.cache_files]
    key = hashlib.sha256(ascii((rows._fingerprint, states)).encode()).hexdigest()
    file = Path(datasets.config.HF_DATASETS_CACHE, "shardwright", f"{key}.parquet")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            rows.to_parquet(written := Path(folder, file.name), batch_size=_ROWS_IN_GROUP)
            os.replace(written, file)
    return file


@contextlib.contextmanager
def _errors(path: Path, source: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # The library passes on what its readers and its connections raise.
        cause = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())[:400].rstrip(".")
        advice = f" Name one as {source}/CONFIG." if "Config name is missing" in cause else ""
        what = path if source.is_dir() else f"{path} is no file, and as a data set of the hub it"
        raise DataError(f"{what} cannot be loaded: {cause}.{advice}") from None
