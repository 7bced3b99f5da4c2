"""Opening a file or a pipe, and choosing its sound track."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

from shardwright.errors import AudioError
from shardwright.speech.audio.elementary import counted_mp3_seconds, is_aac, peek_first_frame
from shardwright.speech.audio.headers import all_samples, counts_all, peek_header, peek_w64_bytes
from shardwright.speech.audio.ledger import Ledger
from shardwright.speech.audio.pipes import InterruptError, Pipe, Reader, Remainder
from shardwright.speech.audio.source import SAMPLE_RATE, AudioFile, ReadOptions, source_name

if TYPE_CHECKING:
    import av

_OPTIONS = {
    # FFmpeg gets bytes and no protocol to fetch more with, so a playlist cannot make it open a file or a URL.
    "protocol_whitelist": "none",
    # Follow a broadcast's track when its number changes, as at a new programme.
    "merge_pmt_versions": "1",
}
# By default FFmpeg studies up to 5 s of a stream before it gives the first packet.
_LIVE_OPTIONS = {"analyzeduration": "100000", "probesize": "32768", "max_probe_packets": "1"}
_ELEMENTARY_FORMATS = frozenset({"mp3", "aac", "ac3", "eac3"})
_UNKNOWN_AVI_FRAMES = 1 << 30  # What a writer to a stream puts.
_FIRST_OGG_PAGE = b"OggS\0\x02"


class Track(NamedTuple):
    """A sound track of an open file."""

    container: av.container.InputContainer
    stream: av.AudioStream
    formats: frozenset[str]
    file: BinaryIO | None  # None if it can only be read forwards.
    counted_seconds: float  # What a WAV or MP3 header promises, or 0. FFmpeg may give an estimate instead.
    bytes_from: Callable[[int], Iterator[bytes]]  # The rest of the file, from a position that was read lately.
    size: Callable[[], int]  # Of the file. A pipe is read to its end for it.
    ledger: Ledger
    links: list[Track]  # The last that was read of the Ogg streams that are chained on, if any.
    counted_bytes: int = 0  # The size that a W64 header promises.
    tag_bytes: int = 0  # The size of the tags that it starts with.

    @property
    def is_elementary(self) -> bool:
        """Whether the track is frames with no timestamps, which FFmpeg finds by their first bytes."""
        return bool(self.formats & _ELEMENTARY_FORMATS) or ("wav" in self.formats and self.codec.startswith("mp3"))

    @property
    def codec(self) -> str:
        """FFmpeg's name for the track's decoder."""
        return self.stream.codec_context.name

    @property
    def number(self) -> int:
        """Its place among the file's sound tracks."""
        return [stream.index for stream in self.container.streams.audio].index(self.stream.index)

    @property
    def tick(self) -> float:
        """The unit of the track's timestamps, in seconds."""
        return float(self.stream.time_base or 0)

    @property
    def start(self) -> float:
        """The track's first timestamp, in seconds."""
        return (self.stream.start_time or 0) * self.tick

    @property
    def seconds(self) -> float:
        """The track's length by the header, which may be an estimate, or 0."""
        return float((self.stream.duration or 0) * (self.stream.time_base or 0))

    @property
    def tagged_end(self) -> float:
        """Where an AVI, CAF or Matroska file says that this track ends, or 0."""
        if "avi" in self.formats:  # FFmpeg scales `seconds` down to the bytes that are there.
            return self.start + self.stream.frames * self.tick if self.stream.frames < _UNKNOWN_AVI_FRAMES else 0.0
        if "caf" in self.formats and self.codec.startswith("pcm_"):
            return self.stream.frames * self.tick
        if "matroska" not in self.formats:
            return 0.0
        whole = (self.container.duration or 0) / 1e6
        if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", "")):
            return min(whole, int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3]))
        return whole if len(self.container.streams) == 1 and not self.seconds else 0.0


@contextlib.contextmanager
def open_track(source: AudioFile, options: ReadOptions) -> Iterator[Track]:
    """Open the track that `options` asks for. Errors of FFmpeg and of the system, later ones too, become ours."""
    import av

    name = source_name(source)
    hint = ""
    try:
        with contextlib.ExitStack() as stack:
            file = _binary_file(source, stack)
            seekable = getattr(file, "seekable", bool)()
            if not seekable:
                hint = " Most MP4 and M4A files cannot be read from a pipe: give the file's path."
            elif file.tell():
                file = cast(BinaryIO, Remainder(file))
            yield _open(file, seekable, options, stack)
    except InterruptError as error:
        raise error.__cause__ or error from None
    except MemoryError:  # FFmpeg has one too, which is no fault of the file.
        raise
    except av.FFmpegError as error:
        raise AudioError(f"{name} is damaged, or is not a recording: {error.strerror}.{hint}") from None
    except (OSError, ValueError) as error:
        raise AudioError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _binary_file(source: AudioFile, stack: contextlib.ExitStack) -> BinaryIO:
    name = source_name(source)
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source.read(0), bytes):
            raise AudioError(f"{name} is open as text. Open it with mode 'rb'.")
        return source
    if "://" in name and not os.path.exists(source):
        raise AudioError(f"{name} is a URL. Download it, and give the file's path.")
    return stack.enter_context(open(source, "rb"))


