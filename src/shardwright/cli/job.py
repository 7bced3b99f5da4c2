"""The work of `transcribe`: its recordings are checked, transcribed or taken up again, and put out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.cli.flags import Given
from shardwright.cli.outputs import OutputError, Outputs
from shardwright.cli.recordings import STDIN, InputFile, find_recordings
from shardwright.cli.terminal import clock, is_first_rank, progress_bar, say, show_notices
from shardwright.cli.unfinished import Unfinished
from shardwright.common.files import file_identity
from shardwright.common.options import declared
from shardwright.errors import AudioError, ShardwrightError, StorageError
from shardwright.speech.options import SpeakerFields, TranscribeOptions

if TYPE_CHECKING:
    from shardwright.speech.engine.engine import SpeechEngine
    from shardwright.speech.engine.recording import Recording
    from shardwright.speech.speakers.diarizer import Diarizer
    from shardwright.speech.transcript.transcript import Segment, Transcript

_LONG_SECONDS = 30  # A shorter recording is one window, and has no progress to save.
_SAVING_SHARE = 0.02  # Of a job's time.


@dataclass(eq=False)
class _Item:
    """A recording to transcribe, with its seconds, or 0 where those cannot be known beforehand."""

    recording: InputFile
    length: float
    known: Unfinished
    diarizer: Diarizer | None = None


class Job:
    """The recordings of one command. One that fails is reported, and the others go on.

    Attributes:
        total: The inputs in all, with those that are skipped or have failed.
        failures: Those that have failed.
    """

    def __init__(self, arguments: Sequence[str], outputs: Outputs, decoding: Given) -> None:
        self._outputs = outputs
        self._decoding = decoding
        self._options = TranscribeOptions(**{name: value for name, value in decoding.items() if name != "language"})
        self._items: list[_Item] = []
        self._begun: dict[_Item, None] = {}  # The long ones that have some progress, and no output yet.
        self._next_save = 0.0
        self._saves = is_first_rank()
        self.failures = 0
        recordings = find_recordings(arguments, self._fail)
        self.total = len(recordings) + self.failures
        self._check(recordings)

    @property
    def has_work(self) -> bool:
        """Whether any recording is left to transcribe."""
        return bool(self._items)

    def _check(self, recordings: Sequence[InputFile]) -> None:
        """Read the headers and look at the outputs first, so that a mistake is reported before a model is fetched."""
        inputs = {file_identity(0 if recording.name == STDIN else recording.name) for recording in recordings}
        # All ranks must start at the same place, and those of other hosts may not see what rank 0 saved.
        one_host = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
        for recording in recordings:
            try:
                if recording.name != STDIN and not os.path.exists(recording.name):
                    self._seconds(recording.name)  # That it is missing is the cause, whatever its outputs are.
                if not self._outputs.check(recording, inputs):
                    continue
                item = _Item(recording, self._seconds(recording.name), self._outputs.unfinished(recording))
                self._outputs.prepare(recording)
                if one_host and item.length > _LONG_SECONDS:
                    item.known.load()
                if item.known.start:
                    self._begun[item] = None
                self._items.append(item)
            except (AudioError, OutputError) as error:
                self._fail(error)
        self._outputs.report_kept(self.total)

    def _seconds(self, name: str) -> float:
        from shardwright.speech.audio import audio_seconds

        if name == STDIN and sys.stdin is None:
            raise AudioError("Cannot read standard input: it is closed.")
        if name == STDIN or (os.path.exists(name) and Path(name).is_fifo()):
            return 0.0  # A pipe can be read only once.
        return audio_seconds(name, track=self._decoding.get("track"))

    def load_speaker_models(self) -> None:
        """Report a speaker model that cannot be had before a far larger model is loaded."""
        self._diarizer()

    def _diarizer(self) -> Diarizer | None:
        from shardwright.speech.engine.diarizing import new_diarizer

        return new_diarizer(self._options) if self._options.diarize else None

    def run(self, engine: SpeechEngine) -> None:
        """Transcribe what is left, and put each result out as it comes. If that is cut short, save the progress."""
        self._engine = engine
        self._bar = progress_bar()
        self._reached = sum(item.known.start for item in self._items)
        total = round(sum(item.length for item in self._items)) or None
        self._task = self._bar.add_task("Transcribing", total=total, completed=round(self._reached), detail="seconds")
        try:
            with self._bar, contextlib.closing(self._transcripts()) as transcripts:
                done = itertools.count(self.total - len(self._items) + 1)
                for item, transcript in zip(self._items, transcripts, strict=True):
                    self._conclude(item, transcript, next(done))
                self._bar.update(self._task, total=round(self._reached), completed=round(self._reached))
        except BaseException:
            self._save()
            if saved := [item for item in self._begun if item.known.is_saved]:
                first = saved[0]
                more = f" and {len(saved) - 1} more" if len(saved) > 1 else ""
                say(
                    f"Stopped at {clock(first.known.whole_seconds)} of {first.recording.shown}{more}. To go on from "
                    f"there, run the command again{self._outputs.advice_to_go_on}."
                )
            raise

    def _transcripts(self) -> Generator[Transcript | None, None, None]:
        """The whole transcript of each item, in order, or None for one that failed."""
        for followed, group in itertools.groupby(self._items, self._needs_own_request):
            if not followed:
                yield from self._begin(list(group))
                continue
            while batch := list(itertools.islice(group, self._engine.batch_size)):
                yield from self._go_on(batch)

    def _needs_own_request(self, item: _Item) -> bool:
        """Whether it is resumed, or has text to save that `transcribe_many` would hold back for its speakers."""
        return item.known.start > 0 or (self._options.diarize and item.length > _LONG_SECONDS)

    def _text_options(self, clips: Sequence[float]) -> Given:
        """The keywords for the text of some clips. Speakers are found in all of a recording, so they are left out."""
        options = {name: value for name, value in self._decoding.items() if name not in declared(SpeakerFields)}
        return options | {"clip_timestamps": clips, "word_timestamps": self._options.word_timestamps}

    def _begin(self, items: Sequence[_Item]) -> Iterator[Transcript | None]:
        return self._engine.transcribe_many(
            [sys.stdin.buffer if item.recording.name == STDIN else item.recording.name for item in items],
            on_error=lambda _, error: self._fail(error),
            on_segment=lambda index, segment: self._add(items[index], segment),
            on_notice=lambda index, notice: items[index].known.note(notice),
            on_progress=lambda index, seconds: self._advance(items[index], seconds),
            **self._decoding,
        )

    def _go_on(self, items: Sequence[_Item]) -> Iterator[Transcript | None]:
        """Each has its own clips, which `transcribe_many` cannot take, and yet they share a batch."""
        from shardwright.speech.engine.recording import Recording
        from shardwright.speech.engine.request import Client

        model = self._engine.model
        client = Client()
        changed: list[None] = []
        with contextlib.ExitStack() as stack:
            requests = {}
            for item in items:
                if start := item.known.start:
                    say(f"Going on from {clock(start)} of {item.recording.shown}, where an earlier run stopped.")
                self._stream(item)
                options = self._text_options(item.known.clips(start))
                if item.known.segments:  # The saved text starts with it already.
                    options.pop("prefix", None)
                language = model.language(options.pop("language"))
                source = item.recording.name
                context = model.context(options)
                item.diarizer = self._diarizer()
                request = Recording(source, context, language, client, lambda: changed.append(None), item.diarizer)
                requests[item] = stack.enter_context(self._engine.submit(request))
            outcomes: dict[_Item, Transcript | AudioError | None] = {}
            for item, request in requests.items():
                while not outcomes.get(item):
                    request.wait(lambda: bool(changed))
                    changed.clear()
                    for each in items:
                        outcomes[each] = outcomes.get(each) or self._follow(each, requests[each])
                if isinstance(outcome := outcomes[item], AudioError):
                    self._fail(outcome)
                    yield None
                else:
                    yield outcome

    def _follow(self, item: _Item, request: Recording) -> Transcript | AudioError | None:
        """Take what is new of a recording that goes on. Once it has ended, return what came of it."""
        hear = functools.partial(self._hear, item)
        progress = request.take()
        try:
            for segment in progress.segments:
                item.known.add(segment, hear)
            for notice in progress.notices:
                item.known.note(notice)
            self._advance(item, progress.seconds)
            rest = request.result() if progress.done else None
            item.known.fill_gaps(hear, progress.done)
            self._stream(item)
            if rest is None:
                return None
            whole = item.known.whole(rest, hear)
            return item.diarizer.label(whole) if item.diarizer else whole
        except AudioError as error:
            request.cancel()
            return error

    def _hear(self, item: _Item, clips: Sequence[float]) -> Transcript:
        """Transcribe a part again. The main run gives the notices of this sound."""
        options = self._text_options(clips)
        (heard,) = self._engine.transcribe_many([item.recording.name], on_notice=lambda *_: None, **options)
        return heard

    def _add(self, item: _Item, segment: Segment) -> None:
        item.known.segments.append(segment)
        self._stream(item)

    def _stream(self, item: _Item) -> None:
        for segment in item.known.take():
            if not self._options.diarize:
                self._outputs.stream(segment)

    def _advance(self, item: _Item, seconds: float) -> None:
        if seconds <= item.known.seconds:
            return
        self._reached += seconds - item.known.seconds
        item.known.seconds = seconds
        if item.length > _LONG_SECONDS:
            self._begun[item] = None
            if time.monotonic() >= self._next_save:
                self._save()
        self._bar.update(self._task, completed=round(self._reached))

    def _save(self) -> None:
        """Save the progress now, since a kill gives no warning, and leave a long while after a slow save."""
        unsaved = [item.known for item in self._begun if self._saves and item.known.unsaved]
        started = time.monotonic()
        try:
            for known in unsaved:
                known.save()
        except StorageError as error:
            self._saves = False
            say(f"Warning: {error} If this job is stopped, its recordings will start again.")
        self._next_save = started + (time.monotonic() - started) / _SAVING_SHARE

    def _conclude(self, item: _Item, transcript: Transcript | None, done: int) -> None:
        place = f" ({done:,} of {self.total:,} recordings)" if self.total > 1 else ""
        self._reached += max(item.length - item.known.seconds, 0)
        self._bar.update(self._task, completed=round(self._reached), detail=f"seconds{place}")
        if is_first_rank():
            try:
                if transcript is not None:
                    self._put(item.recording, transcript, place)
                item.known.discard()
            except OutputError as error:
                self._fail(error)
                self._save()
        self._begun.pop(item, None)
        item.known.segments.clear()
        item.diarizer = None

    def _put(self, recording: InputFile, transcript: Transcript, place: str) -> None:
        show_notices(recording.shown, transcript.notices)
        if not transcript.text:
            say(f"Warning: found no speech in {recording.shown}.")
        self._outputs.put(recording, transcript, place)

    def _fail(self, error: ShardwrightError) -> None:
        self.failures += 1
        say(f"Error: {error}".replace("\n", "\\n"))  # A line break in a file's name must not start another message.
