"""When a file has been read: its seconds against those that its header states, and its bytes against those there."""

from __future__ import annotations

import itertools

from shardwright.speech.audio.clock import Clock
from shardwright.speech.audio.container import Track, streamed_seconds
from shardwright.speech.audio.damage import TOLERATED_SECONDS, DamageLog
from shardwright.speech.audio.headers import is_placeholder
from shardwright.speech.audio.ledger import RECORDING_START, TAG_START, Leftover
from shardwright.speech.audio.pipes import PIECE_BYTES

_EXACT_LENGTH_FORMATS = frozenset({"flac", "aiff", "mp4"})
# These may end in an index, in attachments, or in a camera's or an editor's own data.
_OPEN_ENDED_FORMATS = frozenset({"mp4", "matroska", "avi", "wav", "aiff"})
_INDEX_BYTES = 32  # For each packet.
_STRAY_BYTES = 2048
_PADDING_BYTES = 1 << 16  # Taggers and recorders round a file up by less.
_SAMPLE_PIECES = (32 << 20) // PIECE_BYTES


def check_whole(track: Track, clock: Clock, damage: DamageLog, from_start: bool) -> None:
    """Tell `damage` of sound that was not read."""
    if not clock.now:
        return
    if from_start:
        _check_start(track, damage)
    last = track.links[-1] if track.links else track
    ledger = last.ledger
    # FFmpeg may have taken a few packets from a file that was joined on, or run one packet on into it.
    start = ledger.last_sound[0] if ledger.last_sound else ledger.end
    sample = _sample(last, start)
    size = last.size()
    joined = RECORDING_START.search(sample)
    if joined and len(sample) - joined.start() > _STRAY_BYTES:
        fault = f"is several files joined byte by byte, and what follows {clock.now:.1f} s cannot be read"
        end = clock.now + ledger.seconds_in(max(size - ledger.end, len(sample) - joined.start()))
        damage.refuse(fault, clock.now, end, "Give the files separately")
        return
    if "flac" in last.formats and (tag := TAG_START.search(sample, 0, ledger.end - start)):
        ledger.end = start + tag.start()
    sample = sample[max(len(sample) - size + ledger.end, 0) :] if last.file is None else _sample(last, ledger.end)
    exact = track.formats & _EXACT_LENGTH_FORMATS or track.codec.startswith("pcm_")
    missing = _missing_seconds(track, clock, size)
    states_length = missing is not None and not ("mp4" in track.formats and not track.stream.frames)  # Fragments.
    if missing is not None and missing > (0 if exact else TOLERATED_SECONDS / 2):
        fault = f"is cut short: it holds {clock.now:.1f} s of its {clock.now + missing:.1f} s"
        if damage.lose(fault, clock.now, missing) and states_length:
            return
    _check_end(last, sample, size, clock.now, damage, states_length)


def _sample(track: Track, position: int) -> bytes:
    """The file's bytes from `position` on, or enough of them. A pipe has kept only the last that were read."""
    return b"".join(itertools.islice(track.bytes_from(position), _SAMPLE_PIECES))


def _missing_seconds(track: Track, clock: Clock, size: int) -> float | None:
    """How much sooner the file ends than its header says. None if it says nothing, or holds a placeholder."""
    ledger = track.ledger
    if track.counted_bytes:
        return ledger.seconds_in(track.counted_bytes - size)
    if track.formats & _EXACT_LENGTH_FORMATS:
        stated = track.seconds
        start = clock.first_origin if "flac" in track.formats else track.start  # FLAC counts frames that were lost.
        missing = clock.seconds_to(start + stated)
    elif stated := track.counted_seconds or track.tagged_end:
        missing = clock.seconds_to(stated)
    elif track.is_elementary or track.formats & {"wav", "avi", "ogg", "mpegts"}:
        return None
    else:
        stated = streamed_seconds(track)
        missing = stated - ledger.latest
    unknown = track.codec.startswith("pcm_") and is_placeholder(stated / (ledger.seconds_in(1) or 1))
    return missing if stated and not unknown else None


def _check_end(track: Track, sample: bytes, size: int, now: float, damage: DamageLog, states_length: bool) -> None:
    """After the last packet, bytes that can only be sound are a loss. Many that may be something else are a doubt."""
    ledger = track.ledger
    leftover = Leftover.of(sample, size - ledger.end)
    own = _STRAY_BYTES + ledger.largest // 8  # The container's share of its last packets.
    may_be_other = bool(track.formats & _OPEN_ENDED_FORMATS)
    if may_be_other:
        own += _INDEX_BYTES * ledger.packets
    all_seen = track.file is not None or len(sample) >= size - ledger.end
    seconds = ledger.seconds_in(leftover.size)
    fault = f"cannot be read past {now:.1f} s, but goes on for {leftover.size:,} bytes, or about {seconds:.1f} s"
    # Padding counts only where no header says that the sound is whole. Much of it is a copy that was never finished.
    unread = (leftover.filled if states_length else leftover.size) - own
    signs = [unread > size / 10, unread > _PADDING_BYTES and not states_length]
    if all(signs) or (leftover.filled > own and not (may_be_other and states_length and all_seen)):
        cause = ", as after a change of channel" if "mpegts" in track.formats and leftover.filled > own else ""
        if damage.lose(fault + cause, now, seconds):
            return
    if any(signs) and unread * ledger.seconds > TOLERATED_SECONDS * ledger.sound_bytes:
        damage.note("doubted", fault, now, now + seconds)


def _check_start(track: Track, damage: DamageLog) -> None:
    """Look at the bytes before the first packet."""
    ledger = track.ledger
    size = (ledger.first or 0) - track.tag_bytes
    seconds = ledger.seconds_in(size)
    if size <= min(_PADDING_BYTES, max(ledger.end / 10, _STRAY_BYTES)) or seconds <= TOLERATED_SECONDS:
        return
    fault = f"is damaged: its first {size:,} bytes, or about {seconds:.1f} s, cannot be read"
    if track.formats & {"mp3", "aac", "ac3", "eac3", "mpegts"}:  # They have no header.
        damage.lose(fault, 0.0, seconds)
    elif "mp4" not in track.formats and 0.7 < (track.container.start_time or 0) / 1e6 / seconds < 1.4:
        damage.lose(fault, 0.0, seconds)  # A header is not by chance as long as the time before the first packet.
