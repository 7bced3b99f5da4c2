"""A file's sound track, from its packets to blocks at 16 kHz."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Generator, Iterator

import numpy as np

from shardwright.errors import AudioError
from shardwright.speech.audio.clock import JITTER_SECONDS, Clock, origin
from shardwright.speech.audio.container import Track, list_tracks, open_next_link, open_track
from shardwright.speech.audio.damage import TOLERATED_SECONDS, Losses
from shardwright.speech.audio.packets import Decoded, NextLinkError, decode, decode_bare, demux
from shardwright.speech.audio.resampling import resample
from shardwright.speech.audio.source import SAMPLE_RATE, UNSCALED, AudioBlock, AudioFile, ReadOptions, source_name
from shardwright.speech.audio.survey import seconds_per_lost_byte, survey

logger = logging.getLogger(__name__)

# Other containers only estimate their length, from the bit rate or from their longest track.
_EXACT_LENGTH_FORMATS = frozenset({"flac", "aiff", "mp4"})
_COUNTED_FORMATS = frozenset({"wav", "aiff"})  # A sample's place in the file is its time.
# A decoder needs some packets before a seek target to produce the right samples at it.
_SEEK_MARGIN_SECONDS = 2.0
_MAX_MEASURED_BYTES = 256 << 20  # A film is not read through just to check its header.


def read_file(source: AudioFile, request: ReadOptions) -> Generator[AudioBlock, None, None]:
    """The blocks of a path or a file object. What was lost is logged when the reading ends or is closed."""
    name = source_name(source)
    losses = Losses(name, request)
    with contextlib.ExitStack() as stack:
        track = stack.enter_context(open_track(source, request, losses))
        _mention_other_tracks(track, request, name)
        zero = _seekable_origin(source, track, request)
        started = None if zero is None else _start_near(track, losses, zero, request.offset)
        if zero is not None and started is None:  # Then the samples before the offset are decoded and dropped.
            track = stack.enter_context(open_track(source, request, losses))
        clock, decoded = started or _start(track, losses)
        with contextlib.suppress(GeneratorExit):
            yield from _checked(_from_offset(clock, decoded, request), track, request, losses, name)
            _check_length(track, clock, losses)
        clock.note_closed_gaps()
        losses.report()


def file_seconds(path: str | os.PathLike[str], number: int | None) -> float:
    """The length of a track, by the cheapest way that agrees with the reading."""
    request = ReadOptions(track=number, allow_damage=True)
    losses = Losses(source_name(path), request)
    with open_track(path, request, losses) as track:
        if track.file is not None:
            stated = track.start + track.seconds - origin(track) if track.seconds else 0.0
            if stated and "wav" in track.formats and not track.is_bare:
                return stated
            whole = stated or track.tagged_end or (track.container.duration or 0) / 1e6
            if whole > 0 and os.path.getsize(path) > _MAX_MEASURED_BYTES:
                return whole
            steady, _, end = survey(path, number)
            if steady:
                return stated if stated and abs(stated - end) < JITTER_SECONDS else end
        clock, decoded = _start(track, losses)
        for _frame in clock.place(decoded):
            pass
        return clock.now


def _mention_other_tracks(track: Track, request: ReadOptions, name: str) -> None:
    indices = [stream.index for stream in track.container.streams.audio]
    if request.track is None and len(indices) > 1:
        logger.warning(
            "%s has %d sound tracks: %s. Track %d is used; choose another with track (--track).",
            name,
            len(indices),
            list_tracks(track.container),
            indices.index(track.stream.index),
        )


def _seekable_origin(source: AudioFile, track: Track, request: ReadOptions) -> float | None:
    """The timestamp of the clock's 0, if the offset is worth a seek and timestamps can be trusted to find it."""
    if request.offset <= _SEEK_MARGIN_SECONDS or not isinstance(source, str | os.PathLike):
        return None
    if track.file is None or not track.tick:
        return None
    if track.formats & _COUNTED_FORMATS and not track.is_bare:
        # Compressed sound is sought by the header's byte rate, which is rounded at best.
        return 0.0 if track.codec.startswith("pcm_") or "aiff" in track.formats else None
    found = survey(source, request.track)
    return found.origin if found.steady else None


