"""Filling an export's folder so that it is whole or absent, and so that a stopped export can be run again."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
from safetensors import SafetensorError

from shardwright.errors import StorageError
from shardwright.store.model_folder import MANIFEST

# All that an unfinished export has written is in this folder, or is listed in its `_MOVING`.
_UNFINISHED = "unfinished-shardwright-export"
_MOVING = "moving.json"


def require_free(folder: Path) -> None:
    """Refuse a target that holds anything but what a stopped export left."""
    try:
        if not folder.exists():
            return
        others = sorted(set(folder.iterdir()) - set(_leftovers(folder))) if folder.is_dir() else [folder]
    except OSError as error:
        raise StorageError(f"Cannot write an export to {folder}: {error}.") from error
    if others:
        holds = f": it holds {others[0].name}" if folder.is_dir() else ""
        raise StorageError(
            f"{folder} already exists and is not an empty folder{holds}. Export to a new one, or remove it."
        )


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to write in. Its files move to `folder` if all goes well, the manifest last."""
    require_free(folder)
    existed = folder.exists()
    try:
        with _held(folder) as stage:
            yield stage
            _publish(stage, folder)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write an export to {folder}: {error}.") from error
    finally:
        if not existed:
            with contextlib.suppress(OSError):
                folder.rmdir()  # Succeeds only if nothing was written.


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[Path]:
    """An empty stage. Its lock, which the system frees when a process dies, tells a running export from a dead one."""
    unfinished = folder / _UNFINISHED
    stage = unfinished / "files"
    unfinished.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(unfinished / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(f"Another export is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        _take_back(folder)
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        yield stage
    finally:
        _take_back(folder)
        shutil.rmtree(unfinished, ignore_errors=True)
        lock.release()


def _publish(stage: Path, folder: Path) -> None:
    paths = sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST)
    for path in paths:
        if (folder / path.name).exists():
            raise StorageError(f"{folder / path.name} appeared while the export was written, and is left as it is.")
    (folder / _UNFINISHED / _MOVING).write_text(json.dumps({path.name: _identity(path) for path in paths}))
    for path in paths:
        path.rename(folder / path.name)


def _identity(path: Path) -> list[int]:
    """What a rename keeps, and an edit or a replacement does not."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _leftovers(folder: Path) -> list[Path]:
    unfinished = folder / _UNFINISHED
    return [unfinished, *_moved(folder)] if unfinished.is_dir() and not unfinished.is_symlink() else []


def _moved(folder: Path) -> list[Path]:
    """The files that an export moved into place, if it never came to its manifest."""
    try:
        moving = json.loads((folder / _UNFINISHED / _MOVING).read_bytes())
    except (FileNotFoundError, ValueError):  # Nothing moves until the list is whole.
        return []
    if (folder / MANIFEST).exists():
        return []
    return [path for path in folder.iterdir() if moving.get(path.name) == _identity(path)]


def _take_back(folder: Path) -> None:
    for path in _moved(folder):
        path.unlink()
