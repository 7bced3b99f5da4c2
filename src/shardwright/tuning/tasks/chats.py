"""A chat as its model's template writes it, and where the assistant's turns are in that text."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwright.errors import DataError
from shardwright.tuning.data.turns import Message, is_learned

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "\ue000"  # A private character, to see where a template puts something.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


def written_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], tools: object
) -> tuple[str, list[tuple[int, int]]]:
    """The text, and the span of each turn to learn: without its header, and with its end."""
    for number, message in enumerate(messages, 1):
        if found := [token for token in tokenizer.all_special_tokens if token in message["content"]]:
            raise DataError(f"its message {number} holds {found[0]!r}, which the model would not read as text.")
        # Many templates write any role as it comes, so a misspelled assistant would only be read.
        role = message["role"]
        if role not in _ROLES and not re.search(
            rf"(==|in [\[(].*)\s*['\"]{re.escape(role)}['\"]", str(tokenizer.chat_template)
        ):
            raise DataError(f"its message {number} has the role {role!r}. Write user, assistant, system or tool.")
    chat = _Chat(tokenizer, list(messages), tools)
    spans = {place: chat.span(place) for place, message in enumerate(messages) if message["role"] == "assistant"}
    for place, message in enumerate(messages):
        if place in spans:
            text = chat.whole[slice(*spans[place])]
        else:  # A system message may be moved, but no other may fall within the assistant's turns.
            around = {} if message["role"] in ("system", "developer") else spans
            start = max((span[1] for turn, span in around.items() if turn < place), default=0)
            text = chat.whole[start : min((span[0] for turn, span in around.items() if turn > place), default=None)]
        if not all(word in text for word in _traces(message)):
            raise DataError(
                f"the model's chat template leaves out its message {place + 1}, of a {message['role']!r}, "
                "or a part of it."
            )
    return chat.whole, [span for place, span in spans.items() if is_learned(messages[place])]


class _Chat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: object) -> None:
        self._tokenizer = tokenizer
        self._messages = messages
        self._tools = tools
        self.whole = self._render(messages)

    def span(self, place: int) -> tuple[int, int]:
        earlier = self._messages[:place]
        turn = self._messages[place]
        later = self._messages[place + 1 :]
        prompt = self._render(earlier, prompt=True) if earlier else None
        follows = prompt is not None and self.whole.startswith(prompt)
        if (
            prompt
            and follows
            and self.whole.startswith(upto := self._render([*earlier, turn]))
            and len(upto) > len(prompt)
        ):
            return len(prompt), len(upto)
        # Some templates write a turn otherwise once it is no longer the last. So see what changes with the turn.
        marked = self._render([*earlier, _marked(turn), *later])
        start = len(prompt) if prompt and follows else _shared(self.whole, marked)
        stop = max(start, len(self.whole) - _shared(self.whole[::-1], marked[::-1]))
        ending = re.compile("|".join(map(re.escape, self._tokenizer.all_special_tokens))).search(self.whole, stop)
        return start, ending.end() if ending else stop

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=self._tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template raises what it likes.
            raise DataError(f"the model's chat template refuses it: {str(error).rstrip('.')}.") from None


def _shared(one: str, other: str) -> int:
    """The length of the start that two texts share."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _functions(message: Message) -> list[Message]:
    calls = [call for call in message.get("tool_calls") or () if isinstance(call, dict)]
    return [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]


def _marked(turn: Message) -> Message:
    """The turn with a mark for all that the assistant writes, but for tools' names, which answers may repeat."""
    calls = [each | {"arguments": {_MARK: _MARK}} for each in _functions(turn)]
    changes: Message = {name: _MARK for name in _THOUGHTS if turn.get(name)} | {"content": _MARK}
    if calls:
        given = turn["tool_calls"]
        changes["tool_calls"] = [
            old | {"function": new} if "function" in old else new for old, new in zip(given, calls, strict=False)
        ]
    return turn | changes


def _traces(message: Message) -> list[str]:
    """Words that any template must write. One may drop thoughts, and escape quotes."""
    words = re.findall(r"\w+", message["content"].rpartition("</think>")[2])
    return [*words[:3], *words[-1:], *(str(each.get("name", "")) for each in _functions(message))]
