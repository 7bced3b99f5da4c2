"""`shardwright transcribe`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from shardwright.cli.decoding_flags import RECORDING, SEARCH, SPEAKERS, decoding_options
from shardwright.cli.flags import Given, with_flags
from shardwright.cli.job import Job
from shardwright.cli.live import transcribe_live
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine
from shardwright.cli.origin import settings_of
from shardwright.cli.outputs import OUTPUT, SUBTITLES, WHISPERS_FORMATS, Outputs, output_formats
from shardwright.cli.recordings import STDIN, is_folder
from shardwright.cli.terminal import say
from shardwright.errors import OptionError
from shardwright.speech.transcript.render_options import RenderOptions
from shardwright.speech.transcript.writers import FORMATS

Audio = Annotated[
    list[str] | None,
    typer.Argument(help="Audio or video files, or folders of them. - is standard input.", show_default=False),
]


@with_flags(output=OUTPUT, subtitles=SUBTITLES, recording=RECORDING, speakers=SPEAKERS, model=MODEL, search=SEARCH)
def transcribe(
    audio: Audio = None,
    *,
    output: Given,
    subtitles: Given,
    recording: Given,
    speakers: Given,
    model: Given,
    search: Given,
) -> None:
    """Turn recordings into text or subtitles."""
    decoding = decoding_options(recording | speakers | search)
    if output.pop("live", False):
        with engine_memory_advice():
            return transcribe_live(audio or [STDIN], output | subtitles, decoding, model)
    if not audio:
        raise typer.BadParameter("Name a recording or a folder, or pass --live.", param_hint="AUDIO")
    if "sample_rate" in decoding:
        raise OptionError("--sample-rate describes raw samples, which only --live reads. A file states its own rate.")
    if RenderOptions(**subtitles).need_words:
        decoding["word_timestamps"] = True
    several = len(set(audio)) > 1 or is_folder(audio[0])
    everything = FORMATS if decoding.get("diarize") else WHISPERS_FORMATS
    _require_labels(output_formats(output, subtitles, everything), subtitles, decoding)
    job = Job(audio, Outputs(output, subtitles, settings_of(model, decoding), several, everything), decoding)
    if job.has_work:
        with engine_memory_advice():
            job.load_speaker_models()
            job.run(load_engine(model))
    if job.failures:
        if job.total > 1:
            say(f"{job.failures} of {job.total} recordings failed.")
        raise typer.Exit(1)


def _require_labels(formats: Sequence[str], subtitles: Given, decoding: Given) -> None:
    if decoding.get("diarize") or decoding.get("channels") == "split":
        return
    if "rttm" in formats or subtitles.get("speaker_names"):
        asked = "rttm" if "rttm" in formats else "--speaker-names"
        raise OptionError(f"{asked} needs to know who speaks. Add --diarize, or --channels split.")
