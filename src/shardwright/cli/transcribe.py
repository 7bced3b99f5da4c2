"""`shardwright transcribe`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardwright.cli.decoding_flags import RECORDING, SEARCH, decoding_options
from shardwright.cli.flags import Given, with_flags
from shardwright.cli.live import transcribe_live
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine
from shardwright.cli.outputs import OUTPUT, SUBTITLES, OutputError, Outputs
from shardwright.cli.recordings import STDIN, InputFile, find_recordings, is_folder
from shardwright.cli.terminal import is_first_rank, progress_bar, say
from shardwright.common.files import file_identity
from shardwright.errors import AudioError, OptionError, ShardwrightError

if TYPE_CHECKING:
    from shardwright.speech.engine.whisper import WhisperEngine
    from shardwright.speech.transcript.transcript import Transcript

Audio = Annotated[
    list[str] | None,
    typer.Argument(help="Audio or video files, or folders of them. - is standard input.", show_default=False),
]


@with_flags(output=OUTPUT, subtitles=SUBTITLES, recording=RECORDING, model=MODEL, search=SEARCH)
def transcribe(
    audio: Audio = None, *, output: Given, subtitles: Given, recording: Given, model: Given, search: Given
) -> None:
    """Turn recordings into text or subtitles."""
    decoding = decoding_options(recording | search)
    if output.pop("live", False):
        with engine_memory_advice():
            return transcribe_live(audio or [STDIN], output | subtitles, decoding, model)
    if not audio:
        raise typer.BadParameter("Name a recording or a folder, or pass --live.", param_hint="AUDIO")
    if "sample_rate" in decoding:
        raise OptionError("--sample-rate describes raw samples, which only --live reads. A file states its own rate.")
    outputs = Outputs(output, subtitles, several=len(set(audio)) > 1 or is_folder(audio[0]))
    if outputs.limits.need_words:
        decoding["word_timestamps"] = True
    job = _Job(audio, outputs, decoding)
    if job.lengths:
        with engine_memory_advice():
            job.run(load_engine(model))
    if job.failures:
        if job.total > 1:
            say(f"{job.failures} of {job.total} recordings failed.")
        raise typer.Exit(1)


class _Job:
    """The recordings of one command. One that fails is reported, and the others go on.

    Attributes:
        lengths: The recordings to transcribe, with their seconds, or 0 where those cannot be known beforehand.
        total: The inputs in all, with those that are skipped or have failed.
        failures: Those that have failed.
    """

    def __init__(self, arguments: Sequence[str], outputs: Outputs, decoding: Given) -> None:
        self._outputs = outputs
        self._decoding = decoding
        self.lengths: dict[InputFile, float] = {}
        self.failures = 0
        recordings = find_recordings(arguments, self._fail)
        self.total = len(recordings) + self.failures
        self._check(recordings)

    def _check(self, recordings: Sequence[InputFile]) -> None:
        """Read the headers first, so that a mistyped name is reported before a model is fetched."""
        inputs = {file_identity(0 if recording.name == STDIN else recording.name) for recording in recordings}
        skipped = 0
        for recording in recordings:
            try:
                self._outputs.check(recording, inputs)
                if self._outputs.is_done(recording):
                    skipped += 1
                else:
                    self.lengths[recording] = self._seconds(recording.name)
            except (AudioError, OutputError) as error:
                self._fail(error)
        if skipped:
            say(f"Skipping {skipped:,} of {self.total:,} recordings, whose outputs exist.")

    def _seconds(self, name: str) -> float:
        from shardwright.speech.audio import audio_seconds

        if name == STDIN and sys.stdin is None:
            raise AudioError("Cannot read standard input: it is closed.")
        if name == STDIN or (os.path.exists(name) and Path(name).is_fifo()):
            return 0.0  # A pipe can be read only once.
        return audio_seconds(name, track=self._decoding.get("track"))

    def run(self, engine: WhisperEngine) -> None:
        """Transcribe what `lengths` holds, and put each result out as it comes."""
        reached = [0.0] * len(self.lengths)
        progress = progress_bar()
        task = progress.add_task("Transcribing", total=round(sum(self.lengths.values())) or None, detail="seconds")

        def advance(index: int, seconds: float) -> None:
            progress.advance(task, max(seconds - reached[index], 0))
            reached[index] = max(seconds, reached[index])

        transcripts = engine.transcribe_many(
            [sys.stdin.buffer if recording.name == STDIN else recording.name for recording in self.lengths],
            on_error=lambda _, error: self._fail(error),
            on_segment=lambda _, segment: self._outputs.stream(segment),
            on_progress=advance,
            **self._decoding,
        )
        with progress:
            for index, (recording, transcript) in enumerate(zip(self.lengths, transcripts, strict=True)):
                done = self.total - len(self.lengths) + index + 1
                place = f" ({done:,} of {self.total:,} recordings)" if self.total > 1 else ""
                advance(index, self.lengths[recording])
                progress.update(task, detail=f"seconds{place}")
                if transcript is not None and is_first_rank():
                    self._put(recording, transcript, place)
            progress.update(task, total=round(sum(reached)), completed=round(sum(reached)))

    def _put(self, recording: InputFile, transcript: Transcript, place: str) -> None:
        if not transcript.text:
            say(f"Warning: found no speech in {recording.name}.")
        try:
            self._outputs.put(recording, transcript, place)
        except OutputError as error:
            self._fail(error)

    def _fail(self, error: ShardwrightError) -> None:
        self.failures += 1
        say(f"Error: {error}")
