"""Rows of data as texts: a chat, or a text with or without a label or a target."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardwright.errors import DataError, OptionError
from shardwright.tuning.data.columns import Columns, TextColumns
from shardwright.tuning.data.rows import Listing, Problem
from shardwright.tuning.data.sources import read_rows

Kind = Literal["chats", "plain text", "labels", "targets"]

_SWITCHES = ("weight", "train", "training", "trainable")
_LIKE_A_SWITCH = re.compile("weight|train|loss|mask|learn")


class Text(NamedTuple):
    """One row of text data. A field is None if the data has no column for it."""

    text: str | None
    label: str | None
    target: str | None
    messages: list[dict[str, Any]] | None
    tools: list[object] | None
    listed_in: str
    row: int

    @property
    def kind(self) -> Kind:
        if self.messages is not None:
            return "chats"
        if self.label is not None:
            return "labels"
        return "targets" if self.target is not None else "plain text"

    @property
    def content(self) -> str:
        """The row's fields as one text, without where it is listed. Stored digests depend on it."""
        return json.dumps([self.text, self.label, self.target, self.messages, self.tools])


def read_texts(path: Path, columns: Columns) -> Listing[Text]:
    """Read a table, JSON, Parquet, or a text file with a row on each line."""
    for role in ("audio", "language"):
        if getattr(columns, role) is not None:
            raise OptionError(f"--{role}-column is for recordings, and this model takes text.")
    if path.is_dir() and not any(path.rglob("*.*")):
        raise DataError(f"{path} is empty. Name a file of texts.")
    rows = []
    problems = []
    doubts: list[str] = []
    for file, (number, fields) in read_rows(path, TextColumns(**vars(columns)), doubts):
        try:
            if isinstance(fields, str):
                raise DataError(fields)
            rows.append(_text(fields, str(file), number))
        except DataError as error:
            problems.append(Problem(str(file), number, str(error)))
    if not rows and not problems:
        raise DataError(f"{path} has no rows.")
    return Listing(path, rows, problems, doubts)


def is_learned(message: dict[str, Any]) -> bool:
    """Whether a message is the assistant's, and is not marked, as by a weight of 0, to be only read."""
    return message["role"] == "assistant" and all(_switch(message.get(key, 1)) for key in _SWITCHES)


def _switch(value: object) -> bool | None:
    return {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}.get(str(value).lower())


def _text(fields: dict[str, Any], file: str, number: int) -> Text:
    if "audio" in fields:
        raise DataError("it is a recording, and this model takes text.")
    try:
        "".join(fields.values()).encode()
    except UnicodeEncodeError:
        raise DataError("it has half of a surrogate pair, which is no character.") from None
    if "messages" in fields:
        messages = _messages(_listed(fields, "messages") or [])
        return Text(None, None, None, messages, _listed(fields, "tools"), file, number)
    for role in ("text", "label", "target"):
        if not fields.get(role, "-").strip():
            raise DataError(f"it has no {role}.")
    label = fields["label"].strip() if "label" in fields else None
    return Text(fields["text"], label, fields.get("target"), None, None, file, number)


def _listed(fields: dict[str, Any], role: str) -> list[Any] | None:
    try:
        value = json.loads(fields[role]) if fields.get(role, "").strip() else None
    except (ValueError, RecursionError):
        value = ""
    if value is not None and not isinstance(value, list):
        raise DataError(f"its {role} are not a list in JSON.")
    return value or None


def _messages(turns: list[Any]) -> list[dict[str, Any]]:
    messages = []
    for place, turn in enumerate(turns, 1):
        if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
            raise DataError(f'its message {place} is not like {{"role": "user", "content": "..."}}.')
        content = turn.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(str(part.get("text")) for part in content)
        if isinstance(content, int | float):
            content = json.dumps(content)
        if not isinstance(content, str) and not (content is None and turn.get("tool_calls")):
            raise DataError(f"the content of its message {place} is not text.")
        given = {key: value for key, value in turn.items() if value is not None}
        for key in filter(_LIKE_A_SWITCH.search, given):
            if key not in _SWITCHES or _switch(given[key]) is None:
                raise DataError(
                    f"its message {place} has the {key} {json.dumps(given[key])[:40]}. A turn is learned or not: "
                    'give it a "weight" of 1 or 0.'
                )
        messages.append(given | {"role": turn["role"].strip().lower(), "content": content or ""})
    if not any(is_learned(m) and (m["content"].strip() or m.get("tool_calls")) for m in messages):
        raise DataError("it has no message to learn from: one with the role 'assistant', whose weight is not 0.")
    return messages
