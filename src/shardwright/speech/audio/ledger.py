"""The bytes of a file that FFmpeg made packets of, against the bytes that are there.

FFmpeg steps over what it does not understand, and stops where a header tells it to, with no error in either case. So a
file that was joined on, another TV channel, or samples past a header's count show only as bytes that are left over.
"""

from __future__ import annotations

import re
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import av

# Encoder delay, rounded timestamps and a busy recorder stay under this. Smaller gaps are filled once they add up to it.
JITTER_SECONDS = 0.2

RECORDING_START = re.compile(
    rb"ftyp[\w ]{4}[\0 ]|FLV\x01.\0\0\0\x09|0&\xb2u\x8ef\xcf\x11|riff\.\x91\xcf\x11|RIFF....(?:WAVE|AVI )|FORM....AIF"
    rb"|OggS\0\x02\0\0|fLaC.\0\0\x22|\x1aE\xdf\xa3.{1,8}B\x86|caff\0\x01\0\0|Xing\0\0\0\x0f|Info\0\0\0\x0f",
    re.DOTALL,
)
_ID3 = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)
TAG_START = re.compile(_ID3.pattern + b"|APETAGEX", re.DOTALL)
_TAG_OR_PICTURE = re.compile(rb"LYRICSBEGIN|<\?xpacket|\xff\xd8\xff[\xe0\xe1\xfe]\0|\x89PNG\r\n")
_PAGE_SECONDS = 1.5
_PADDING = b"\0\xff "


class Leftover(NamedTuple):
    """Bytes that are in no packet.

    Attributes:
        size: How many they are, without any tags.
        filled: How many of them are not padding.
    """

    size: int
    filled: float

    @classmethod
    def of(cls, sample: bytes, size: int) -> Leftover:
        """Judge `size` bytes by a sample of them."""
        while tag := tag_size(sample):
            sample = sample[tag:]
            size = max(size - tag, 0)
        if _TAG_OR_PICTURE.search(sample):
            return cls(0, 0)
        content = sample.translate(None, _PADDING)
        return cls(size, 0 if content.isascii() else size * len(content) / len(sample))


def tag_size(content: bytes) -> int:
    """The size of the ID3 or APE tag that `content` starts with, or 0."""
    if content.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(content[12:16], "little")
    tag = _ID3.match(content)
    return tag.end() + sum(byte << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True)) if tag else 0


class Ledger:
    """Follows the packets of all of a file's streams, of which one is the sound that is read.

    Attributes:
        first: Where the first packet starts.
        end: Where the furthest packet ends.
        last_sound: Where the last few packets of the sound start.
        sound_bytes: The size of the sound's packets.
        seconds: Their length.
        packets: The number of packets.
        largest: The size of the largest.
        latest: The last timestamp of any stream, in seconds.
    """

    def __init__(self, sound: av.AudioStream) -> None:
        self.first: int | None = None
        self.end = 0
        self.last_sound: deque[int] = deque(maxlen=4)
        self.sound_bytes = 0
        self.seconds = 0.0
        self.packets = 0
        self.largest = 0
        self.latest = 0.0
        self.jump = 0.0
        self.hole = 0
        self._sound = sound.index
        self._ticks = {stream.index: float(stream.time_base or 0) for stream in sound.container.streams}
        self._pictures = {
            stream.index
            for stream in sound.container.streams
            if stream.disposition & type(stream.disposition).attached_pic
        }
        # A FLAC file's last packet takes in all that follows it, but no frame is larger than its samples.
        self._most_per_second = 4 * sound.channels * sound.rate if sound.codec_context.name == "flac" else 0
        self._position: int | None = None
        self._cursor = 0
        self._hole = 0
        self._hole_time = 0.0
        self._due: float | None = None

    def add(self, packet: av.Packet) -> bool:
        """Count `packet`, and say whether it is the sound's.

        If so, `jump` is how far its timestamp is from the end of the one before, and `hole` is the longest run of
        bytes, shortly before it, that was in no packet.
        """
        index = packet.stream.index
        size = packet.size
        if not size or index in self._pictures:
            return index == self._sound
        tick = self._ticks[index]
        seconds = (packet.duration or 0) * tick
        if index == self._sound and self._most_per_second and seconds:
            size = min(size, round(seconds * self._most_per_second) + 64)
        position = packet.pos
        if position is not None and position != self._position:  # The packets of one page or unit share its position.
            if self.first is None:
                self.first = self.end = position
            self._hole = max(self._hole, position - self.end)
            self._position = self._cursor = position
        self._cursor += size
        self.end = max(self.end, self._cursor)
        self.packets += 1
        self.largest = max(self.largest, size)
        time = None if packet.pts is None else packet.pts * tick
        self.latest = max(self.latest, (time or 0) + seconds)
        if index != self._sound:
            return False
        self.jump = 0.0 if time is None or self._due is None else time - self._due
        # Ogg gives its times at the ends of pages, so the jump may come some packets after the hole.
        if self._hole >= self.hole or self.seconds > self._hole_time + _PAGE_SECONDS:
            self.hole = self._hole
            self._hole_time = self.seconds
        self._hole = 0
        self._due = None if time is None else time + seconds
        self.last_sound.append(self._cursor - size)
        self.sound_bytes += size
        self.seconds += seconds
        return True

    def narrow(self, first: int, end: int) -> None:
        """Keep only these bytes. In a stream with no container, FFmpeg makes packets of any junk."""
        self.first = first
        self.end = end
        self.last_sound.appendleft(end)
        self.sound_bytes = min(self.sound_bytes, end - first)
        self.largest = 0

    def seconds_in(self, size: float, less: int = 0) -> float:
        """How long `size` bytes would play, at the rate of the file so far without `less` of its bytes."""
        return size * self.seconds / max(self.end - (self.first or 0) - less, self.sound_bytes, 1)
