"""Bytes that can only be read forwards, and may be slow to come."""

from __future__ import annotations

import functools
import io
import itertools
import select
import sys
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO

from shardwright.speech.audio.source import source_name

PIECE_BYTES = 1 << 16
_POLL_MILLISECONDS = 50
_RECENT_BYTES = 1 << 18  # Over two Ogg pages and FFmpeg's read-ahead.


class InterruptError(Exception):
    """Carries its cause, such as a KeyboardInterrupt, through PyAV, which would take that for the end of the file."""


class StoppableThread(threading.Thread):
    """A thread that gives up its wait for a pipe once `stopped` is set."""

    stopped = False


class Reader:
    """Reads forwards, with look-ahead, and takes from a pipe what has come without waiting for more."""

    def __init__(self, file: BinaryIO) -> None:
        self._read: Callable[[int], bytes] = getattr(file, "read1", file.read)
        if isinstance(getattr(file, "raw", file), io.FileIO) and not file.seekable():
            self._read = functools.partial(_read_when_ready, file, self._read)
        self._ahead = b""
        self.position = 0

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or as many as there are."""
        while len(self._ahead) < size and (more := self._read(size - len(self._ahead))):
            self._ahead += more
        return self._ahead[:size]

    def pieces(self, size: int = 1 << 62) -> Iterator[bytes]:
        """Consume `size` bytes, or all that are left."""
        while size > 0 and (piece := self._ahead[:size] or self._read(min(size, PIECE_BYTES))):
            self._ahead = self._ahead[len(piece) :]
            self.position += len(piece)
            size -= len(piece)
            yield piece

    def skip(self, size: int) -> None:
        """Drop `size` bytes."""
        for _ in self.pieces(size):
            pass


class Pipe:
    """Pieces of bytes as a file that FFmpeg reads forwards."""

    def __init__(self, pieces: Iterator[bytes], name: str) -> None:
        self.name = name  # Its extension helps FFmpeg to tell the format.
        self._pieces = pieces
        self._rest = b""
        self._recent = bytearray()
        self.position = 0

    def read(self, size: int) -> bytes:
        """Read up to `size` bytes."""
        try:
            piece = self._rest or next(self._pieces, b"")
        except (KeyboardInterrupt, SystemExit) as interrupt:
            raise InterruptError from interrupt
        self._rest = piece[size:]
        piece = piece[:size]
        self.position += len(piece)
        self._recent += piece
        del self._recent[:-_RECENT_BYTES]
        return piece

    def bytes_from(self, position: int) -> Iterator[bytes]:
        """The rest of the bytes, from a position that was read lately."""
        recent = self._recent[max(len(self._recent) - (self.position - position), 0) :]
        return itertools.chain(filter(None, [bytes(recent)]), iter(lambda: self.read(PIECE_BYTES), b""))

    def size(self) -> int:
        """The number of bytes in all, for which the rest is read."""
        while self.read(PIECE_BYTES):
            pass
        return self.position


def _read_when_ready(file: BinaryIO, read: Callable[[int], bytes], size: int) -> bytes:
    """Wait outside `read`, which holds the file's lock: Python aborts if it exits while a thread holds that of stdin.

    A pipe that was left non-blocking would also seem to end at its first pause.
    """
    if sys.platform == "win32":  # Only sockets can be waited for there.
        return read(size)
    poll = select.poll()
    poll.register(file, select.POLLIN)
    while not poll.poll(_POLL_MILLISECONDS):
        if getattr(threading.current_thread(), "stopped", False):
            raise SystemExit
    return read(size)


class Remainder(io.RawIOBase):
    """A seekable file from where it stands. FFmpeg counts its seeks from the first byte that it was given."""

    def __init__(self, file: BinaryIO) -> None:
        self.name = source_name(file)
        self._file = file
        self._start = file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._file.seek(offset + self._start if whence == io.SEEK_SET else offset, whence)
        return self._file.tell() - self._start
