"""Reading a file's sound track, from its packets to blocks at 16 kHz."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator

import numpy as np

from shardwright.errors import AudioError
from shardwright.speech.audio.accounting import check_whole
from shardwright.speech.audio.clock import Clock, origin
from shardwright.speech.audio.container import Track, list_tracks, open_track
from shardwright.speech.audio.damage import DamageLog
from shardwright.speech.audio.frames import decode_track
from shardwright.speech.audio.ledger import JITTER_SECONDS
from shardwright.speech.audio.packets import DecodedFrame
from shardwright.speech.audio.probe import probe
from shardwright.speech.audio.resampling import resample
from shardwright.speech.audio.source import SAMPLE_RATE, UNSCALED, AudioBlock, AudioFile, ReadOptions, source_name
from shardwright.speech.audio.survey import SILENCE, can_survey, most_channels, rewinding, sounding_track

_COUNTED_FORMATS = frozenset({"wav", "aiff"})  # A sample's place in the file is its time.
# A decoder needs some packets before a seek target to produce the right samples at it.
_SEEK_MARGIN_SECONDS = 2.0
_MAX_MEASURED_BYTES = 256 << 20  # A film is not read through just to check its header.


def read_file(source: AudioFile, options: ReadOptions) -> Generator[AudioBlock, None, None]:
    """The blocks of a path or a file object. Stretches that were lost are logged when the reading ends or is closed."""
    name = source_name(source)
    damage = DamageLog(name, options)
    with contextlib.ExitStack() as stack:
        is_guess = options.track is None
        track, options = _open_sounding(source, options, stack)
        if is_guess:
            _mention_other_tracks(track, damage)
        zero = _seekable_origin(source, track, options)
        started = None if zero is None else _start_near(track, damage, zero, options.offset)
        if zero is not None and started is None:  # Then the samples before the offset are decoded and dropped.
            track = stack.enter_context(open_track(source, options))
        clock, decoded = started or _start(track, damage)
        with contextlib.suppress(GeneratorExit):
            blocks = _checked(_from_offset(clock, decoded, options), track, options, damage, name)
            if is_guess and not can_survey(source) and len(track.container.streams.audio) > 1:
                blocks = _refusing_silence(blocks, track, name)
            yield from blocks
            check_whole(track, clock, damage, from_start=not options.offset)
        clock.note_closed_gaps()
        damage.report()


def file_seconds(path: str | os.PathLike[str], number: int | None) -> float:
    """The length of a track, by the cheapest way that agrees with the reading."""
    options = ReadOptions(track=number, allow_damage=True)
    damage = DamageLog(source_name(path), options)
    with contextlib.ExitStack() as stack:
        track, options = _open_sounding(path, options, stack)
        if track.file is not None:
            stated = track.start + track.seconds - origin(track) if track.seconds else 0.0
            if stated and "wav" in track.formats and not track.is_elementary:
                return stated
            whole = stated or track.tagged_end or (track.container.duration or 0) / 1e6
            if whole > 0 and os.path.getsize(path) > _MAX_MEASURED_BYTES:
                return whole
            found = probe(path, options.track)
            if found.steady:
                return stated if stated and abs(stated - found.end) < JITTER_SECONDS else found.end
        clock, decoded = _start(track, damage)
        for _frame in clock.place(decoded):
            pass
        return clock.now


def file_channels(source: AudioFile, options: ReadOptions) -> int:
    """The most channels that the track has anywhere, or 0 if its first block has as many or it cannot be known."""
    if options.raw_rate or not can_survey(source):
        return 0
    with rewinding(source), contextlib.ExitStack() as stack:
        track, _ = _open_sounding(source, options, stack)
        return most_channels(track)


def _open_sounding(source: AudioFile, options: ReadOptions, stack: contextlib.ExitStack) -> tuple[Track, ReadOptions]:
    """Open the track that was asked for, else the default one, unless that is silent and another is not."""
    if options.track is not None or not can_survey(source):
        return stack.enter_context(open_track(source, options)), options
    start = 0 if isinstance(source, str | os.PathLike) else source.tell()
    track = stack.enter_context(open_track(source, options))
    count = len(track.container.streams.audio)
    if count == 1:
        return track, options
    if not isinstance(source, str | os.PathLike):
        source.seek(start)
    options = options._replace(track=sounding_track(source, track.number, count))
    return stack.enter_context(open_track(source, options)), options


def _refusing_silence(blocks: Iterator[AudioBlock], track: Track, name: str) -> Iterator[AudioBlock]:
    """A pipe cannot be read again for another of its tracks."""
    heard = False
    for block in blocks:
        heard = heard or np.abs(block.samples).max(initial=0) > SILENCE
        yield block
    if not heard:
        raise AudioError(
            f"Sound track {track.number} of {name} is silent. It has: {list_tracks(track.container)}. "
            "Choose one with track (--track), or give the file's path."
        )


def _mention_other_tracks(track: Track, damage: DamageLog) -> None:
    count = len(track.container.streams.audio)
    if count > 1:
        fault = (
            f"has {count} sound tracks: {list_tracks(track.container)}. "
            f"Track {track.number} is used; choose another with track (--track)"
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
    decoded = decode_track(track)
    first = next(decoded, None)
    return Clock(track, damage, origin(track, first)), itertools.chain([first] if first else [], decoded)


def _start_near(
    track: Track, damage: DamageLog, zero: float, offset: float
) -> tuple[Clock, Iterator[DecodedFrame]] | None:
    """Seek to a little before `offset`. Returns None if the first frame there is not before it."""
    import av

    try:
        track.container.seek(int((zero + offset - _SEEK_MARGIN_SECONDS) / track.tick), stream=track.stream)
        decoded = decode_track(track)
        first = next(decoded, None)
    except (av.FFmpegError, OverflowError):
        return None
    if first is None or first.timestamp is None or first.timestamp - zero > offset - JITTER_SECONDS:
        return None
    return Clock(track, damage, zero, first.timestamp - zero), itertools.chain([first], decoded)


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
            damage.undecodable(now + bad.argmax() / SAMPLE_RATE, bad.sum() / SAMPLE_RATE)
            samples = np.nan_to_num(samples, posinf=0.0, neginf=0.0)
        if stores_floats and (np.abs(samples) > UNSCALED).mean() > 0.01:  # More than a click.
            raise AudioError(
                f"{name} holds floats at the scale of integers: they reach {np.abs(samples).max():g}, but should run "
                "from -1 to 1. Divide 16-bit values by 32768, and save it again."
            )
        now += len(samples) / SAMPLE_RATE
        yield AudioBlock(samples, block.layout)
