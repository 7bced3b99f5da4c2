"""What transcription returns. Times are in seconds from the start of the recording."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass

from typing_extensions import Unpack

from shardwright.common.files import expand_home, write_whole
from shardwright.common.validation import from_keywords
from shardwright.errors import OptionError
from shardwright.speech.notice import Notice
from shardwright.speech.transcript import reader, writers
from shardwright.speech.transcript.render_options import RenderKeywords, RenderOptions
from shardwright.speech.transcript.segment import Segment, Turn, Word

__all__ = ["Segment", "Transcript", "Turn", "Word"]

logger = logging.getLogger(__name__)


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
        turns: Who speaks when, by their starts, if speakers were asked for.
    """

    text: str
    segments: tuple[Segment, ...]
    language: str | None
    duration: float
    language_probability: float | None = None
    notices: tuple[Notice, ...] = ()
    turns: tuple[Turn, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Transcript:
        """Read the json of any release, with the corrections that a person has made in it.

        Raises:
            DataError: The file cannot be read, or is not a transcript. The message names the place.
        """
        return cls(**reader.read(expand_home(path)).fields)

    def render(self, format: str, **options: Unpack[RenderKeywords]) -> str:
        """The content of a file, as the command writes it.

        Args:
            format: "txt", "srt", "vtt", "tsv", "json", "md" or "rttm".
            options: `speaker_names`; for md, `mark_doubts`; and for srt and vtt, `broadcast`, `max_line_width`,
                `max_line_count`, `max_words_per_line` and `highlight_words`. docs/speech/subtitles.md describes them.
                Without word timestamps, cues that start or end inside a segment get estimated times.
        """
        return writers.render(self, format, from_keywords(RenderOptions, options), warn=logger.warning)

    def save(self, path: str | os.PathLike[str], **options: Unpack[RenderKeywords]) -> None:
        """Write what `render` gives, in the format that the suffix of `path` names, whole or not at all.

        Raises:
            StorageError: The file cannot be written. An earlier one is then left as it was.
        """
        target = expand_home(path)
        format = target.suffix.lower().removeprefix(".")
        if format not in writers.FORMATS:
            raise OptionError(f"{path} must end in one of .{', .'.join(writers.FORMATS)}, which gives its format.")
        recording = target.name if format == "rttm" else None  # Its lines must name one.
        write_whole(
            target, writers.render(self, format, from_keywords(RenderOptions, options), recording, logger.warning)
        )
