"""`shardwright render`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli.flags import COMMON, FlagGroup, Given, with_flags
from shardwright.cli.origin import Source
from shardwright.cli.outputs import OUTPUT, SUBTITLES, OutputError, Outputs
from shardwright.cli.record import Record
from shardwright.cli.recordings import input_files
from shardwright.cli.terminal import say
from shardwright.common.files import file_identity
from shardwright.errors import DataError, OptionError
from shardwright.speech.transcript import reader
from shardwright.speech.transcript.transcript import Transcript

Transcripts = Annotated[list[str], typer.Argument(help="The json files that transcribe wrote.", show_default=False)]

_OUTPUT = FlagGroup(COMMON, *(OUTPUT.flags[name] for name in ("output_dir", "output_format", "overwrite")))
_ALL = ("txt", "srt", "vtt", "tsv", "md")


@with_flags(output=_OUTPUT, subtitles=SUBTITLES)
def render(transcripts: Transcripts, *, output: Given, subtitles: Given) -> None:
    """Write a transcript's json, with your corrections, in any format. No model is loaded."""
    files = input_files({name: Path(Path(name).name) for name in transcripts})
    outputs = Outputs(output, subtitles, {}, len(files) > 1, _ALL)
    identities = {file_identity(file.name) for file in files}
    failed = False
    for file in files:
        path = Path(file.name)
        try:
            stored = reader.read(path)
            # What transcribe wrote for the same recording is out of date now, and is ours to replace.
            recording = Record(path.parent / path.stem, Source()).made_from(path.suffix)
            outputs.check(file, identities, parent=recording)
            outputs.put(file, Transcript(**stored.fields), file=stored.recording)
        except (DataError, OutputError, OptionError) as error:
            failed = True
            name = f"{file.name}: " if isinstance(error, OptionError) else ""
            say(f"Error: {name}{error}".replace("\n", "\\n"))
    if failed:
        raise typer.Exit(1)