def _start(track: Track, losses: Losses) -> tuple[Clock, Iterator[Decoded]]:
    decoded = _decode(track, losses)
    first = next(decoded, None)
    return Clock(track, losses, origin(track, first)), itertools.chain([first] if first else [], decoded)


def _start_near(track: Track, losses: Losses, zero: float, offset: float) -> tuple[Clock, Iterator[Decoded]] | None:
    """Seek to a little before `offset`. None if the first frame there is not before it."""
    import av

    try:
        track.container.seek(int((zero + offset - _SEEK_MARGIN_SECONDS) / track.tick), stream=track.stream)
        decoded = _decode(track, losses)
        first = next(decoded, None)
    except (av.FFmpegError, OverflowError):
        return None
    if first is None or first.stamp is None or first.stamp - zero > offset - JITTER_SECONDS:
        return None
    return Clock(track, losses, zero, first.stamp - zero), itertools.chain([first], decoded)


def _decode(track: Track, losses: Losses) -> Iterator[Decoded]:
    if track.is_bare:
        return decode_bare(track, demux(track, losses), functools.cache(lambda: seconds_per_lost_byte(track)))
    return _decode_links(track, losses) if "ogg" in track.formats else decode(track, demux(track, losses))


def _decode_links(track: Track, losses: Losses) -> Iterator[Decoded]:
    link: Track | None = track
    while link:
        current = link
        link = None
        try:
            yield from decode(current, demux(current, losses))
        except NextLinkError as error:
            link = open_next_link(current, error.position)
            losses.dead_end = None if link else "its streams change midway"
        finally:
            if current is not track:
                current.container.close()


def _from_offset(clock: Clock, decoded: Iterator[Decoded], request: ReadOptions) -> Iterator[AudioBlock]:
    skip = round(request.offset * SAMPLE_RATE) - round(clock.now * SAMPLE_RATE)
    for block in resample(clock, decoded, request.block_samples):
        if skip < len(block.samples):
            yield AudioBlock(block.samples[skip:], block.layout) if skip > 0 else block
        skip -= len(block.samples)


def _checked(
    blocks: Iterator[AudioBlock], track: Track, request: ReadOptions, losses: Losses, name: str
) -> Iterator[AudioBlock]:
    """Refuse samples that no recording has."""
    stores_floats = track.codec.startswith(("pcm_f", "wavpack"))
    now = request.offset
    for block in blocks:
        samples = block.samples
        if not np.isfinite(samples).all():
            if not request.allow_damage:
                losses.refuse("has samples that are NaN or infinite")
            bad = ~np.isfinite(samples).all(axis=1)
            losses.damage(now + bad.argmax() / SAMPLE_RATE, bad.sum() / SAMPLE_RATE, 0.0)
            samples = np.nan_to_num(samples, posinf=0.0, neginf=0.0)
        if stores_floats and (np.abs(samples) > UNSCALED).mean() > 0.01:  # More than a click.
            raise AudioError(
                f"{name} holds floats at the scale of integers: they reach {np.abs(samples).max():g}, but should run "
                "from -1 to 1. Divide 16-bit values by 32768, and save it again."
            )
        now += len(samples) / SAMPLE_RATE
        yield AudioBlock(samples, block.layout)


def _check_length(track: Track, clock: Clock, losses: Losses) -> None:
    """Compare where the sound ended with where the header said that it would."""
    exact = bool(track.formats & _EXACT_LENGTH_FORMATS)
    start = clock.first_origin if "flac" in track.formats else track.start  # FLAC counts frames that were lost, too.
    missing = clock.seconds_to(start + track.seconds if exact else track.counted_seconds or track.tagged_end)
    if clock.now and missing > (JITTER_SECONDS if exact else TOLERATED_SECONDS):
        fault = f"is cut short: it holds {clock.now:.1f} s of its {clock.now + missing:.1f} s"
        (losses.refuse if exact and missing > TOLERATED_SECONDS else losses.note)(fault)
    elif losses.dead_end:
        losses.refuse(f"is damaged: it cannot be read past {clock.now:.1f} s ({losses.dead_end})")
