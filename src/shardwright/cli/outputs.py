"""Where the commands put their transcripts, on standard output or in a folder, and the flags that say so."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

from shardwright.cli.flags import COMMON, NAME, ON, PATH, TRUTH, Flag, FlagGroup, Given, Kind, flags_of
from shardwright.cli.origin import FileSource, Source, digest, options_that_matter
from shardwright.cli.record import OVERWRITE, Action, Protected, Record, hidden_path
from shardwright.cli.recordings import STDIN, InputFile
from shardwright.cli.terminal import emit, is_first_rank, require_stdout, say
from shardwright.cli.unfinished import Unfinished, forget_old_progress, state_folder
from shardwright.common.files import file_identity, make_writable_folder
from shardwright.common.options import declared, flag
from shardwright.common.validation import require_choice
from shardwright.errors import OptionError, StorageError
from shardwright.speech.transcript.cue_limits import CueLimits
from shardwright.speech.transcript.pieces import one_line
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.speech.transcript.transcript import Segment, Transcript
from shardwright.speech.transcript.writers import FORMATS, render, text_line

OUTPUT = FlagGroup(
    COMMON,
    Flag("output_dir", PATH, "Write each recording's files in this folder. Default: print.", short="-o"),
    Flag("output_format", NAME, f"{', '.join(FORMATS)}, a list, or all. Default: txt, or all with -o.", short="-f"),
    Flag("skip_existing", ON, "Keep the outputs that the same recording and options made, and make only the others."),
    OVERWRITE,
    Flag("live", ON, "Read standard input as it arrives, and print each word once it is final."),
    Flag("verbose", TRUTH),
)

_NAMES = Kind("NAME,...", "names with commas between them", lambda text: [name.strip() for name in text.split(",")])
SUBTITLES = FlagGroup(
    "Subtitles and text",
    *flags_of(RenderOptions, takes_none=True, speaker_names=_NAMES).values(),
    common=["broadcast", "speaker_names"],
)

WHISPERS_FORMATS = ("txt", "srt", "vtt", "tsv", "json")
# The formats that each flag shapes, unless that is all of them.
_SHAPES = dict.fromkeys(declared(CueLimits), ("srt", "vtt")) | {"mark_doubts": ("md",)}

_VERBS = {Action.WRITE: "Wrote", Action.REPLACE: "Replaced"}


class Outputs:
    """Puts transcripts where the flags of `OUTPUT` say, shaped by those of `SUBTITLES`.

    Args:
        output: The given flags of `OUTPUT`.
        subtitles: The given flags of `SUBTITLES`.
        settings: What `settings_of` gives for the model and its options.
        several: Whether there may be more than one recording.
        everything: The formats that "all" stands for.
    """

    def __init__(
        self,
        output: Given,
        subtitles: Given,
        settings: Given,
        several: bool,
        everything: Sequence[str] = WHISPERS_FORMATS,
    ) -> None:
        folder = output.get("output_dir")
        self._options = RenderOptions(**subtitles)
        self._formats = output_formats(output, subtitles, everything)
        self._several = several
        self._skip_existing = output.get("skip_existing", False)
        self._overwrite = output.get("overwrite", False)
        self._settings = settings
        self._shaping = options_that_matter(subtitles)
        self._sources: dict[InputFile, Source] = {}
        self._wanted: dict[InputFile, list[str]] = {}
        self._skipped = 0
        self._unknown: list[Path] = []
        # One stream can hold several recordings as txt or json. Anything more goes to files, as in openai-whisper.
        printable = len(self._formats) == 1 and (not several or self._formats[0] in ("txt", "json"))
        self._folder: Path | None = None if folder is None and printable else folder or Path()
        self._streaming = not several and (self._formats == ["txt"] if self._folder is None else output.get("verbose"))
        self._streamed = False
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

    def check(self, recording: InputFile, inputs: Container[tuple[int, int] | None], parent: str | None = None) -> bool:
        """Whether a recording has any output left to make.

        `inputs` are given by their `file_identity`, and `parent` is as in `Source`.

        Raises:
            OutputError: One of its outputs would replace an input, or a file that is not ours to replace.
        """
        is_file = recording.name != STDIN and os.path.isfile(recording.name)
        self._sources[recording] = FileSource(recording.name) if is_file else Source()
        self._sources[recording].parent = parent
        if self._folder is None:
            return True
        record = self._record(recording)
        actions = {}
        for format in self._formats:
            path = record.path(f".{format}")
            if os.path.exists(path) and file_identity(path) in inputs:
                raise OutputError(
                    f"The output for {recording.name} would replace {path}, which is an input. Change --output-dir."
                )
            try:
                actions[format] = record.judge(f".{format}", self._settings_for(format))
            except Protected as error:
                raise OutputError(f"{error} For {recording.name}, change --output-dir, or add --overwrite.") from None
        self._unknown += [record.path(f".{format}") for format in actions if actions[format] is Action.KEEP]
        self._wanted[recording] = [format for format in actions if actions[format] in _VERBS]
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
        if self._streaming and is_first_rank() and not self._options.speaker_names:
            self._streamed = True
            emit(text_line(segment))

    def put(self, recording: InputFile, transcript: Transcript, place: str = "", file: str | None = None) -> None:
        """Put out whatever `stream` did not.

        `place` ends the message, to say how far the job is. `file` names the sound, if that is not the input.

        Raises:
            OutputError: One of its files cannot be written.
        """
        warnings: list[str] = []

        def content(format: str) -> str:
            return render(transcript, format, self._options, file or recording.name, warnings.append)

        texts = {format: content(format) for format in self._wanted.get(recording, self._formats)}
        for warning in dict.fromkeys(warnings):
            say(f"Warning: {recording.shown}: {warning}")
        if self._streaming and not self._streamed:
            emit(content("txt"))
        if self._folder is not None:
            self._write(recording, texts, place)
        elif not self._streaming:
            (format,) = self._formats
            heading = f"==> {one_line(recording.name)} <==\n" if self._several and format == "txt" else ""
            emit(heading + texts[format])

    def _write(self, recording: InputFile, contents: Mapping[str, str], place: str) -> None:
        texts = {f".{format}": (content, self._settings_for(format)) for format, content in contents.items()}
        with _blamed_on(recording):
            actions, diverted = self._record(recording).write(texts)
        for action, verb in _VERBS.items():
            if paths := [path for path in actions if actions[path] is action]:
                files = ", ".join([str(paths[0]), *(path.suffix for path in paths[1:])])
                say(f"{verb} {files} for {recording.name}{place}".replace("\n", "\\n"))
        if diverted:
            raise OutputError(" ".join(diverted))

    def _record(self, recording: InputFile) -> Record:
        assert self._folder is not None
        stem = self._folder / recording.stem
        return Record(stem, self._sources[recording], overwrite=self._overwrite, skip_existing=self._skip_existing)

    def _settings_for(self, format: str) -> Given:
        shaping = {name: value for name, value in self._shaping.items() if format in _SHAPES.get(name, FORMATS)}
        return self._settings | shaping


class OutputError(StorageError):
    """One recording's files cannot be written. Unlike a failed standard output, that does not stop the others."""


@contextlib.contextmanager
def _blamed_on(recording: InputFile) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise OutputError(f"{error} It is for the output of {recording.name}.") from None


def output_formats(output: Given, subtitles: Given, everything: Sequence[str] = WHISPERS_FORMATS) -> list[str]:
    """The formats that the flags of `OUTPUT` ask for. A flag of `SUBTITLES` that shapes none of them is refused."""
    text = output.get("output_format") or ("txt" if output.get("output_dir") is None else "all")
    asked = text.replace(",", " ").split() or [""]
    for name in asked:
        require_choice("--output-format", name, (*FORMATS, "all"))
    formats = [name for name in FORMATS if name in asked or ("all" in asked and name in everything)]
    for name, shaped in _SHAPES.items():
        if subtitles.get(name) and not set(shaped) & set(formats):
            raise OptionError(
                f"{flag(name)} shapes {' and '.join(shaped)}, but the format is {', '.join(formats)}. "
                f"Add --output-format {shaped[0]}."
            )
    return formats
