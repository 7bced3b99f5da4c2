"""Recordings of any length to transcripts, with their windows batched together."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import torch

from shardwright.engine.search import Encoded, Search
from shardwright.engine.track import Track
from shardwright.engine.words import add_words
from shardwright.errors import AudioError
from shardwright.speech.audio import SAMPLE_RATE, AudioSource, stream_audio
from shardwright.speech.features import HOP, log_mel
from shardwright.speech.languages import UNSPACED
from shardwright.speech.transcript import Segment, Transcript
from shardwright.speech.windows import ReadAhead, Tape, Window

# Results come in order, so short recordings that finish behind a long one wait. This many batches of them may.
_WAITING_BATCHES = 64


@dataclass(frozen=True, kw_only=True)
class Job:
    """What all the recordings of one call share. In the search's options, `task`, `mode` and `timestamps` are set.

    Attributes:
        prompt: The initial prompt's tokens.
        room: The most tokens of earlier text that a window may read.
        heads: The alignment heads, for word times.
    """

    search: Search
    batch_size: int
    prompt: list[int]
    room: int
    heads: Sequence[tuple[int, int]]
    on_segment: Callable[[int, Segment], None] | None = None
    on_progress: Callable[[int, float], None] | None = None


class Recording:
    """One input: its reader, its open tracks and its segments so far."""

    def __init__(self, job: Job, index: int, source: AudioSource, language: str | None) -> None:
        self.source, self.language = source, language
        self.language_probability: float | None = None
        self.error: AudioError | None = None
        self._job, self._index = job, index
        self._segments: list[Segment] = []
        self._tracks: deque[Track] = deque()
        options, size = job.search.options, 2 * job.search.runtime.shape.audio_positions * HOP
        new_tape = functools.partial(Tape, size=size, gate=options.energy_gate)
        self._reader: ReadAhead
        if options.mode == "chunked":
            self._tape = new_tape(stream_audio(source), at_pauses=True, clips=options.clip_timestamps)
            self._reader = ReadAhead(self._tape.pieces(), job.batch_size)
            self._tapes = (new_tape(iter([p.samples]), at_pauses=False, origin=p.start) for p in self._reader)
        else:
            self._reader = ReadAhead(stream_audio(source), size // SAMPLE_RATE + 2)
            self._tape = new_tape(self._reader, at_pauses=not options.timestamps, clips=options.clip_timestamps)
            self._tapes = (tape for tape in [self._tape])
        self._length: int | None = None

    def ready(self, most: int) -> list[tuple[Track, Window]]:
        """Up to `most` windows that can be decoded now, in order. If there are none, it is finished."""
        if self._length is not None:
            return []
        job, search = self._job, self._job.search
        try:
            ready = [(track, window) for track in self._tracks if (window := track.window())]
            while len(ready) < most and (tape := next(self._tapes, None)):
                self._tracks.append(track := Track(tape, search.vocabulary, search.options, job.prompt, job.room))
                ready += [(track, window)] if (window := track.window()) else []
            self._collect()
        except AudioError as error:
            self.error, ready = error, []
        if not ready:
            self.close()
        return ready[:most]

    def _collect(self) -> None:
        """Take the segments that no open track comes before."""
        while self._tracks:
            track = self._tracks[0]
            for segment in track.segments:
                self._segments.append(dataclasses.replace(self._spaced(segment), id=len(self._segments)))
                if self._job.on_segment:
                    self._job.on_segment(self._index, self._segments[-1])
            track.segments.clear()
            if self._job.on_progress:
                self._job.on_progress(self._index, track.seek / SAMPLE_RATE)
            if track.window():
                return
            self._tracks.popleft()

    def _spaced(self, segment: Segment) -> Segment:
        """Many tuned models start a window's text with no space, which would join it to the word before."""
        if not self._segments or (last := self._segments[-1]).seek == segment.seek:
            return segment
        unspaced = self.language in UNSPACED and self._job.search.options.task != "translate"
        if unspaced or last.text[-1].isspace() or segment.text[0].isspace():
            return segment
        words = segment.words
        if words:
            words = (dataclasses.replace(words[0], word=" " + words[0].word), *words[1:])
        return dataclasses.replace(segment, text=" " + segment.text, words=words)

    def close(self) -> None:
        """Stop reading, and let go of the audio."""
        if self._length is None:
            self._reader.close()
            self._length = self._tape.length
            del self._tape, self._tapes, self._tracks
            if self.error is None:
                del self.source  # It may be a large array, and its turn may be far off.

    def transcript(self) -> Transcript:
        """The result, once it is finished."""
        return Transcript(
            text="".join(segment.text for segment in self._segments).strip(),
            segments=tuple(self._segments),
            language=self.language,
            language_probability=self.language_probability,
            duration=(self._length or 0) / SAMPLE_RATE,
        )


