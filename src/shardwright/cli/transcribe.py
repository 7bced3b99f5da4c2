"""`shardwright transcribe`."""

from __future__ import annotations

from typing import Annotated

import typer

from shardwright.cli.decoding_flags import RECORDING, SEARCH, decoding_options
from shardwright.cli.flags import Given, with_flags
from shardwright.cli.job import Job
from shardwright.cli.live import transcribe_live
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine
from shardwright.cli.origin import settings_of
from shardwright.cli.outputs import OUTPUT, SUBTITLES, Outputs
from shardwright.cli.recordings import STDIN, is_folder
from shardwright.cli.terminal import say
from shardwright.errors import OptionError
from shardwright.speech.transcript.cue_limits import CueLimits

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
    if CueLimits(**subtitles).need_words:
        decoding["word_timestamps"] = True
    several = len(set(audio)) > 1 or is_folder(audio[0])
    job = Job(audio, Outputs(output, subtitles, settings_of(model, decoding), several), decoding)
    if job.has_work:
        with engine_memory_advice():
            job.run(load_engine(model))
    if job.failures:
        if job.total > 1:
            say(f"{job.failures} of {job.total} recordings failed.")
        raise typer.Exit(1)
