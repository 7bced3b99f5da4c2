"""Which column of a manifest holds what."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.errors import DataError

# In order of preference, but for the text: two transcripts side by side are the user's to choose from.
_USUAL = {
    "audio": ("file_name", "audio_filepath", "path", "filename", "file_path", "file", "audio"),
    "text": ("text", "transcription", "sentence", "transcript"),
    "label": ("label",),
    "language": ("language", "locale", "lang"),
    "offset": ("offset",),
    "duration": ("duration",),
    "start": ("start",),
    "end": ("end",),
}


def column_key(name: str) -> str:
    """A column's name without its case and spacing: " File Name" is "file_name"."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The user's own names for columns. None stands for the usual names; a `language` of "none" for no column."""

    audio: str | None = None
    text: str | None = None
    label: str | None = None
    language: str | None = None

    def names(self, role: str) -> Sequence[str]:
        """The keys that a column may have to play `role`."""
        own = getattr(self, role, None)
        if own is not None:
            return [column_key(own)]
        taken = [column_key(name) for name in dataclasses.astuple(self) if name is not None]
        return [name for name in _USUAL[role] if name not in taken]

    def recognised(self, cells: Sequence[str]) -> int:
        """How many of the audio column and the text or label column these cells name: 2 for a header."""
        keys = set(map(column_key, cells))
        wanted = (self.names("audio"), [*self.names("text"), *self.names("label")])
        return sum(not keys.isdisjoint(names) for names in wanted)

    def positions(self, header: Sequence[str]) -> dict[str, int]:
        """The position in `header` of each role that it has.

        Raises:
            DataError: A column that is needed is missing, or two could be meant.
        """
        keys = [column_key(name) for name in header]
        found = {}
        for role in _USUAL:
            matches = [name for name in self.names(role) if name in keys]
            if matches and keys.count(matches[0]) > 1:
                raise DataError(f"two columns are named {matches[0]!r}. Rename one.")
            if role == "text" and len(matches) > 1:
                raise DataError(
                    f"both {matches[0]!r} and {matches[1]!r} could be the transcript. "
                    f"Choose with --text-column {matches[0]}."
                )
            if matches:
                found[role] = keys.index(matches[0])
            elif role == "language" and self.language == "none":
                continue
            elif role == "audio" or getattr(self, role, None) is not None:
                raise self._missing(role, header)
        if "text" not in found and "label" not in found:
            raise self._missing("text", header)
        return found

    def _missing(self, role: str, header: Sequence[str]) -> DataError:
        have = ", ".join(repr(name[:40]) for name in header[:20])
        return DataError(
            f"no column is named {' or '.join(map(repr, self.names(role)[:3]))}; the columns are {have}. "
            f"Name the right one with --{role}-column" + (" or --label-column." if role == "text" else ".")
        )
