"""`shardwright align`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli.decoding_flags import RECORDING
from shardwright.cli.flags import COMMON, FlagGroup, Given, with_flags
from shardwright.cli.model_flags import MODEL, engine_memory_advice, load_engine
from shardwright.cli.origin import digest, settings_of
from shardwright.cli.outputs import OUTPUT, SUBTITLES, Outputs
from shardwright.cli.recordings import input_files
from shardwright.cli.terminal import show_notices
from shardwright.common.files import file_identity
from shardwright.common.options import declared
from shardwright.speech.transcript.cue_limits import CueLimits

Audio = Annotated[str, typer.Argument(help="An audio or video file.", show_default=False)]
Text = Annotated[Path, typer.Argument(help="What is said in it: plain text, srt or vtt.", show_default=False)]

_OUTPUT = FlagGroup(
    COMMON,
    OUTPUT.flags["output_dir"],
    replace(OUTPUT.flags["output_format"], help="srt, vtt, tsv, json, md, txt, a list, or all. Default: srt."),
    OUTPUT.flags["overwrite"],
)
_SOUND = FlagGroup(
    "Recording", *(RECORDING.flags[name] for name in ("language", "track", "allow_damage")), common=["language"]
)
_CUES = FlagGroup("Subtitles", *(SUBTITLES.flags[name] for name in declared(CueLimits)), common=["broadcast"])


@with_flags(output=_OUTPUT, subtitles=_CUES, sound=_SOUND, model=MODEL)
def align(audio: Audio, text: Text, *, output: Given, subtitles: Given, sound: Given, model: Given) -> None:
    """Time your own script, lyrics or subtitles to a recording."""
    from shardwright.speech.audio import audio_seconds
    from shardwright.speech.script.reading import read_script

    script = read_script(text)
    settings = settings_of(model, sound) | {"script": digest(script)}
    outputs = Outputs({"output_format": "srt"} | output, subtitles, settings, several=False)
    (recording,) = input_files({audio: Path(Path(audio).name)})
    outputs.check(recording, {file_identity(audio), file_identity(text)})
    outputs.prepare(recording)
    if not Path(audio).is_fifo():  # A file that is no recording is refused before the model loads.
        audio_seconds(audio, track=sound.get("track"))
    with engine_memory_advice():
        transcript = load_engine(model).align(audio, script, **sound)
    outputs.put(recording, transcript)
    show_notices(recording.shown, transcript.notices)
