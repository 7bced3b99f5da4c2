"""Rows of data as texts: a chat, or one or two texts with or without a label or a target."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardwright.errors import DataError, OptionError
from shardwright.tuning.data import turns
from shardwright.tuning.data.columns import Columns, TextColumns
from shardwright.tuning.data.rows import Listing, Nested, Problem
from shardwright.tuning.data.sources import read_rows

Kind = Literal["chats", "plain text", "labels", "targets"]


class Text(NamedTuple):
    """One row of text data. A field is None if the data has no column for it.

    Attributes:
        label: A class, several or a score, as written. Several columns of them are one object, in JSON.
        messages: A chat. One that was an instruction has a `text` and a `target` too, for a model with no template.
        pair: The second text of a labelled row.
        label_role: The role of the label's first column, such as `label:topic` or `score:stars`.
        ids: The tokens of a block that was cut from a longer text.
    """

    text: str | None
    label: str | None
    target: str | None
    messages: list[turns.Message] | None
    tools: list[object] | None
    listed_in: str
    row: int
    pair: str | None = None
    label_role: str = ""
    ids: Sequence[int] | None = None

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
        second = [] if self.pair is None else [self.pair]
        return json.dumps([self.text, self.label, self.target, self.messages, self.tools, *second])


def read_texts(path: Path, columns: Columns, split: str | None = None) -> Listing[Text]:
    """Read a table, JSON, Parquet, a text file with a row on each line, or a hub data set, by default its `split`."""
    for role in ("audio", "language"):
        if getattr(columns, role) is not None:
            raise OptionError(f"--{role}-column is for recordings, and this model takes text.")
    if path.is_dir() and not any(path.rglob("*.*")):
        raise DataError(f"{path} is empty. Name a file of texts.")
    rows = []
    problems = []
    doubts: list[str] = []
    marked = set()
    for file, (number, fields) in read_rows(path, TextColumns(**vars(columns)), doubts, split=split):
        try:
            if isinstance(fields, str):
                raise DataError(fields)
            rows.append(_text(fields, str(file), number, columns.plain_text))
            if "instruction" in fields or rows[-1].pair is not None:
                marked.add(len(rows) - 1)
        except DataError as error:
            problems.append(Problem(str(file), number, str(error)))
    if not rows and not problems:
        raise DataError(f"{path} has no rows.")
    if marked:  # A row of JSON that lacks one of its two texts would pass for a row of another kind.
        halves = {place for place, row in enumerate(rows) if row.text is not None} - marked
        cause = "it lacks the instruction, or one of the two texts, that other rows have."
        problems += [Problem(rows[place].listed_in, rows[place].row, cause) for place in sorted(halves)]
        rows = [row for place, row in enumerate(rows) if place not in halves]
    return Listing(path, rows, problems, doubts)


def _text(fields: dict[str, Any], file: str, number: int, as_written: bool) -> Text:
    if "audio" in fields:
        raise DataError("it is a recording, and this model takes text.")
    try:
        "".join(fields.values()).encode()
    except UnicodeEncodeError:
        raise DataError("it has half of a surrogate pair, which is no character.") from None
    row = Text(None, None, None, None, None, file, number)
    if "messages" in fields:
        return _with_chat(row, turns.listed(fields["messages"], "messages"), fields)
    if "label" in fields:
        return _labelled(row, fields)
    has_turns = turns.are_turns(fields["text"]) or _is_assistants(fields.get("target"))
    if has_turns and not as_written and not fields.get("pair"):
        return _with_chat(row, _prompt_and_completion(fields), fields)
    text = _one_text(fields, "text")
    if "target" not in fields:
        return row._replace(text=text)
    if fields.get("pair", "").strip():
        text += "\n\n" + _one_text(fields, "pair")
    target = _one_text(fields, "target")
    if "instruction" not in fields and not fields.keys() & {"system", "history", "tools"}:
        return row._replace(text=text, target=target)
    earlier = turns.from_history(fields.get("history", ""))
    row = _with_chat(row, [*earlier, *turns.exchange(text, target)], fields)
    if earlier or row.tools:
        return row
    return row._replace(text="\n\n".join(filter(str.strip, [fields.get("system", ""), text])), target=target)


def _one_text(fields: dict[str, Any], role: str) -> str:
    name = "second text" if role == "pair" else role
    if isinstance(fields[role], Nested):
        raise DataError(f"its {name} is a list or an object, not one value.")
    if not fields[role].strip():
        raise DataError(f"it has no {name}.")
    return fields[role]


def _labelled(row: Text, fields: dict[str, Any]) -> Text:
    """A blank label is kept: among several, it means none."""
    roles = [role for role in fields if ":" in role]
    label = fields["label"].strip()
    if len(roles) > 1:
        label = json.dumps({role.partition(":")[2]: fields[role].strip() for role in roles})
    pair = _one_text(fields, "pair") if "pair" in fields else None
    return row._replace(text=_one_text(fields, "text"), label=label, pair=pair, label_role=sys.intern(roles[0]))


def _is_assistants(target: str | None) -> bool:
    """A target in a string may be JSON that the model is to write, so only a real list counts."""
    return isinstance(target, Nested) and turns.are_turns(target)


def _prompt_and_completion(fields: dict[str, Any]) -> list[Any]:
    """The turns of a row where one or both are lists of them. Only those of a completion are learned."""
    parts = []
    for role, speaker in (("text", "user"), ("target", "assistant")):
        if turns.are_turns(fields.get(role, "")):
            parts.append(turns.listed(fields[role], "messages"))
        elif role in fields:
            parts.append([{"role": speaker, "content": _one_text(fields, role)}])
    return [*map(turns.only_read, parts[0]), *parts[1]] if len(parts) > 1 else parts[0]


def _with_chat(row: Text, given: list[Any], fields: dict[str, Any]) -> Text:
    messages = turns.messages(given)
    if fields.get("system", "").strip():
        system = {"role": "system", "content": _one_text(fields, "system")}
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"].strip() != system["content"].strip():
            raise DataError("it has one system prompt in its column, and another in its messages.")
    return row._replace(messages=messages, tools=turns.listed(fields.get("tools", ""), "tools") or None)
