"""The keywords of `Transcript.render`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from shardwright.common.options import option
from shardwright.speech.transcript.cue_limits import CueLimits


class RenderKeywords(TypedDict, total=False):
    """The fields of `RenderOptions`, as keywords."""

    broadcast: bool
    max_line_width: int | None
    max_line_count: int | None
    max_words_per_line: int | None
    highlight_words: bool
    mark_doubts: bool
    speaker_names: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class RenderOptions(CueLimits):
    """How a transcript is written."""

    mark_doubts: bool = option(False, "In md, set the words that the model doubts in italics.")
    speaker_names: Sequence[str] = option(
        (), "Names for the speakers in the order heard, or for the channels.", example=("Ann", "Bob")
    )

    @property
    def need_words(self) -> bool:
        """Whether the result depends on the times or the probabilities of single words."""
        return super().need_words or self.mark_doubts
