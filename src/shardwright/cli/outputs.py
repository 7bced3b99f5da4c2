"""Where `transcribe` puts its results, on standard output or in a folder, and the flags that say so."""

from __future__ import annotations

import os
from collections.abc import Container
from pathlib import Path

from shardwright.cli.flags import COMMON, NAME, ON, PATH, TRUTH, Flag, FlagGroup, Given, flags_of
from shardwright.cli.recordings import InputFile
from shardwright.cli.terminal import emit, is_first_rank, require_stdout, say
from shardwright.common.files import file_identity, make_writable_folder, write_whole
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
    Flag("skip_existing", ON, "Keep the outputs that are there, and make only the others."),
    Flag("live", ON, "Read standard input as it arrives, and print each word once it is final."),
    Flag("verbose", TRUTH),
)

SUBTITLES = FlagGroup("Subtitles", *flags_of(CueLimits, takes_none=True).values(), common=["broadcast"])


class Outputs:
    """Puts transcripts where the flags of `OUTPUT` say, shaped by those of `SUBTITLES`.

    Args:
        output: The given flags of `OUTPUT`.
        subtitles: The given flags of `SUBTITLES`.
        several: Whether there may be more than one recording.
    """

    def __init__(self, output: Given, subtitles: Given, several: bool) -> None:
        folder = output.get("output_dir")
        self.limits = CueLimits(**subtitles)
        self._formats = _formats(output.get("output_format") or ("txt" if folder is None else "all"), subtitles)
        self._several = several
        self._skip_existing = output.get("skip_existing", False)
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
            return
        try:
            make_writable_folder(self._folder)
        except OSError as error:
            raise StorageError(f"Cannot write in {self._folder}: {error.strerror}. Change --output-dir.") from None

    def check(self, recording: InputFile, inputs: Container[tuple[int, int] | None]) -> None:
        """Refuse a recording if one of its outputs is among `inputs`, which are given by their `file_identity`."""
        for path in self._paths(recording).values():
            if os.path.exists(path) and file_identity(path) in inputs:
                raise OutputError(
                    f"The output for {recording.name} would replace {path}, which is an input. Change --output-dir."
                )

    def is_done(self, recording: InputFile) -> bool:
        """Whether --skip-existing leaves nothing to do for a recording."""
        return self._skip_existing and all(map(os.path.isfile, self._paths(recording).values()))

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
            emit(heading + render(transcript, format, self.limits, recording.name))

    def _write(self, recording: InputFile, transcript: Transcript, place: str) -> None:
        done: dict[str, list[Path]] = {"Wrote": [], "Replaced": []}
        try:
            for format, path in self._paths(recording).items():
                existed = os.path.isfile(path)
                if not (existed and self._skip_existing):
                    write_whole(path, render(transcript, format, self.limits, recording.name))
                    done["Replaced" if existed else "Wrote"].append(path)
        except StorageError as error:
            raise OutputError(f"{error} It is the output for {recording.name}.") from None
        finally:
            for verb, paths in done.items():
                if paths:
                    files = ", ".join([str(paths[0]), *(path.suffix for path in paths[1:])])
                    say(f"{verb} {files} for {recording.name}{place}")

    def _paths(self, recording: InputFile) -> dict[str, Path]:
        if self._folder is None:
            return {}
        return {format: self._folder / f"{recording.stem}.{format}" for format in self._formats}


class OutputError(StorageError):
    """One recording's files cannot be written. Unlike a failed standard output, that does not stop the others."""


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
