"""What a transcript says of the sound that is not plainly in its text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Notice:
    """A part of a recording that was lost, dropped or doubted.

    Attributes:
        kind: "lost" is sound that could not be read. "dropped" was heard, and what the model wrote for it was left
            out. "doubted" is in the transcript as well as it could be, and is worth a look.
        start: When the part starts, in seconds.
        end: When it ends.
        message: What happened, as a sentence.
        channel: The channel that it concerns, from 0, if the channels were split.
    """

    kind: Literal["lost", "dropped", "doubted"]
    start: float
    end: float
    message: str
    channel: int | None = None


def excerpt(text: str, longest: int = 80) -> str:
    """The start of `text` on one line, for a message to quote."""
    line = " ".join(text.split())
    return line if len(line) <= longest else f"{line[:longest]}…"
