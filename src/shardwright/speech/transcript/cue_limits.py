"""The options that shape subtitles."""

from __future__ import annotations

from dataclasses import dataclass

from shardwright.common.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class CueLimits:
    """How srt and vtt cues are laid out. With no limit, a cue is one segment on one line."""

    broadcast: bool = option(False, "Keep broadcasters' limits, and break at sentences and clauses.")
    max_line_width: int | None = option(None, "The most characters on a line.", low=1)
    max_line_count: int | None = option(
        None, "The most lines in a cue. With a line width, a cue may span segments.", low=1
    )
    max_words_per_line: int | None = option(
        None, "The most words on a line. Without a line count, each line is a cue.", low=1
    )
    highlight_words: bool = option(False, "Underline each word as it is spoken.")

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def need_words(self) -> bool:
        """Whether cues start or end inside segments, and so are only exact with word timestamps."""
        return bool(self.broadcast or self.max_line_count or self.max_words_per_line or self.highlight_words)
