"""Which column of a table holds what."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from shardwright.errors import DataError

_NAMEABLE = ("audio", "text", "label", "language", "target", "messages", "pair", "score")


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

    nested: ClassVar[bool] = False  # Whether a cell may be a list or an object.
    _usual: ClassVar[dict[str, tuple[str, ...]]] = _USUAL
    _other_remedies: ClassVar[dict[str, str]] = {
        "audio": " or, if the rows have no recordings, give --model a text model",
        "text": " or --label-column",
    }

    audio: str | None = None
    text: str | None = None
    label: str | None = None
    language: str | None = None
    target: str | None = None
    messages: str | None = None
    pair: str | None = None
    score: str | None = None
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
        names = (*(getattr(self, role) for role in _NAMEABLE), *self.ignore)
        return [column_key(name) for name in names if name is not None]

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
            f"Name the right one with --{role}-column{self._other_remedies.get(role, '')}."
        )


_OF_TEXT = {
    "messages": ("messages", "conversation", "conversations"),
    "text": ("text", "sentence", "prompt", "input", "document", "article", "question"),
    "pair": (),
    "label": ("label", "category", "class", "intent", "labels"),
    "score": ("score", "scores", "similarity", "similarity_score", "relatedness_score"),
    "target": ("target", "summary", "completion", "response", "output", "answer", "highlights"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools",),
}
# These are what is learned only if no other column is.
LAST_RESORTS = ("labels", *_OF_TEXT["score"])
# The name of a first text, and those of a second one beside it.
_PAIRS = {
    "instruction": ("input", "context"),
    "premise": ("hypothesis",),
    "question": ("sentence", "passage", "context"),
    "query": ("passage", "document"),
    "text": ("text_pair",),
    **{
        stem + one: (stem + two,)
        for stem in ("sentence", "question", "text")
        for one, two in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    },
}
_OF_RECORDINGS = ("file_name", "audio_filepath", "audio")
# Beside a text, these are a further part of the model's input, which would be lost.
_INPUTS = {*_PAIRS, *itertools.chain(*_PAIRS.values()), *_OF_TEXT["text"], *_OF_TEXT["system"]} - {"query"}


class TextColumns(Columns):
    """The columns of rows without a recording: a chat, or one or two texts with or without what to learn of them.

    Beside those in `_OF_TEXT`, the role `instruction` marks a text as Alpaca's, and each column of labels or scores has
    a role of its own, such as `label:topic` or `score:stars`.
    """

    nested = True
    _usual = _OF_TEXT
    _other_remedies: ClassVar[dict[str, str]] = {"text": " or --messages-column"}

    @property
    def named(self) -> list[str]:
        return [*super().named, *_listed(self.label), *_listed(self.score)]

    def recognised(self, cells: Sequence[str]) -> int:
        keys = set(map(column_key, cells))
        return sum(map(bool, self._candidates(list(keys)).values())) - len(keys & {"system", "history"})

    def positions(self, header: Sequence[str]) -> dict[str, int]:
        keys = [column_key(name) for name in header]
        unnamed = [key for key in keys if key not in self.named]
        if not self.text and (recordings := [key for key in unnamed if key in _OF_RECORDINGS]):
            raise DataError(
                f"its column {recordings[0]!r} lists recordings, and this model takes text. Give --model a speech "
                "model, or --text-column to train on the text alone."
            )
        found = self._candidates(keys)
        for role in _OF_TEXT:
            if getattr(self, role, None) is not None and not found[role]:
                raise self._missing(role, header)
        is_instruction = found["text"] == ["instruction"] and not self.text
        if found["messages"] and not self.text:
            roles = ["messages", "system", "tools"]
        elif not found["text"]:
            raise self._missing("text", header)
        else:
            roles = ["text", "pair", *self._learned(found, is_instruction, unnamed)]
            if len(roles) == 2 and (found["pair"] or is_instruction):
                raise self._missing("target" if is_instruction else "label", header)
        positions = {}
        for role in (role for role in roles if found[role]):
            own = found[role]
            if len(own) > 1 and own != _listed(getattr(self, role, None)):
                choose = f"Choose with --{role}-column." if role in _NAMEABLE else "Add --ignore-column for one."
                raise DataError(f"both {own[0]!r} and {own[1]!r} could be the {role}. {choose}")
            positions["label" if role == "score" else role] = keys.index(own[0])
            if role in ("label", "score"):
                positions |= {f"{role}:{header[keys.index(key)].strip()}": keys.index(key) for key in own}
        lost = _INPUTS if "text" in roles else set()
        if is_instruction and "target" in roles:
            positions["instruction"] = positions["text"]
            lost = lost - {"text", "prompt"}  # Corpora repeat the whole row there, in Alpaca's template.
        if inputs := [key for key in unnamed if key in lost and keys.index(key) not in positions.values()]:
            raise DataError(
                f"its column {inputs[0]!r} looks like part of the input. Name it with --pair-column, join it to the "
                f"text, or add --ignore-column {inputs[0]}."
            )
        return positions

    def _candidates(self, keys: Sequence[str]) -> dict[str, list[str]]:
        """The columns that could play each role."""
        named = self.named
        found = {role: [key for key in keys if key in names] for role in _OF_TEXT if (names := self.names(role))}
        for role in ("label", "score"):
            if not found.get(role) and set(several := _listed(getattr(self, role))) <= set(keys):
                found[role] = several
        if "messages" in found.get("messages", ()):  # Data that was converted keeps ShareGPT's column too.
            found["messages"] = [key for key in found["messages"] if key != "conversations"]
        unnamed = [key for key in keys if key not in named]
        firsts = found.get("text", []) if self.text else unnamed
        for first in (first for first in _PAIRS if first in firsts):
            seconds = found.get("pair") or [key for key in unnamed if key in _PAIRS[first]]
            if seconds or first == "instruction":
                found |= {"text": [first], "pair": seconds}
                break
        return {role: found.get(role, []) for role in _OF_TEXT}

    def _learned(self, found: dict[str, list[str]], is_instruction: bool, unnamed: Sequence[str]) -> list[str]:
        """The role of what is to be learned of a text, if any, with the roles that go with it."""
        roles = [role for role in ("label", "score", "target") if getattr(self, role)]
        if not roles and is_instruction and found["target"]:
            roles = ["target"]
        if not roles:
            sure = [key for key in found["label"] if key not in LAST_RESORTS]
            found["label"] = sure if sure or found["target"] else found["label"]
            roles = [role for role in ("label", "target") if found[role]]
        if not roles and found["score"]:
            # A corpus of plain text may have several, from the filters that it went through.
            found["score"] += [key for key in unnamed if key.endswith("_score") and key not in found["score"]]
            roles = ["score"]
        if len(roles) > 1:
            one, other = roles[:2]
            raise DataError(
                f"{found[one][0]!r} could be a {one} and {found[other][0]!r} a {other}. Choose one with "
                f"--{one}-column or --{other}-column."
            )
        return ["target", "system", "history", "tools"] if roles == ["target"] else roles


def _listed(names: str | None) -> list[str]:
    """The keys in a flag's value that names several columns."""
    return list(map(column_key, names.split(","))) if names else []
