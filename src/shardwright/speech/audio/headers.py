"""WAV, RF64 and AIFF files that hold more samples than their header counts.

A recorder that is stopped, or that writes to a stream, never goes back to correct the count, and FFmpeg stops at it.
FFmpeg can be told to ignore a WAV's count, but then plays the tags at the end of a good file as noise.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

from shardwright.speech.audio.ledger import RECORDING_START
from shardwright.speech.audio.pipes import PIECE_BYTES, Reader

_SIGNATURE = re.compile(rb"(RIFF|RF64|BW64)....WAVE|FORM....AIF[FC]", re.DOTALL)
_CHUNK_ID = re.compile(rb"[\w ]{4}")
# Taggers append these without raising the size of the whole.
_APPENDED_CHUNKS = (b"LIST", b"id3 ", b"ID3 ", b"cue ", b"JUNK", b"bext", b"iXML", b"_PMX", b"smpl", b"ANNO")
_BARE_TAG = re.compile(rb"TAG|ID3[\x02-\x04]\x00|APETAGEX")
_STRAY_BYTES = 256
_INTEGER_PCM = 1
_ADPCM = (0x02, 0x11)
_EXTENSIBLE = 0xFFFE
MAX_HEADER_BYTES = 1 << 24
_W64 = b"riff.\x91\xcf\x11"


class Header(NamedTuple):
    """All of a file before its samples."""

    unbounded: bytes  # The header itself, with the count set to "unknown".
    order: Literal["little", "big"]
    encoding: bytes  # The chunk that gives the samples' rate and type.
    sample_bytes: int
    file_bytes: int

    @property
    def seconds(self) -> float:
        """The length that a WAV header promises, or 0."""
        if self.order != "little":
            return 0.0
        byte_rate: float = self._field(8, 12)
        if self._field(0, 2) in _ADPCM and (samples_per_block := self._field(18, 20)):
            # Encoders state whatever rate they were asked for.
            byte_rate = self._field(4, 8) * self._field(12, 14) / samples_per_block
        return self.sample_bytes / byte_rate if byte_rate and not is_placeholder(self.sample_bytes) else 0.0

    def as_raw_pcm(self) -> tuple[str, dict[str, str]] | None:
        """FFmpeg's format and options for reading a plain mono or stereo WAV's samples without their header."""
        name = {8: "u8", 16: "s16le", 24: "s24le", 32: "s32le"}.get(self._field(14, 16))
        layout = {1: "mono", 2: "stereo"}.get(self._field(2, 4))
        packed = self._field(12, 14) * 8 == self._field(2, 4) * self._field(14, 16)
        kind = self._field(24, 26) if self._field(0, 2) == _EXTENSIBLE else self._field(0, 2)
        if self.order != "little" or kind != _INTEGER_PCM or not (name and layout and packed):
            return None
        return name, {"sample_rate": str(self._field(4, 8)), "ch_layout": layout}

    def _field(self, start: int, end: int) -> int:
        return int.from_bytes(self.encoding[start:end], self.order)


def is_placeholder(size: float) -> bool:
    """Whether a count of bytes is what writers to a stream put for "unknown": about 1, 2 or 4 GiB, or all ones."""
    return size > 1 << 46 or any(abs(size / (1 << bits) - 1) < 0.01 for bits in (30, 31, 32))


def peek_w64_bytes(reader: Reader) -> int:
    """The size that a W64 file states, or 0. FFmpeg takes its length from the bytes that are there."""
    start = reader.peek(24)
    size = int.from_bytes(start[16:], "little")
    return size if start.startswith(_W64) and not is_placeholder(size) else 0


def peek_header(reader: Reader) -> Header | None:
    """The header that `reader` is at, or None for any other kind of file."""
    if not _SIGNATURE.match(start := reader.peek(12)):
        return None
    order: Literal["little", "big"] = "big" if start.startswith(b"FORM") else "little"
    chunks: dict[bytes, slice] = {}
    at = 12
    while at < MAX_HEADER_BYTES and len(head := reader.peek(at + 8)) == at + 8:
        size = int.from_bytes(head[-4:], order)
        chunks[head[-8:-4]] = slice(at + 8, at + 8 + size)
        if head[-8:-4] in (b"data", b"SSND"):
            return _aiff(reader.peek(at + 16), chunks) if order == "big" else _wav(head, chunks)
        at += 8 + size + size % 2
    return None


def _wav(head: bytes, chunks: dict[bytes, slice]) -> Header | None:
    if b"fmt " not in chunks:
        return None
    unbounded = bytearray(head[:-4] + b"\xff" * 4)
    sizes = [head[4:8], head[-4:]]
    if b"ds64" in chunks:
        at = chunks[b"ds64"].start
        sizes = [head[at : at + 8], head[at + 8 : at + 16]]
        unbounded[at + 8 : at + 16] = (1 << 48).to_bytes(8, "little")
    whole, samples = (int.from_bytes(size, "little") for size in sizes)
    return Header(bytes(unbounded), "little", head[chunks[b"fmt "]], samples, whole + 8)


def _aiff(head: bytes, chunks: dict[bytes, slice]) -> Header | None:
    if b"COMM" not in chunks:
        return None
    sound = chunks[b"SSND"]
    common = head[chunks[b"COMM"]]
    unbounded = b"FORM\x7f\xff\xff\xfe" + head[8 : sound.start - 4] + b"\xff\xff\xff\xfe" + head[sound.start :]
    encoding = common[:2] + common[6:]  # Without the count of frames.
    whole = int.from_bytes(head[4:8], "big")
    return Header(unbounded, "big", encoding, max(sound.stop - sound.start - 8, 0), whole + 8)


def counts_all(file: BinaryIO, header: Header) -> bool:
    """Whether only tags and padding follow the samples that the header of a seekable file counts."""
    end = len(header.unbounded) + header.sample_bytes
    file.seek(0, os.SEEK_END)
    if file.tell() - end < _STRAY_BYTES:
        return True
    file.seek(end)
    reader = Reader(file)
    reader.position = end
    _skip_chunks(reader, header, 0)
    return peek_header(reader) is None and next(_uncounted(reader), None) is None


def all_samples(reader: Reader, header: Header) -> Iterator[bytes]:
    """The samples under `header`, those past its count, and those of like files joined on. `reader` keeps the rest."""
    while True:
        start = reader.position
        reader.skip(len(header.unbounded))
        yield from reader.pieces(header.sample_bytes)
        _skip_chunks(reader, header, start)
        joined = peek_header(reader)
        if joined is None or joined.encoding != header.encoding:
            yield from _uncounted(reader)
            return
        header = joined


def _skip_chunks(reader: Reader, header: Header, start: int) -> None:
    """Pass the chunks after the samples of the file that began at `start`."""
    odd = header.sample_bytes % 2
    while True:
        ahead = reader.peek(13)
        pad = int(odd and ahead[:1] == b"\0")  # Not every writer pads to an even size.
        chunk = ahead[pad:]
        if _SIGNATURE.match(chunk):
            reader.skip(pad)
            return
        size = int.from_bytes(chunk[4:8], header.order)
        inside = reader.position + pad + 8 + size <= start + header.file_bytes + 8 and size < MAX_HEADER_BYTES
        if not (chunk.startswith(_APPENDED_CHUNKS) or (inside and _CHUNK_ID.match(chunk))):
            return
        reader.skip(pad + 8 + size)
        odd = size % 2


def _uncounted(reader: Reader) -> Iterator[bytes]:
    """The rest of the file, unless it is a tag, another recording, a few stray bytes or zeros."""
    ahead = reader.peek(_STRAY_BYTES)
    if len(ahead) < _STRAY_BYTES or _BARE_TAG.match(ahead.removeprefix(b"\0")) or RECORDING_START.search(ahead):
        return
    zeros = 0
    for piece in reader.pieces():
        if piece.count(0) == len(piece):
            zeros += len(piece)
            continue
        for start in range(0, zeros, PIECE_BYTES):
            yield bytes(min(PIECE_BYTES, zeros - start))
        yield piece
        yield from reader.pieces()
