"""Reading a file's sound track, from its packets to blocks at 16 kHz."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Generator, Iterator

import numpy as np

from shardwright.errors import AudioError
from shardwright.speech.audio.clock import JITTER_SECONDS, Clock, origin
from shardwright.speech.audio.container import Track, list_tracks, open_next_link, open_track
from shardwright.speech.audio.damage import TOLERATED_SECONDS, DamageLog
from shardwright.speech.audio.packets import DecodedFrame, NextLinkError, decode, decode_elementary, demux
from shardwright.speech.audio.probe import probe, seconds_per_lost_byte
from shardwright.speech.audio.resampling import resample
from shardwright.speech.audio.source import SAMPLE_RATE, UNSCALED, AudioBlock, AudioFile, ReadOptions, source_name

# Other containers only estimate their length, from the bit rate or from their longest track.
_EXACT_LENGTH_FORMATS = frozenset({"flac", "aiff", "mp4"})
_COUNTED_FORMATS = frozenset({"wav", "aiff"})  # A sample's place in the file is its time.
# A decoder needs some packets before a seek target to produce the right samples at it.
_SEEK_MARGIN_SECONDS = 2.0
_MAX_MEASURED_BYTES = 256 << 20  # A film is not read through just to check its header.


def read_file(source: AudioFile, options: ReadOptions) -> Generator[AudioBlock, None, None]:
    """The blocks of a path or a file object. What was lost is logged when the reading ends or is closed."""
    name = source_name(source)
    damage = DamageLog(name, options)
    with contextlib.ExitStack() as stack:
        track = stack.enter_context(open_track(source, options, damage))
        _mention_other_tracks(track, options, damage)
        zero = _seekable_origin(source, track, options)
        started = None if zero is None else _start_near(track, damage, zero, options.offset)
        if zero is not None and started is None:  # Then the samples before the offset are decoded and dropped.
            track = stack.enter_context(open_track(source, options, damage))
        clock, decoded = started or _start(track, damage)
        with contextlib.suppress(GeneratorExit):
            yield from _checked(_from_offset(clock, decoded, options), track, options, damage, name)
            _check_length(track, clock, damage)
        clock.note_closed_gaps()
        damage.report()


def file_seconds(path: str | os.PathLike[str], number: int | None) -> float:
    """The length of a track, by the cheapest way that agrees with the reading."""
    options = ReadOptions(track=number, allow_damage=True)
    damage = DamageLog(source_name(path), options)
    with open_track(path, options, damage) as track:
        if track.file is not None:
            stated = track.start + track.seconds - origin(track) if track.seconds else 0.0
            if stated and "wav" in track.formats and not track.is_elementary:
                return stated
            whole = stated or track.tagged_end or (track.container.duration or 0) / 1e6
            if whole > 0 and os.path.getsize(path) > _MAX_MEASURED_BYTES:
                return whole
            found = probe(path, number)
            if found.steady:
                return stated if stated and abs(stated - found.end) < JITTER_SECONDS else found.end
        clock, decoded = _start(track, damage)
        for _frame in clock.place(decoded):
            pass
        return clock.now


def _mention_other_tracks(track: Track, options: ReadOptions, damage: DamageLog) -> None:
    indices = [stream.index for stream in track.container.streams.audio]
    if options.track is None and len(indices) > 1:
        fault = (
            f"has {len(indices)} sound tracks: {list_tracks(track.container)}. "
            f"Track {indices.index(track.stream.index)} is used; choose another with track (--track)"
        )
        damage.note("doubted", fault, 0.0, track.seconds or (track.container.duration or 0) / 1e6)


def _seekable_origin(source: AudioFile, track: Track, options: ReadOptions) -> float | None:
    """The timestamp of the clock's 0, if the offset is worth a seek and timestamps can be trusted to find it."""
    if options.offset <= _SEEK_MARGIN_SECONDS or not isinstance(source, str | os.PathLike):
        return None
    if track.file is None or not track.tick:
        return None
    if track.formats & _COUNTED_FORMATS and not track.is_elementary:
        # Compressed sound is sought by the header's byte rate, which is rounded at best.
        return 0.0 if track.codec.startswith("pcm_") or "aiff" in track.formats else None
    found = probe(source, options.track)
    return found.origin if found.steady else None


