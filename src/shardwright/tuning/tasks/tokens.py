"""From texts to the tokens that a model takes, with no token ever dropped."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwright.errors import DataError
from shardwright.tuning.data.turns import Message
from shardwright.tuning.tasks.chats import written_chat
from shardwright.tuning.tasks.task import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from shardwright.parallel.step.batches import Batch

BLOCK = 1024
_LOCK = threading.Lock()  # A tokenizer keeps its settings for a call in itself.


class TextExample(NamedTuple):
    """A row's tokens and its labels: one for each token, those of a target, a class, or a value for each output.

    Attributes:
        types: Which text of a pair each token is from, if the model is told that.
    """

    ids: list[int]
    labels: Any
    types: list[int] | None = None


@dataclass(frozen=True)
class Tokens:
    """A model's tokenizer, the most tokens in a row, what set that limit, and the length of a longer text's blocks."""

    tokenizer: PreTrainedTokenizerBase
    longest: int
    limited_by: str
    block: int = BLOCK

    @property
    def padding(self) -> int:
        """The token that fills short rows."""
        return next((t for t in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id) if t is not None), 0)

    def encode(self, text: str, special: bool = True, target: bool = False) -> list[int]:
        """The tokens of `text`, with the tokenizer's own first and last if `special`. Text never gives those."""
        with _LOCK:
            given = {"text_target" if target else "text": text}
            return self.tokenizer(**given, add_special_tokens=special, split_special_tokens=True)["input_ids"]

    def pair(self, first: str, second: str) -> tuple[list[int], list[int] | None]:
        """The tokens of two texts as the tokenizer joins them, and their types if it gives any."""
        with _LOCK:
            found = self.tokenizer(first, second, split_special_tokens=True)
        return found["input_ids"], found.get("token_type_ids")

    def blocks(self, ids: list[int]) -> list[list[int]]:
        """Cut a text's tokens so that each is predicted once. A block starts with a token that is only read.

        That is the tokenizer's first token, which some models cannot do without, or else the one before the block.
        """
        step = self.block - 1
        has_start = ids[0] == self.tokenizer.bos_token_id
        return [[ids[0 if has_start else at - 1], *ids[at : at + step]] for at in range(1, len(ids), step)]

    def ended(self, ids: list[int]) -> list[int]:
        """Add the token that ends a text, so that the model learns to stop."""
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""
        with _LOCK:
            return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def require_short(self, ids: Sequence[int], what: str = "it") -> None:
        """Refuse a row that would have to be cut."""
        if len(ids) > self.longest:
            raise DataError(f"{what} has {len(ids):,} tokens, and {self.limited_by} {self.longest:,}. Shorten it.")

    def chat(self, messages: Sequence[Message], tools: Sequence[object] | None = None) -> TextExample:
        """The chat in the model's template, with labels on what the assistant writes, up to the end of each turn."""
        whole, spans = written_chat(self.tokenizer, messages, tools)
        with _LOCK:
            found = self.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True)
        learned = [any(low < stop and start < high for low, high in spans) for start, stop in found["offset_mapping"]]
        labels = [token if own else IGNORED for token, own in zip(found["input_ids"], learned, strict=True)]
        return TextExample(found["input_ids"], [IGNORED, *labels[1:]])

    def batch(self, examples: Sequence[TextExample]) -> Batch:
        """The model's inputs, and labels that are tokens."""
        labels = padded([example.labels for example in examples], IGNORED)
        return self.inputs([example.ids for example in examples]) | {"labels": labels}

    def inputs(self, rows: Sequence[Sequence[int]], left: bool = False) -> Batch:
        """The rows' ids and their mask, padded on the right or the `left`."""
        ones = [[1] * len(row) for row in rows]
        return {"input_ids": padded(rows, self.padding, left), "attention_mask": padded(ones, 0, left)}


def padded(rows: Sequence[Sequence[int]], value: int, left: bool = False) -> Tensor:
    """The rows as one tensor, with `value` on the right or the `left` of the shorter ones."""
    length = max(map(len, rows), default=1)
    fills = [[value] * (length - len(row)) for row in rows]
    filled = [[*fill, *row] if left else [*row, *fill] for row, fill in zip(rows, fills, strict=True)]
    return torch.tensor(filled, dtype=torch.long).view(len(rows), length)
