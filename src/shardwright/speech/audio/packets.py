"""A track's packets and frames, with what was lost between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from shardwright.speech.audio.container import Track
from shardwright.speech.audio.damage import DamageLog
from shardwright.speech.audio.elementary import Junk

if TYPE_CHECKING:
    import av

_MAX_RETRIES = 1000
_TRAILING_SECONDS = 2.0  # A broadcast's picture may lie a second from its sound.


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


def demux(track: Track, damage: DamageLog) -> Iterator[av.Packet]:
    """The track's packets. Where the container is broken, FFmpeg is asked again, and often finds the next one."""
    packets = _demux(track, damage)
    return _noting_early_end(packets, track, damage) if "mpegts" in track.formats else packets


def _noting_early_end(packets: Iterator[av.Packet], track: Track, damage: DamageLog) -> Iterator[av.Packet]:
    """A broadcast may go on in a new track, which PyAV hides. Only the bytes that are left show it."""
    first = None
    last = None
    seconds = 0.0
    before_last = 0.0
    for packet in packets:
        if packet.size and packet.pos is not None:  # Those that follow it in the same unit have none.
            if first is None:
                first = packet.pos
            last = packet.pos
            before_last = seconds
        seconds += (packet.duration or 0) * track.tick
        yield packet
    if first is not None and last is not None and last > first:
        left = (track.bytes_read() - first) / (last - first) * before_last - seconds
        if left > _TRAILING_SECONDS:
            damage.note(
                "lost",
                f"goes on for about {left:.0f} s after its sound track ends. "
                "If another track begins there, cut the file and give that part by itself",
                seconds,
                seconds + left,
            )


def _demux(track: Track, damage: DamageLog) -> Iterator[av.Packet]:
    import av

    failures = 0
    position = None
    while failures < _MAX_RETRIES:
        try:
            for packet in track.container.demux(track.stream):
                if packet.size:
                    position = packet.pos or position or 0
                    failures = 0
                    damage.dead_end = None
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
            damage.dead_end = error.strerror


def decode(track: Track, packets: Iterable[av.Packet]) -> Iterator[DecodedFrame]:
    """The frames of a container with timestamps."""
    import av

    tick = track.tick
    lost = 0.0
    for packet in packets:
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


def decode_elementary(
    track: Track, packets: Iterable[av.Packet], seconds_per_lost_byte: Callable[[], float | None]
) -> Iterator[DecodedFrame]:
    """The frames of an elementary stream. Only the first has a timestamp, and losses are measured in bytes.

    Bytes before the first frame and after the last are tags or padding as often as not, and do not count.
    """
    import av

    junk = Junk()
    stamped = False
    good_bytes = 0.0
    good_seconds = 0.0
    lost_bytes = 0
    for packet in packets:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            lost_bytes += junk.measure(packet, decoded=False)
            continue
        lost_bytes += junk.measure(packet, decoded=True)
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