def transcribe_all(job: Job, inputs: Iterator[tuple[AudioSource, str | None]]) -> Generator[Recording, None, None]:
    """Yield each input's recording, in order, when it is finished or has failed."""
    unopened = (Recording(job, index, *item) for index, item in enumerate(inputs))
    waiting: deque[Recording] = deque()

    def open_up_to(count: int) -> None:
        while len(waiting) < min(count, _WAITING_BATCHES * job.batch_size) and (recording := next(unopened, None)):
            waiting.append(recording)

    try:
        open_up_to(job.batch_size)
        while waiting:
            if not waiting[0].ready(1):
                yield waiting.popleft()
                open_up_to(1)
                continue
            batch: list[tuple[Recording, Track, Window]] = []
            used = 0
            while len(batch) < job.batch_size and used < len(waiting):
                batch += [(waiting[used], *item) for item in waiting[used].ready(job.batch_size - len(batch))]
                used += 1
                open_up_to(used + job.batch_size - len(batch))
            open_up_to(2 * used)  # The next batch's files are read while the model works on this one.
            _decode(job, batch)
    finally:
        for recording in waiting:
            recording.close()


@torch.inference_mode()
def _decode(job: Job, batch: list[tuple[Recording, Track, Window]]) -> None:
    search = job.search
    runtime, vocabulary, options = search.runtime, search.vocabulary, search.options
    size = (runtime.shape.mel_bins, 2 * runtime.shape.audio_positions)
    waveforms = (torch.from_numpy(window.samples).to(runtime.encoder_device) for *_, window in batch)
    encoded = Encoded(runtime, torch.stack([log_mel(waveform, *size) for waveform in waveforms]))

    found = search.fill_languages(encoded, [recording.language for recording, *_ in batch])
    for (recording, *_), language in zip(batch, found, strict=True):
        if recording.language is None:  # Its first window speaks for all its pieces.
            recording.language, recording.language_probability = language
    languages, task = [str(recording.language) for recording, *_ in batch], str(options.task)
    prompts = [
        vocabulary.prompt(language, task, bool(options.timestamps), track.context())
        for language, (_, track, _) in zip(languages, batch, strict=True)
    ]
    owed = [token for _, track, _ in batch if (token := track.owed()) is not None]
    results = search.decode(encoded, prompts, [window.start for *_, window in batch], owed)

    def time_words(row: int, segments: list[Segment], last_speech: float) -> list[Segment]:
        span = batch[row][2].start / SAMPLE_RATE, batch[row][2].end / SAMPLE_RATE
        decoding, positions = encoded.select([row]), runtime.shape.text_positions
        return add_words(segments, decoding, vocabulary, job.heads, positions, languages[row], task, span, last_speech)

    for row, ((_, track, _), result) in enumerate(zip(batch, results, strict=True)):
        if search.is_silence(result):
            track.skip()
        else:
            track.accept(result, functools.partial(time_words, row))
