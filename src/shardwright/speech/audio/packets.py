"""A track's packets and frames, with what was lost between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from shardwright.speech.audio.container import Track
from shardwright.speech.audio.elementary import Junk, starts_with_frame
from shardwright.speech.audio.ledger import JITTER_SECONDS

if TYPE_CHECKING:
    import av

_MAX_RETRIES = 1000
_FRAMING_BYTES = 1024  # A container's own bytes between two packets.
_HEADERLESS_FORMATS = frozenset({"mpegts", "mpeg"})


class DecodedFrame(NamedTuple):
    """A frame, or None for the end of a track that ends in damage."""

    frame: av.AudioFrame | None
    seconds: float
    timestamp: float | None  # Its time by the container.
    lost: float  # The seconds just before it that could not be decoded.


class NextLinkError(Exception):
    """A chained Ogg file goes on at another rate or channel count, which FFmpeg does not follow."""

    def __init__(self, position: int) -> None:
        self.position = position  # Where the last packet before the change is.


def demux(track: Track) -> Iterator[av.Packet]:
    """The track's packets. Where the container is broken, FFmpeg is asked again, and often finds the next one."""
    import av

    failures = 0
    position = None
    while failures < _MAX_RETRIES:
        try:
            for packet in track.container.demux():
                if not track.ledger.add(packet):
                    continue
                if packet.size:
                    position = packet.pos or position or 0
                    failures = 0
                yield packet
            return
        except IndexError:  # PyAV's last step may trip over a stream that it did not see when it opened the file.
            return
        except av.FFmpegError as error:
            if position is None:
                raise
            if "ogg" in track.formats and isinstance(error, av.error.PatchWelcomeError):
                raise NextLinkError(position) from None
            failures += 1


def decode(track: Track, packets: Iterable[av.Packet]) -> Iterator[DecodedFrame]:
    """The frames of a container with timestamps."""
    import av

    tick = track.tick
    lost = 0.0
    for packet in packets:
        if packet.size and abs(track.ledger.jump) > JITTER_SECONDS:
            lost += _skipped_seconds(track)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            lost += (packet.duration or 0) * tick or 0.02
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            timestamp = None if frame.pts is None else frame.pts * tick
            yield DecodedFrame(frame, frame.samples / frame.sample_rate, timestamp, lost)
            lost = 0.0
    if lost:
        yield DecodedFrame(None, 0.0, None, lost)


def _skipped_seconds(track: Track) -> float:
    """The sound in the bytes that FFmpeg stepped over where the timestamps jump. A pause has no such bytes."""
    ledger = track.ledger
    # An MP4 is read by its index, in any order. Where a file is joined on, its header lies between the packets.
    if "mp4" in track.formats or (ledger.jump < 0 and not track.formats & _HEADERLESS_FORMATS):
        return 0.0
    hole = ledger.hole
    ledger.hole = 0
    seconds = ledger.seconds_in(hole, less=hole)
    return seconds if hole > 2 * ledger.largest + _FRAMING_BYTES and seconds > JITTER_SECONDS else 0.0


def decode_elementary(
    track: Track, packets: Iterable[av.Packet], seconds_per_lost_byte: Callable[[], float | None]
) -> Iterator[DecodedFrame]:
    """The frames of an elementary stream. Only the first has a timestamp, and losses are measured in bytes.

    Bytes before the first frame and after the last are left over in the track's ledger.
    """
    import av

    junk = Junk()
    stamped = False
    good_bytes = 0.0
    good_seconds = 0.0
    lost_bytes = 0
    first = None
    end = 0
    for packet in packets:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            lost_bytes += junk.measure(packet, decoded=False)
            continue
        lost_bytes += junk.measure(packet, decoded=True)
        if frames and packet.pos is not None:
            start = packet.pos + (0 if starts_with_frame(packet) else packet.size - junk.frame_bytes)
            first = start if first is None else first
            end = start + junk.frame_bytes
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            lost = 0.0
            if lost_bytes and good_bytes:
                scale = seconds_per_lost_byte()
                lost = lost_bytes * (good_seconds / good_bytes if scale is None else scale)
            timestamp = None if stamped or frame.pts is None else frame.pts * track.tick
            seconds = frame.samples / frame.sample_rate
            yield DecodedFrame(frame, seconds, timestamp, lost)
            if stamped:  # The first frame is trimmed by the encoder's delay.
                good_seconds += seconds
                good_bytes += junk.frame_bytes / len(frames)
            stamped = True
            lost_bytes = 0
    if first is not None:
        track.ledger.narrow(first, end)
