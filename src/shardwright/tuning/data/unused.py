"""Whether a column that has no role is plain metadata, or may hold something that the user meant to be learned."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from shardwright.speech.text.languages import UNSPACED_LETTER
from shardwright.tuning.data.columns import LAST_RESORTS, Columns, TextColumns, column_key

# Stands for a cell that is not read because it may be large, such as an image or a list in Parquet.
OPAQUE = "bytes or a list"


def _named(words: str) -> re.Pattern[str]:
    """A pattern for the names that have one of `words`, or its plural, as a part."""
    return re.compile(rf"(^|_)({'|'.join(words.split())})s?\d*(_|$)")


def _ending(words: str) -> re.Pattern[str]:
    """A pattern for the names that end in one of `words`, or its plural."""
    return re.compile(rf"(^|_)({'|'.join(words.split())})s?\d*$")


# These say where a row is from, or how large it is.
_PROVENANCE = _ending(
    r"id idx index key uid uuid guid hash url uri link path file file_?name filepath source origin dataset subset "
    r"split dump licen[cs]e author date timestamp created updated at year version meta metadata count length size "
    r"unnamed:_\d+"
)
# These describe a row. Beside a lone text they may be its label.
_DESCRIPTIVE = _ending(
    "category subcategory topic domain genre type tag model generator annotator speaker user username name lang "
    "language locale country difficulty level note remark"
)
_OF_PLAIN_TEXT = re.compile(r"(title|lang|language|language_score|language_script)$")
_OF_LABEL = re.compile(r"(label|category|class|intent)_(text|name|str|string)$")
_OF_RECORDING = _named(
    "speaker client accent dialect variant gender age title description comment book chapter device microphone "
    "location region city word phoneme phone phonetic alignment"
)
# Corpora give the transcript both with and without its punctuation.
_RESPELLED = _named("raw original orig normali[sz]ed unnormali[sz]ed norm")
_TRANSCRIPT = _ending("text sentence transcript transcription translation")
_WEIGHT = re.compile(r"((sample|row|example|loss)_)?weights?$")
_SPLIT = re.compile(r"(split|set|subset|partition)$")
_HELD_OUT_SPLIT = re.compile(r"test|dev|val|eval|held", re.IGNORECASE)
_STARTS = {"offset", "start", "start_s", "start_ms"}
_ENDS = {"end", "end_s", "end_ms", "duration", "duration_s", "duration_ms"}
_RENAME = "Give slices as start and end, in seconds"
_SENTENCE = regex.compile(rf"\p{{L}}\S*\s+\S+\s+\S*\p{{L}}|{UNSPACED_LETTER}{{6}}")
_NUMBER_OR_TRUTH = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?|true|false", re.IGNORECASE)
_EMPTY = ("", "[]", "{}")


class UnusedColumns:
    """Watches the cells of one header's unused columns.

    Attributes:
        watched: The positions of the columns whose names do not show them to be metadata.
    """

    def __init__(self, columns: Columns, header: Sequence[str], roles: Mapping[str, int], doubts: list[str]) -> None:
        self._header = header
        self._roles = roles.keys()
        self._spoken = not isinstance(columns, TextColumns)
        self._no_language = columns.language == "none"
        self._text_is_named = columns.text is not None
        topics = {f"label:{name}" for name in ("category", "class", "intent")}
        self._learns_a_topic = columns.label is None and not topics.isdisjoint(map(str.lower, roles))
        self._doubts = doubts
        self._splits: set[bool] = set()
        self._keys = [column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)) for name in header]
        unused = [
            at
            for at, name in enumerate(header)
            if at not in roles.values() and column_key(name) not in columns.named
            if at or name.strip()  # Data frames write their index first, with no name.
        ]
        self._meanings = {at: self._meaning(self._keys[at]) for at in unused}
        self.watched = [at for at in unused if self._meanings[at] or not self._is_metadata(self._keys[at])]

    def see(self, cells: Mapping[int, str], fields: Mapping[str, Any]) -> None:
        """Add a doubt for each of a row's watched `cells` that may matter. `fields` are the row's used cells."""
        for at, cell in cells.items():
            if at in self.watched and (advice := self._advice(at, cell.strip(), fields)):
                name = self._header[at].strip()
                doubt = f"the column {name!r} is not used. {advice}, or add --ignore-column {shlex.quote(name)}."
                self.watched = [other for other in self.watched if other != at]
                if doubt not in self._doubts:
                    self._doubts.append(doubt)

    def _meaning(self, key: str) -> str | None:
        """The advice for a column whose name alone says that it matters."""
        roles = self._roles
        if _WEIGHT.match(key):
            return "Rows cannot be weighted: remove those that are not to be learned"
        if _SPLIT.match(key):
            return "It marks rows for training and rows to hold out: put those in separate files"
        if _named("chosen rejected").search(key):
            return "This command learns no preferences: name the answer to learn with --target-column"
        if key in LAST_RESORTS and self._learns_a_topic:
            return "If it is what to learn, name it with --label-column or --score-column"
        if not self._spoken:
            return None
        starts = _named("start begin onset offset from timestamp t0").search(key)
        ends = _named("end stop to t1").search(key) or (roles & _STARTS and _ending("length len").search(key))
        if (starts and not roles & _STARTS) or (ends and not (roles & _ENDS and roles & _STARTS)):
            return _RENAME
        if re.search(r"(^|_)(lang|locale)", key) and "language" not in roles and not self._no_language:
            return "If it is the spoken language, name it with --language-column"
        if re.search(r"(^|_)task", key) and "task" not in roles:
            return "If it says whether to transcribe or to translate, rename it to task"
        if key in ("channel", "channel_selector"):
            return "A recording's channels are mixed: give each its own file"
        if _TRANSCRIPT.search(key) and not (self._text_is_named or _RESPELLED.search(key)):
            return "If it is the text to learn, name it with --text-column"
        return None

    def _is_metadata(self, key: str) -> bool:
        if self._spoken:  # There, the only other use for a column of sentences is as the transcript.
            known = (_PROVENANCE, _DESCRIPTIVE, _OF_RECORDING, _RESPELLED)
            return self._text_is_named or any(each.search(key) for each in known)
        if key == "source" and "target" in self._roles:  # In translation, it is the input.
            return False
        if self._roles == {"text"}:
            is_label = re.search("label|class|target", key)
            return bool(_PROVENANCE.search(key) or _OF_PLAIN_TEXT.match(key)) and not is_label
        return any(each.search(key) for each in (_PROVENANCE, _DESCRIPTIVE, _OF_LABEL))

    def _advice(self, at: int, cell: str, fields: Mapping[str, Any]) -> str | None:
        key = self._keys[at]
        if cell in _EMPTY:
            return None
        if _SPLIT.match(key):
            self._splits.add(bool(_HELD_OUT_SPLIT.match(cell)))
            return self._meanings[at] if len(self._splits) > 1 else None
        if self._meanings[at]:
            return None if _WEIGHT.match(key) and cell in ("1", "1.0") else self._meanings[at]
        if self._spoken or key == "source":
            return "If it is the text, name it with --text-column" if _SENTENCE.search(cell) else None
        if self._roles == {"text"}:
            return "The rows would be plain text: name it with --label-column, --score-column or --target-column"
        if key == "label" and "label" not in self._roles and cell.lower() in ("false", "0", "-1"):
            return "It may mark answers as bad: remove those that are not to be learned"
        if _NUMBER_OR_TRUTH.fullmatch(cell) or _is_in_chat(cell, fields.get("messages", "")):
            return None
        if "instruction" in fields and all(fields.get(role, "").strip() in cell for role in ("text", "pair")):
            return None  # It is the row again, in a template.
        if self._roles & {"pair", "messages"}:
            return "If the model is to read it, join it to the text"
        return "If the model is to read it, name it with --pair-column"


def _is_in_chat(cell: str, messages: str) -> bool:
    """Whether a chat, in JSON, has this text already. Corpora repeat the first message as `prompt`."""
    return any(json.dumps(cell, ensure_ascii=escaped)[1:-1] in messages for escaped in (True, False))
