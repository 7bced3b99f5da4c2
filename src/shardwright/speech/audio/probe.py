"""What a pass over a file's packets tells without decoding them."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from shardwright.speech.audio.clock import MAX_GAP_SECONDS, origin
from shardwright.speech.audio.container import Track, open_track
from shardwright.speech.audio.elementary import Junk, starts_with_frame
from shardwright.speech.audio.ledger import JITTER_SECONDS
from shardwright.speech.audio.packets import DecodedFrame, NextLinkError, decode, demux
from shardwright.speech.audio.source import ReadOptions

_STEADY_SECONDS = 0.01
_QUIET = ReadOptions(allow_damage=True)


class Probe(NamedTuple):
    """A track, as its packets describe it."""

    steady: bool  # Its timestamps are its clock, so a seek lands where reading from the start would.
    origin: float = 0.0
    end: float = 0.0  # Where a steady track ends, on its clock.


def probe(path: str | os.PathLike[str], track: int | None) -> Probe:
    """Probe a track. The result is kept while the file is unchanged, since fine-tuning reads many slices of each."""
    return _probe(os.fspath(path), track, file_version(path))


def file_version(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """A value that changes when the file does."""
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=1 << 16)
def _probe(path: str, number: int | None, _version: tuple[int, ...]) -> Probe:
    with open_track(path, _QUIET._replace(track=number)) as track:
        try:
            return _probe_elementary(track) if track.is_elementary else _probe_timestamps(track)
        except NextLinkError:
            return Probe(False)


def _probe_timestamps(track: Track) -> Probe:
    tick = track.tick
    first: DecodedFrame | None = None
    codec = track.stream.codec_context
    # MP4 stretches a packet's duration over the gap after it.
    fixed = codec.frame_size / codec.sample_rate if codec.name == "aac" and codec.sample_rate else 0.0
    # Vorbis timestamps are off by part of a block wherever the size of its blocks changes, and right again after it.
    wanders = codec.name == "vorbis"
    tolerance = JITTER_SECONDS if wanders else _STEADY_SECONDS
    due = None
    silence = max(track.start - origin(track), 0.0)
    for packet in demux(track):
        if not packet.size:
            continue
        if packet.pts is None:
            return Probe(False)
        first = first or next(decode(track, [packet]), None)
        timestamp = packet.pts * tick
        if due is None or timestamp - due > JITTER_SECONDS:
            silence += max(timestamp - (track.start if due is None else due), 0.0)
            due = timestamp
        if abs(timestamp - due) > tolerance or silence > MAX_GAP_SECONDS:
            return Probe(False)
        # Matroska rounds durations to a millisecond, which must not add up.
        if wanders or (not fixed and abs(timestamp - due) < 1.5 * tick):
            due = timestamp
        due += fixed or (packet.duration or 0) * tick
    zero = origin(track, first)
    return Probe(True, zero, 0.0 if due is None else due - zero)


def _probe_elementary(track: Track) -> Probe:
    junk = Junk()
    rate_bits = {"aac": 0x3C, "mp3": 0x0C}.get(track.codec[:3], 0)  # In a frame's third byte.
    rates = set()
    ticks = 0
    broken = False
    for packet in demux(track):
        if packet.size < 4:
            continue
        whole = starts_with_frame(packet)
        if whole:
            rates.add(memoryview(packet)[2] & rate_bits)
            ticks += packet.duration or 0
        # Junk matters only with frames after it.
        if broken or len(rates) > 1 or (whole and junk.measure(packet, decoded=True)):
            return Probe(False)
        broken = not whole
    return Probe(True, track.start, ticks * track.tick - track.start)


def seconds_per_lost_byte(track: Track) -> float | None:
    """For an MP3 whose header counts its frames: the time that is missing, shared among the bytes of junk.

    At a variable bit rate, the bytes alone give only an estimate.
    """
    if track.file is None or "mp3" not in track.formats or not track.counted_seconds:
        return None
    position = track.file.tell()
    track.file.seek(0)
    junk = Junk()
    found = 0.0
    good_bytes = 0
    lost_bytes = 0
    with open_track(track.file, _QUIET) as again:
        for packet in filter(lambda packet: packet.size, demux(again)):
            content = bytes(packet).lstrip(b"\0")
            whole = content[:2] >= b"\xff\xe0"
            lost_bytes += junk.measure(packet, decoded=whole)
            if whole:
                found += (packet.duration or 0) * track.tick
            good_bytes += junk.frame_bytes
    track.file.seek(position)
    if not lost_bytes or not good_bytes:
        return None
    missing = track.counted_seconds - found
    # Far from the estimate, the count is of another file: this one was cut, or joined to more.
    plausible = -JITTER_SECONDS < missing < 3 * lost_bytes * found / good_bytes
    return max(missing, 0.0) / lost_bytes if plausible else None
