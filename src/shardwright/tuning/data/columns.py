"""Which column of a table holds what."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from shardwright.errors import DataError

_NAMEABLE = ("audio", "text", "label", "language", "target", "messages")


def _times(words: str, units: str) -> tuple[str, ...]:
    """The names of a time column, such as start, start_time, starttime and segment_start_s."""
    stems = [lead + word for lead in ("", "segment_", "seg_", "clip_", "audio_", "time_") for word in words.split()]
    stems += [stem + joint + "time" for stem in stems for joint in ("_", "")]
    ends = [joint + unit for unit in units.split() for joint in ("_", "")] if units else [""]
    return tuple(stem + end for stem in stems for end in ends)


# In order of preference, but for the text: two transcripts side by side are the user's to choose from.
_PLAIN = {
    "audio": ("file_name", "audio_filepath", "path", "filename", "file_path", "file", "audio"),
    "text": ("text", "transcription", "sentence", "transcript"),
    "label": ("label",),
    "language": ("language", "locale", "lang"),
    "offset": ("offset",),
    "duration": ("duration",),
    "start": ("start",),
    "end": ("end",),
}
# Columns with these names may instead say where a clip was cut from, so they have roles of their own.
_TIMES = {"start": "start begin onset offset", "end": "end stop", "duration": "duration dur"}
_USUAL = {
    **_PLAIN,
    "language": (
        *_PLAIN["language"],
        *("source_lang", "source_language", "src_lang", "language_code", "lang_code", "spoken_language"),
    ),
    "target_language": ("target_lang", "target_language", "tgt_lang"),
    "task": ("task", "taskname", "task_name"),
    **{f"{role}_s": _times(words, "") + _times(words, "s sec secs seconds") for role, words in _TIMES.items()},
    **{f"{role}_ms": _times(words, "ms msec millis milliseconds") for role, words in _TIMES.items()},
}


def column_key(name: str) -> str:
    """A column's name without its case and spacing: " File Name" is "file_name", and "Start (s)" is "start_s"."""
    return re.sub(r"[\s_()\[\]-]+", "_", name.strip().lower().rstrip(")]"))


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The user's own names for columns. None stands for the usual names; a `language` of "none" for no column.

    Attributes:
        ignore: Columns that play no role, whatever their names.
        plain_text: Each line of a .txt file is a text, even if it looks like JSON or like a row of cells.
    """

    nested: ClassVar[tuple[str, ...]] = ()  # The roles whose values are lists.

    audio: str | None = None
    text: str | None = None
    label: str | None = None
    language: str | None = None
    target: str | None = None
    messages: str | None = None
    ignore: tuple[str, ...] = ()
    plain_text: bool = False

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Columns:
        """The columns that `audio_column` and the like name among `flags`."""
        names: dict[str, Any] = {role: flags.get(f"{role}_column") for role in _NAMEABLE}
        return cls(**names, ignore=tuple(flags.get("ignore_column", ())), plain_text=flags.get("plain_text", False))

    def flags(self) -> dict[str, Any]:
        """The flags from which `from_flags` would make these columns."""
        names = {f"{role}_column": getattr(self, role) for role in _NAMEABLE}
        return names | {"ignore_column": self.ignore, "plain_text": self.plain_text}

    @property
    def named(self) -> list[str]:
        """The keys of the columns that the user has given a role, or taken it from."""
        names = (self.audio, self.text, self.label, self.language, self.target, self.messages, *self.ignore)
        return [column_key(name) for name in names if name is not None]

    @property
    def _usual(self) -> dict[str, tuple[str, ...]]:
        return _USUAL

    def names(self, role: str) -> Sequence[str]:
        """The keys that a column may have to play `role`."""
        own = getattr(self, role, None)
        if own is not None:
            return [column_key(own)]
        taken = self.named
        return [name for name in self._usual[role] if name not in taken]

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
        found: dict[str, int] = {}
        for role in self._usual:
            matches = [name for name in self.names(role) if name in keys]
            if role not in _PLAIN:
                matches = [name for name in matches if keys.index(name) not in found.values()]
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


_OF_TEXT = {
    "messages": ("messages", "conversation"),
    "text": ("text", "sentence", "prompt", "input", "document", "article", "question"),
    "label": ("label", "category", "class", "intent"),
    "target": ("target", "summary", "completion", "response", "output", "answer", "highlights"),
    "tools": ("tools",),
}
_OF_RECORDINGS = ("file_name", "audio_filepath", "audio")
# Beside a text, these are a second part of the model's input, which would be lost.
_SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
_SECOND_TEXTS = (
    *("instruction", "context", "passage"),
    *("text_pair", "sentence1", "sentence2", "question1", "question2", "premise", "hypothesis"),
    *_SYSTEM_PROMPTS,
    *_OF_TEXT["text"],
)


class TextColumns(Columns):
    """The columns of rows without a recording: a chat, or a text with or without a label or a target."""

    nested = ("messages", "tools")

    @property
    def _usual(self) -> dict[str, tuple[str, ...]]:
        return _OF_TEXT

    def recognised(self, cells: Sequence[str]) -> int:
        keys = set(map(column_key, cells))
        return sum(not keys.isdisjoint(self.names(role)) for role in _OF_TEXT)

    def positions(self, header: Sequence[str]) -> dict[str, int]:
        keys = [column_key(name) for name in header]
        unnamed = [key for key in keys if key not in self.named]
        if not self.text and (recordings := [key for key in unnamed if key in _OF_RECORDINGS]):
            raise DataError(
                f"its column {recordings[0]!r} lists recordings, and this model takes text. Give --model a Whisper "
                "model, or --text-column to train on the text alone."
            )
        found = {role: [key for key in keys if key in self.names(role)] for role in _OF_TEXT}
        for role in _OF_TEXT:
            if getattr(self, role, None) is not None and not found[role]:
                raise self._missing(role, header)
        roles = ["messages", "tools"] if found["messages"] and not self.text else ["text", "label", "target"]
        if "text" in roles and (self.label or self.target):  # The one that is named is the one that is meant.
            roles = [role for role in roles if role == "text" or getattr(self, role)]
        for role in roles:
            if len(found[role]) > 1:
                first, second = found[role][:2]
                raise DataError(f"both {first!r} and {second!r} could be the {role}. Choose with --{role}-column.")
        if not found[roles[0]]:
            raise self._missing("text", header)
        if "label" in roles and "target" in roles and found["label"] and found["target"]:
            raise DataError(
                f"{found['label'][0]!r} could be a label and {found['target'][0]!r} a target. Choose one with "
                "--label-column or --target-column."
            )
        lost = set(_SECOND_TEXTS if "text" in roles else _SYSTEM_PROMPTS) - set(found["text"])
        if second_texts := [key for key in unnamed if key in lost]:
            raise DataError(
                f"its column {second_texts[0]!r} looks like part of the input, which is one column. Join them, or "
                f"add --ignore-column {second_texts[0]}."
            )
        return {role: keys.index(found[role][0]) for role in roles if found[role]}

    def _missing(self, role: str, header: Sequence[str]) -> DataError:
        return DataError(str(super()._missing(role, header)).replace(" or --label-column", " or --messages-column"))