def _open(file: BinaryIO, seekable: bool, options: ReadOptions, stack: contextlib.ExitStack) -> Track:
    name = source_name(file)
    reader = Reader(file)
    if not reader.peek(1):
        if isinstance(file, Remainder):
            raise AudioError(
                f"Nothing is left to read in {name}: its position is at its end. Call seek(0) on it first."
            )
        raise AudioError(f"{name} is empty.")
    header = peek_header(reader)
    raw_rate = None if header else options.raw_rate  # Recorders such as arecord write a header unless told not to.
    counted_bytes = 0 if raw_rate else peek_w64_bytes(reader)
    tag_bytes, first_frame = (0, b"") if header or raw_rate else peek_first_frame(reader)
    as_it_is = seekable and not raw_rate and (header is None or counts_all(file, header))
    if seekable:
        file.seek(0)
        reader = Reader(file)
    live = not seekable and options.block_samples < SAMPLE_RATE
    ffmpeg_options = dict(_LIVE_OPTIONS) if live else {}
    if is_aac(first_frame):  # The parser would number the bytes anew, and so hide those that were skipped.
        ffmpeg_options["fflags"] = "+noparse"
    pieces = all_samples(reader, header) if header else reader.pieces()
    if raw_rate:
        ffmpeg_options |= {"sample_rate": str(raw_rate), "ch_layout": "mono"}
        format_name = "s16le"
    elif header and live and (pcm := header.as_raw_pcm()):  # A WAV's first 64 kB are searched for compressed sound.
        ffmpeg_options |= pcm[1]
        format_name = pcm[0]
    else:
        pieces = itertools.chain([header.unbounded], pieces) if header else pieces
        format_name = None
    track = _track(file if as_it_is else Pipe(pieces, name), options.track, format_name, ffmpeg_options)
    stack.callback(track.container.close)
    if header and not as_it_is:  # FFmpeg is given only the samples, so what follows them is still in `reader`.
        rest = Pipe(reader.pieces(), name)
        track = track._replace(bytes_from=lambda _: rest.bytes_from(0), size=lambda: track.ledger.end + rest.size())
    counted_seconds = header.seconds if header else counted_mp3_seconds(first_frame)
    return track._replace(counted_seconds=counted_seconds, counted_bytes=counted_bytes, tag_bytes=tag_bytes)


def open_next_link(track: Track, position: int) -> Track | None:
    """The Ogg stream that is chained on after `position`, if there is one. The caller closes its container."""
    pieces = track.bytes_from(position)
    seen = b""
    for piece in pieces:
        seen = seen[-len(_FIRST_OGG_PAGE) :] + piece
        if (at := seen.find(_FIRST_OGG_PAGE)) >= 0:
            return _track(Pipe(itertools.chain([seen[at:]], pieces), track.container.name), None, "ogg", {})
    return None


def _track(file: BinaryIO | Pipe, number: int | None, format_name: str | None, ffmpeg_options: dict[str, str]) -> Track:
    import av

    container = av.open(
        file, "r", format=format_name, container_options=ffmpeg_options | _OPTIONS, metadata_errors="ignore"
    )
    try:
        stream = _choose(container, number, file.name if isinstance(file, Pipe) else source_name(file))
    except AudioError:
        container.close()
        raise
    formats = frozenset(container.format.name.split(","))
    if isinstance(file, Pipe):
        return Track(container, stream, formats, None, 0.0, file.bytes_from, file.size, Ledger(stream), [])
    return Track(
        container,
        stream,
        formats,
        file,
        0.0,
        functools.partial(_bytes_from, file),
        functools.partial(_size, file),
        Ledger(stream),
        [],
    )


def _bytes_from(file: BinaryIO, position: int) -> Iterator[bytes]:
    file.seek(position)
    return Reader(file).pieces()


def _size(file: BinaryIO) -> int:
    file.seek(0, os.SEEK_END)
    return file.tell()


def streamed_seconds(track: Track) -> float:
    """The length of the longest stream by the header alone, or 0. It moves the file's position.

    Where FFmpeg knows a file's size, it may scale the length down to it. So it is shown the file as a pipe.
    """
    import av

    if track.file is None:
        return (track.container.duration or 0) / 1e6
    try:
        again = _track(Pipe(track.bytes_from(0), ""), None, track.container.format.name.split(",")[0], _LIVE_OPTIONS)
    except (av.FFmpegError, AudioError):
        return 0.0
    with again.container:
        return (again.container.duration or 0) / 1e6


def _choose(container: av.container.InputContainer, track: int | None, name: str) -> av.AudioStream:
    streams = container.streams.audio
    if not streams:
        raise AudioError(f"{name} has no sound track.")
    if track is None:
        flagged = (number for number, s in enumerate(streams) if s.disposition & type(s.disposition).default)
        track = next(flagged, 0)
    if not 0 <= track < len(streams):
        raise AudioError(f"{name} has no sound track {track}. It has: {list_tracks(container)}.")
    if streams[track].codec_context is None:
        raise AudioError(f"FFmpeg has no decoder for sound track {track} of {name}. It has: {list_tracks(container)}.")
    return streams[track]


def list_tracks(container: av.container.InputContainer) -> str:
    """Each sound track's number, with its language and title where it has them."""
    entries = []
    for number, stream in enumerate(container.streams.audio):
        tags = {key.lower(): value for key, value in stream.metadata.items()}
        labels = [tags.get("language", "und"), tags.get("title") or tags.get("name", "")]
        # A file's tags must not break the line, or steer the terminal.
        text = "".join(filter(str.isprintable, ", ".join(label for label in labels if label not in ("", "und"))))
        entries.append(f"{number} ({text[:80]})" if text else str(number))
    return ", ".join(entries)
