"""The turns of a chat, from the forms that data sets give them in, as the messages that chat templates take."""

from __future__ import annotations

import json
import re
from typing import Any

from shardwright.errors import DataError
from shardwright.tuning.data.rows import Nested

Message = dict[str, Any]

_SWITCHES = ("weight", "train", "training", "trainable")
_LIKE_A_SWITCH = re.compile("weight|train|loss|mask|learn")
# ShareGPT's names for the speakers.
_SPEAKERS = {"human": "user", "function_response": "tool"}
_SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_LISTED_TURNS = re.compile(r'\[\{.*?"(role|from)": ')
_TURNS = re.compile(
    rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']\s*(system|user|assistant|{"|".join(_SPEAKERS)})\b""",
    re.DOTALL | re.IGNORECASE,
)


def are_turns(cell: str) -> bool:
    """Whether a cell is meant as a list of turns."""
    return bool((_LISTED_TURNS if isinstance(cell, Nested) else _TURNS).match(cell))


def listed(cell: str, what: str) -> list[Any]:
    """The list that a cell holds in JSON. A blank cell holds an empty one."""
    try:
        value = json.loads(cell, strict=False) if cell.strip() else None
    except (ValueError, RecursionError):
        value = ""
    if value is not None and not isinstance(value, list):
        raise DataError(f"its {what} are not a list in JSON.")
    return value or []


def exchange(question: object, answer: object) -> list[Message]:
    """A user's turn, and the assistant's."""
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def from_history(cell: str) -> list[Any]:
    """The turns before an instruction, which are pairs of a question and its answer."""
    turns: list[Any] = []
    for each in listed(cell, "earlier turns"):
        turns += exchange(*each) if isinstance(each, list) and len(each) == 2 else [each]
    return turns


def only_read(turn: object) -> object:
    """The turn, marked as not to be learned."""
    return turn | {"weight": 0} if isinstance(turn, dict) else turn


def is_learned(message: Message) -> bool:
    """Whether a message is the assistant's, and is not marked, as by a weight of 0, to be only read."""
    return message["role"] == "assistant" and all(_switch(message.get(key, 1)) for key in _SWITCHES)


def _switch(value: object) -> bool | None:
    return {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}.get(str(value).lower())


def messages(turns: list[Any]) -> list[Message]:
    """Each turn with a `role` and a `content` of text."""
    found = [_message(turn, place) for place, turn in enumerate(turns, 1)]
    if not any(is_learned(each) and (each["content"].strip() or each.get("tool_calls")) for each in found):
        raise DataError("it has no message to learn from: one with the role 'assistant', whose weight is not 0.")
    return found


def _message(turn: object, place: int) -> Message:
    given = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    is_sharegpt = "role" not in given and "from" in given
    if is_sharegpt:
        given = {{"from": "role", "value": "content"}.get(key, key): value for key, value in given.items()}
    if not isinstance(given.get("role"), str):
        raise DataError(f'its message {place} is not like {{"role": "user", "content": "..."}}.')
    role = given["role"].strip().lower()
    content = given.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if isinstance(content, int | float):
        content = json.dumps(content)
    if not isinstance(content, str) and not (content is None and given.get("tool_calls")):
        raise DataError(f"the content of its message {place} is not text.")
    for key in filter(_LIKE_A_SWITCH.search, given):
        if key not in _SWITCHES or _switch(given[key]) is None:
            raise DataError(
                f"its message {place} has the {key} {json.dumps(given[key])[:40]}. A turn is learned or not: "
                'give it a "weight" of 1 or 0.'
            )
    if role == "function_call":
        return given | {"role": "assistant", "content": "", "tool_calls": _calls(content or "", place)}
    if is_sharegpt and role == "observation":  # Some templates have a role of this name.
        role = "tool"
    return given | {"role": _SPEAKERS.get(role, role), "content": content or ""}


def _calls(content: str, place: int) -> list[Message]:
    """The tool calls of a turn that ShareGPT has as one object in JSON, or as a list of them."""
    calls = listed(content if content.lstrip().startswith("[") else f"[{content}]", f"calls in message {place}")
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise DataError(f'the call in its message {place} is not like {{"name": "...", "arguments": {{}}}}.')
    return [{"type": "function", "function": call} for call in calls]
