"""What is learned of a chat, under the real templates that TRL ships."""

import functools
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl

from shardwright.errors import DataError
from shardwright.tuning.tasks.chats import written_chat

TEMPLATES = [
    path for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja")) if "training" not in path.stem
]
CALL = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


# Each with what its turns must teach.
CHATS = [
    ([user("Query one"), assistant("Ans one"), user("Query two"), assistant("Ans two")], [["Ans one"], ["Ans two"]]),
    ([user("Query"), assistant("a"), user("Query"), assistant("t")], [["a"], ["t"]]),
    (
        [user("Query"), assistant("", tool_calls=CALL), {"role": "tool", "content": "Frosty"}, assistant("Cold.")],
        [["weather", "Oslo"], ["Cold."]],
    ),
]


@functools.cache
def tokenizer_with(template):
    special = sorted(set(re.findall(r"<\|[^<>|]+\|>|<｜[^<>]+｜>|<start_of_turn>|<end_of_turn>|<turn\|>", template)))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0}, "x"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<EOS>",
        bos_token="<BOS>",
        extra_special_tokens=special,
        chat_template=template,
    )


@pytest.mark.parametrize(("messages", "taught"), CHATS, ids=["two turns", "short answers", "a tool"])
def test_each_turn_is_learned_whole_and_alone_or_the_row_is_bad(messages, taught):
    accepted = []
    for path in TEMPLATES:
        try:
            whole, spans = written_chat(tokenizer_with(path.read_text(encoding="utf-8")), messages, None)
        except DataError:
            continue
        accepted.append(path.stem)
        for (start, stop), parts in zip(spans, taught, strict=True):
            text = whole[start:stop]
            assert all(re.search(rf"\b{re.escape(part)}", text) for part in parts), (path.stem, text)
            assert not re.search("Query|Frosty|<\\|(im_)?start\\|>", text), (path.stem, text)
    assert {"qwen3", "gptoss", "llama3_1"} <= set(accepted)
