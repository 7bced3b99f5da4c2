"""Paths, checksums, and writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

from shardwright.errors import OptionError, StorageError

_CHECKSUM_BLOCK = 2**18  # A block stays in the processor's cache between being read and being summed.


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`path` with a leading `~` or `~user` as that home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise OptionError(f"{path} starts with an unknown home folder. If ~ is part of a name, use ./{path}.") from None


def file_identity(file: str | os.PathLike[str] | int) -> tuple[int, int] | None:
    """What all names of one file share, whatever links and spellings lead to it. None if there is no such file."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def file_checksum(path: Path) -> int:
    """The CRC-32 of a file."""
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_CHECKSUM_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def file_digest(path: str | os.PathLike[str]) -> str:
    """The SHA-256 of a file."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_CHECKSUM_BLOCK):
            digest.update(block)
    return digest.hexdigest()


def sync(*paths: Path) -> None:
    """Wait until these files, and the lists of these folders, are on the disk."""
    for path in paths:
        if sys.platform == "win32" and path.is_dir():
            continue  # Windows cannot open a folder, and its file system journals the list.
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_writable_folder(folder: Path) -> None:
    """Make `folder`, or raise the `OSError` that a new file in it would meet."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def require_writable(path: Path) -> None:
    """Refuse now, before the work, a `path` that `write_whole` would refuse after it."""
    try:
        make_writable_folder(_target(path).parent)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None


def encoded(text: str) -> bytes:
    """The bytes that `write_whole` writes for `text`."""
    return text.encode(errors="backslashreplace")  # A file name that is not UTF-8 stays valid in JSON.


def write_whole(path: Path, text: str) -> None:
    """Write `text` as UTF-8, making the folders above it. If that fails, an earlier file is left as it was."""
    content = encoded(text)
    try:
        target = _target(path)
        if target.exists() and not target.is_file():
            target.write_bytes(content)  # A pipe or a device must not be replaced.
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace(target, content)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None


def _target(path: Path) -> Path:
    """The file behind any links. A rename would ignore its protection, so that is checked here."""
    target = Path(os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError):
        target.stat()
        if target.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return target


def _replace(target: Path, content: bytes) -> None:
    # tempfile is not used, as only their owner may read its files.
    partial = target.with_name(f".shardwright-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
