"""What transcription returns. Times are in seconds from the start of the recording."""

from __future__ import annotations

import os
from dataclasses import dataclass

from typing_extensions import Unpack

from shardwright.common.files import expand_home, write_whole
from shardwright.errors import OptionError
from shardwright.speech.notice import Notice
from shardwright.speech.transcript import writers
from shardwright.speech.transcript.cue_limits import CueLimits, SubtitleOptions
from shardwright.speech.transcript.segment import Segment, Word

__all__ = ["Segment", "Transcript", "Word"]


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """The result for one recording.

    Attributes:
        text: All of its text.
        segments: The same text in timed pieces, by their starts. Those of different channels may overlap.
        language: The code of the spoken language, given or detected. None if there was no speech and none was given.
        duration: The length of the recording, up to the end of `clip_timestamps` if there are any.
        language_probability: If the language was detected, how likely the model found it.
        notices: What was lost, dropped or doubted, by its start.
    """

    text: str
    segments: tuple[Segment, ...]
    language: str | None
    duration: float
    language_probability: float | None = None
    notices: tuple[Notice, ...] = ()

    def render(self, format: str, **options: Unpack[SubtitleOptions]) -> str:
        """The content of a file, as the command writes it.

        Args:
            format: "txt", "srt", "vtt", "tsv" or "json".
            options: For srt and vtt: `broadcast`, `max_line_width`, `max_line_count`, `max_words_per_line` and
                `highlight_words`, which docs/subtitles.md describes. Without word timestamps, cues that start or end
                inside a segment get estimated times.
        """
        return writers.render(self, format, CueLimits.from_options(options))

    def save(self, path: str | os.PathLike[str], **options: Unpack[SubtitleOptions]) -> None:
        """Write what `render` gives, in the format that the suffix of `path` names, whole or not at all.

        Raises:
            StorageError: The file cannot be written. An earlier one is then left as it was.
        """
        target = expand_home(path)
        format = target.suffix.lower().removeprefix(".")
        if format not in writers.FORMATS:
            raise OptionError(f"{path} must end in one of .{', .'.join(writers.FORMATS)}, which gives its format.")
        write_whole(target, self.render(format, **options))