def _start(track: Track, damage: DamageLog) -> tuple[Clock, Iterator[DecodedFrame]]:
    decoded = _decode(track, damage)
    first = next(decoded, None)
    return Clock(track, damage, origin(track, first)), itertools.chain([first] if first else [], decoded)


def _start_near(
    track: Track, damage: DamageLog, zero: float, offset: float
) -> tuple[Clock, Iterator[DecodedFrame]] | None:
    """Seek to a little before `offset`. Returns None if the first frame there is not before it."""
    import av

    try:
        track.container.seek(int((zero + offset - _SEEK_MARGIN_SECONDS) / track.tick), stream=track.stream)
        decoded = _decode(track, damage)
        first = next(decoded, None)
    except (av.FFmpegError, OverflowError):
        return None
    if first is None or first.timestamp is None or first.timestamp - zero > offset - JITTER_SECONDS:
        return None
    return Clock(track, damage, zero, first.timestamp - zero), itertools.chain([first], decoded)


def _decode(track: Track, damage: DamageLog) -> Iterator[DecodedFrame]:
    if track.is_elementary:
        return decode_elementary(track, demux(track, damage), functools.cache(lambda: seconds_per_lost_byte(track)))
    return _decode_links(track, damage) if "ogg" in track.formats else decode(track, demux(track, damage))


def _decode_links(track: Track, damage: DamageLog) -> Iterator[DecodedFrame]:
    link: Track | None = track
    while link:
        current = link
        link = None
        try:
            yield from decode(current, demux(current, damage))
        except NextLinkError as error:
            link = open_next_link(current, error.position)
            damage.dead_end = None if link else "its streams change midway"
        finally:
            if current is not track:
                current.container.close()


def _from_offset(clock: Clock, decoded: Iterator[DecodedFrame], options: ReadOptions) -> Iterator[AudioBlock]:
    skip = round(options.offset * SAMPLE_RATE) - round(clock.now * SAMPLE_RATE)
    for block in resample(clock, decoded, options.block_samples):
        if skip < len(block.samples):
            yield AudioBlock(block.samples[skip:], block.layout) if skip > 0 else block
        skip -= len(block.samples)


def _checked(
    blocks: Iterator[AudioBlock], track: Track, options: ReadOptions, damage: DamageLog, name: str
) -> Iterator[AudioBlock]:
    """Refuse samples that no recording has."""
    stores_floats = track.codec.startswith(("pcm_f", "wavpack"))
    now = options.offset
    for block in blocks:
        samples = block.samples
        if not np.isfinite(samples).all():
            if not options.allow_damage:
                damage.refuse("has samples that are NaN or infinite", now, now)
            bad = ~np.isfinite(samples).all(axis=1)
            damage.undecodable(now + bad.argmax() / SAMPLE_RATE, bad.sum() / SAMPLE_RATE, 0.0)
            samples = np.nan_to_num(samples, posinf=0.0, neginf=0.0)
        if stores_floats and (np.abs(samples) > UNSCALED).mean() > 0.01:  # More than a click.
            raise AudioError(
                f"{name} holds floats at the scale of integers: they reach {np.abs(samples).max():g}, but should run "
                "from -1 to 1. Divide 16-bit values by 32768, and save it again."
            )
        now += len(samples) / SAMPLE_RATE
        yield AudioBlock(samples, block.layout)


def _check_length(track: Track, clock: Clock, damage: DamageLog) -> None:
    """Compare where the sound ended with where the header said that it would."""
    exact = bool(track.formats & _EXACT_LENGTH_FORMATS)
    start = clock.first_origin if "flac" in track.formats else track.start  # FLAC counts frames that were lost, too.
    missing = clock.seconds_to(start + track.seconds if exact else track.counted_seconds or track.tagged_end)
    if clock.now and missing > (JITTER_SECONDS if exact else TOLERATED_SECONDS):
        fault = f"is cut short: it holds {clock.now:.1f} s of its {clock.now + missing:.1f} s"
        if exact and missing > TOLERATED_SECONDS:
            damage.refuse(fault, clock.now, clock.now + missing)
        else:
            damage.note("lost", fault, clock.now, clock.now + missing)
    elif damage.dead_end:
        damage.refuse(f"is damaged: it cannot be read past {clock.now:.1f} s ({damage.dead_end})", clock.now, clock.now)
