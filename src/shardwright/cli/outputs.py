"""Where `transcribe` puts its results, on standard output or in a folder, and the flags that say so."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Iterator
from pathlib import Path

from shardwright.cli.flags import COMMON, NAME, ON, PATH, TRUTH, Flag, FlagGroup, Given, flags_of
from shardwright.cli.origin import FileSource, Source, digest, options_that_matter
from shardwright.cli.record import OVERWRITE, Protected, Record, Verdict, hidden_path
from shardwright.cli.recordings import STDIN, InputFile
from shardwright.cli.terminal import emit, is_first_rank, require_stdout, say
from shardwright.cli.unfinished import Unfinished, forget_old_progress, state_folder
from shardwright.common.files import file_identity, make_writable_folder
from shardwright.common.options import flag
from shardwright.common.validation import require_choice
from shardwright.errors import OptionError, StorageError
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.transcript.pieces import one_line
from shardwright.speech.transcript.transcript import Segment, Transcript
from shardwright.speech.transcript.writers import FORMATS, render, text_line

OUTPUT = FlagGroup(
    COMMON,
    Flag("output_dir", PATH, "Write each recording's files in this folder. Default: print.", short="-o"),
    Flag("output_format", NAME, "txt, srt, vtt, tsv, json, a list, or all. Default: txt, or all with -o.", short="-f"),
    Flag("skip_existing", ON, "Keep the outputs that the same recording and options made, and make only the others."),
    OVERWRITE,
    Flag("live", ON, "Read standard input as it arrives, and print each word once it is final."),
    Flag("verbose", TRUTH),
)

SUBTITLES = FlagGroup("Subtitles", *flags_of(CueLimits, takes_none=True).values(), common=["broadcast"])

_VERBS = {Verdict.WRITE: "Wrote", Verdict.REPLACE: "Replaced"}


class Outputs:
    """Puts transcripts where the flags of `OUTPUT` say, shaped by those of `SUBTITLES`.

    Args:
        output: The given flags of `OUTPUT`.
        subtitles: The given flags of `SUBTITLES`.
        settings: What `settings_of` gives for the model and its options.
        several: Whether there may be more than one recording.
    """

    def __init__(self, output: Given, subtitles: Given, settings: Given, several: bool) -> None:
        folder = output.get("output_dir")
        self._limits = CueLimits(**subtitles)
        self._formats = _formats(output.get("output_format") or ("txt" if folder is None else "all"), subtitles)
        self._several = several
        self._skip_existing = output.get("skip_existing", False)
        self._overwrite = output.get("overwrite", False)
        self._settings = settings
        self._cue_settings = settings | options_that_matter(subtitles)
        self._sources: dict[InputFile, Source] = {}
        self._wanted: dict[InputFile, list[str]] = {}
        self._skipped = 0
        self._unknown: list[Path] = []
        # One stream can hold several recordings as txt or json. Anything more goes to files, as in openai-whisper.
        printable = len(self._formats) == 1 and (not several or self._formats[0] in ("txt", "json"))
        self._folder: Path | None = None if folder is None and printable else folder or Path()
        self._streaming = not several and (self._formats == ["txt"] if self._folder is None else output.get("verbose"))
        self._prepare()

    def _prepare(self) -> None:
        if self._folder is None:
            if self._skip_existing:
                raise OptionError("--skip-existing looks for files, but the result is printed. Add --output-dir.")
            require_stdout()
            forget_old_progress()
            return
        try:
            make_writable_folder(self._folder)
        except OSError as error:
            raise StorageError(f"Cannot write in {self._folder}: {error.strerror}. Change --output-dir.") from None

    def check(self, recording: InputFile, inputs: Container[tuple[int, int] | None]) -> bool:
        """Whether a recording has any output left to make. `inputs` are given by their `file_identity`.

        Raises:
            OutputError: One of its outputs would replace an input, or a file that is not ours to replace.
        """
        is_file = recording.name != STDIN and os.path.isfile(recording.name)
        self._sources[recording] = FileSource(recording.name) if is_file else Source()
        if self._folder is None:
            return True
        record = self._record(recording)
        verdicts = {}
        for format in self._formats:
            path = record.path(f".{format}")
            if os.path.exists(path) and file_identity(path) in inputs:
                raise OutputError(
                    f"The output for {recording.name} would replace {path}, which is an input. Change --output-dir."
                )
            try:
                verdicts[format] = record.judge(f".{format}", self._settings_for(format))
            except Protected as error:
                raise OutputError(
                    f"{error} To transcribe {recording.name}, change --output-dir, or add --overwrite."
                ) from None
        self._unknown += [record.path(f".{format}") for format in verdicts if verdicts[format] is Verdict.KEEP]
        self._wanted[recording] = [format for format in verdicts if verdicts[format] in _VERBS]
        if not self._wanted[recording]:
            self._skipped += 1
        return bool(self._wanted[recording])

    def prepare(self, recording: InputFile) -> None:
        """Raise an `OutputError` now, before the work, if one of a recording's files cannot be written."""
        with _blamed_on(recording):
            for format in self._wanted.get(recording, ()):
                self._record(recording).prepare(f".{format}")

    def report_kept(self, total: int) -> None:
        """Say what --skip-existing has kept, once all `total` recordings are checked."""
        if self._skipped:
            say(f"Skipping {self._skipped:,} of {total:,} recordings, whose outputs exist.")
        if self._unknown:
            more = f" and {len(self._unknown) - 1:,} more" if len(self._unknown) > 1 else ""
            say(
                f"Warning: keeping {self._unknown[0]}{more} unchecked. Like outputs from 0.2.0, such files have no "
                "record of the recording and the options that made them. Add --overwrite to make them again."
            )

    def unfinished(self, recording: InputFile) -> Unfinished:
        """A recording's progress, which is saved beside its outputs or, if those are printed, in the user's home."""
        source = self._sources[recording]
        if self._folder is None:
            return Unfinished(state_folder() / f"{digest(source.paths)[:32]}.progress", source, self._settings)
        return Unfinished(hidden_path(self._folder / recording.stem, ".progress"), source, self._settings)

    @property
    def advice_to_go_on(self) -> str:
        """What to add to a command that was stopped, so that it does nothing twice."""
        return ", with --skip-existing" if self._several and self._folder and not self._skip_existing else ""

    def stream(self, segment: Segment) -> None:
        """Print a segment as soon as it is known, if the output allows."""
        if self._streaming and is_first_rank():
            emit(text_line(segment))

    def put(self, recording: InputFile, transcript: Transcript, place: str = "") -> None:
        """Put out whatever `stream` did not. `place` ends the message, to say how far the job is.

        Raises:
            OutputError: One of its files cannot be written.
        """
        if self._folder is not None:
            self._write(recording, transcript, place)
        elif not self._streaming:
            (format,) = self._formats
            heading = f"==> {one_line(recording.name)} <==\n" if self._several and format == "txt" else ""
            emit(heading + render(transcript, format, self._limits, recording.name))

    def _write(self, recording: InputFile, transcript: Transcript, place: str) -> None:
        texts = {
            f".{format}": (render(transcript, format, self._limits, recording.name), self._settings_for(format))
            for format in self._wanted[recording]
        }
        with _blamed_on(recording):
            verdicts, diverted = self._record(recording).write(texts)
        for verdict, verb in _VERBS.items():
            if paths := [path for path in verdicts if verdicts[path] is verdict]:
                files = ", ".join([str(paths[0]), *(path.suffix for path in paths[1:])])
                say(f"{verb} {files} for {recording.name}{place}".replace("\n", "\\n"))
        if diverted:
            raise OutputError(" ".join(diverted))

    def _record(self, recording: InputFile) -> Record:
        assert self._folder is not None
        stem = self._folder / recording.stem
        return Record(stem, self._sources[recording], overwrite=self._overwrite, skip_existing=self._skip_existing)

    def _settings_for(self, format: str) -> Given:
        return self._cue_settings if format in ("srt", "vtt") else self._settings


class OutputError(StorageError):
    """One recording's files cannot be written. Unlike a failed standard output, that does not stop the others."""


@contextlib.contextmanager
def _blamed_on(recording: InputFile) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise OutputError(f"{error} It is for the output of {recording.name}.") from None


def _formats(text: str, subtitles: Given) -> list[str]:
    asked = text.replace(",", " ").split() or [""]
    for name in asked:
        require_choice("--output-format", name, (*FORMATS, "all"))
    shaping = [name for name, value in subtitles.items() if value]
    if shaping and not {"srt", "vtt", "all"} & set(asked):
        raise OptionError(
            f"{flag(shaping[0])} shapes subtitles, but the format is {asked[0]}. Add --output-format srt."
        )
    return [name for name in FORMATS if name in asked or "all" in asked]
