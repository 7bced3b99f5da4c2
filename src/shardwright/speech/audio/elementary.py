"""MP3, AAC and AC-3 files are elementary streams: frames with no container and no timestamps.

FFmpeg numbers the frames that it finds, so its times skip whatever is lost between them. The loss is measured in bytes.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from shardwright.speech.audio.headers import MAX_HEADER_BYTES
from shardwright.speech.audio.ledger import tag_size
from shardwright.speech.audio.pipes import Reader

if TYPE_CHECKING:
    import av

_AAC_SYNC = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})", re.DOTALL)
_FRAME_STARTS = (0xFF, 0x0B)  # MPEG audio, and AC-3.
_FIRST_FRAME_BYTES = 64
_SMALL_TAG_BYTES = 256


def peek_first_frame(reader: Reader) -> tuple[int, bytes]:
    """The size of any tags that `reader` is at, and the first bytes after them."""
    start = 0
    while start < MAX_HEADER_BYTES and (size := tag_size(reader.peek(start + _FIRST_FRAME_BYTES)[start:])):
        start += size
    return start, reader.peek(min(start, MAX_HEADER_BYTES) + _FIRST_FRAME_BYTES)[start:]


def is_aac(first_frame: bytes) -> bool:
    """Whether the file is an elementary AAC stream (ADTS)."""
    return bool(_AAC_SYNC.match(first_frame))


def counted_mp3_seconds(first_frame: bytes) -> float:
    """The length of the frames that an MP3's encoder counted, or 0. FFmpeg does not tell this from its own estimate."""
    if not _MP3_SYNC.match(first_frame) or not (count := _FRAME_COUNT.search(first_frame)):
        return 0.0
    rate = (44100, 48000, 32000, 0)[first_frame[2] >> 2 & 3]
    # MPEG-2 halves both the rate and the frame. MPEG-2.5 halves the rate again.
    samples = 1152 if first_frame[1] & 0x10 else 2304
    return int.from_bytes(count[1], "big") * samples / rate if rate else 0.0


def starts_with_frame(packet: av.Packet) -> bool:
    """Whether `packet` has no junk or tag before its frame."""
    return memoryview(packet)[0] in _FRAME_STARTS


class Junk:
    """Counts the bytes of an elementary stream that are neither sound nor tags."""

    def __init__(self) -> None:
        self.frame_bytes = 0
        self._next: int | None = None
        self._tag_end = 0
        self._last_size = 0

    def measure(self, packet: av.Packet, decoded: bool) -> int:
        """The junk in `packet`, and between it and the one before."""
        size = packet.size
        self.frame_bytes = size if decoded else 0
        position = packet.pos
        if not size or position is None:
            return 0
        skipped = 0 if self._next is None else position - self._next
        self._next = position + size
        # FFmpeg drops the tags between the parts of an AAC broadcast unseen.
        skipped = skipped if skipped > _SMALL_TAG_BYTES else 0
        if decoded and starts_with_frame(packet):
            # AC-3 has its junk after the frame before it, and frames of one size.
            if memoryview(packet)[0] != 0xFF and size > 4 * self._last_size > 0:
                self.frame_bytes = self._last_size
            self._last_size = self.frame_bytes
            return skipped + size - self.frame_bytes
        content = bytes(packet)
        at = content.find(b"ID3", 0, _SMALL_TAG_BYTES)
        if at >= 0 and (tag := tag_size(content[at:])):
            self._tag_end = position + at + tag + 1  # The packet that ends the tag holds the next header too.
        if position < self._tag_end or content.startswith((b"TAG", b"APETAGEX")):
            return 0
        self.frame_bytes = len(content.lstrip(b"\0")) if decoded else 0  # The MP3 decoder steps over zeros.
        return skipped + size - self.frame_bytes
