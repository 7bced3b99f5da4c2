"""The options that shape subtitles."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TypedDict

from shardwright.common.validation import require_choice, require_count
from shardwright.errors import OptionError


class SubtitleOptions(TypedDict, total=False):
    """The fields of `CueLimits`, as keywords."""

    broadcast: bool
    max_line_width: int | None
    max_line_count: int | None
    max_words_per_line: int | None
    highlight_words: bool


@dataclass(frozen=True, kw_only=True)
class CueLimits:
    """How srt and vtt cues are laid out. With no limit, a cue is one segment on one line.

    Attributes:
        broadcast: Keep broadcasters' usual limits, and break where the sense does. A width or a count comes first.
        max_line_width: Characters on a line. A longer word of a script with spaces has a line to itself.
        max_line_count: Lines in a cue. With a width too, cues are filled across segments.
        max_words_per_line: Words on a line. Without a count, each line is a cue.
        highlight_words: Repeat each cue word by word, underlining the one being spoken.
    """

    broadcast: bool = False
    max_line_width: int | None = None
    max_line_count: int | None = None
    max_words_per_line: int | None = None
    highlight_words: bool = False

    def __post_init__(self) -> None:
        for name in ("broadcast", "highlight_words"):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("max_line_width", "max_line_count", "max_words_per_line"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    @classmethod
    def from_options(cls, options: SubtitleOptions) -> CueLimits:
        """The limits for a caller's keywords, which may be misspelled."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                raise OptionError(f"There is no subtitle option {name!r}. The options are {', '.join(known)}.")
        return cls(**options)

    @property
    def need_words(self) -> bool:
        """Whether cues start or end inside segments, and so are only exact with word timestamps."""
        return bool(self.broadcast or self.max_line_count or self.max_words_per_line or self.highlight_words)
