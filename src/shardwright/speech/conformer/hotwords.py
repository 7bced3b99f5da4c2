"""Phrases to favour in the search, however the model would split them into tokens."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from tokenizers import Tokenizer
from torch import Tensor

from shardwright.errors import OptionError
from shardwright.speech.text.graphemes import is_unspaced
from shardwright.speech.text.phrases import split_phrases

MOST_CHARACTERS = 50_000
_BONUS_A_BYTE = 1.0  # In log-probability.
_MOST_BONUS = 15.0
_OTHER_CASE = 2.0
_SHORT_LIST = 100
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

Match = bytes
"""The start of a phrase, in UTF-8, that a text ends with. It is empty outside of one."""


class Spellings:
    """What each token of a vocabulary adds to a text, in UTF-8."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        added = tokenizer.get_added_tokens_decoder()  # Parakeet's digits are among them.
        special = {token for token, each in added.items() if each.special or each.content.startswith("<")}
        tokens = [token for token in range(size) if token not in special and tokenizer.id_to_token(token)]
        # A text's first space is stripped, so each token is read after itself.
        once = tokenizer.decode_batch([[token] for token in tokens])
        twice = tokenizer.decode_batch([[token, token] for token in tokens])
        self.of: dict[int, bytes] = {}
        self.tokens = defaultdict[bytes, list[int]](list)
        for token, first, both in zip(tokens, once, twice, strict=True):
            byte = _BYTE_TOKEN.fullmatch(str(tokenizer.id_to_token(token)))
            self.of[token] = bytes.fromhex(byte[1]) if byte else both.removeprefix(first).encode()
            self.tokens[self.of[token]].append(token)
        self.longest = max(map(len, self.tokens))

    def starting(self, text: bytes) -> list[bytes]:
        """The spellings that `text` starts with."""
        return [text[:size] for size in range(1, min(len(text), self.longest) + 1) if text[:size] in self.tokens]

    def can_write(self, text: bytes) -> bool:
        """Whether some tokens spell exactly `text`."""
        reached = {0}
        for start in range(len(text)):
            if start in reached:
                reached.update(start + len(piece) for piece in self.starting(text[start : start + self.longest]))
        return len(text) in reached


class Hotwords:
    """The phrases of the option `hotwords`."""

    def __init__(self, text: str, spellings: Spellings) -> None:
        if len(text) > MOST_CHARACTERS:
            raise OptionError(f"hotwords has {len(text):,} characters, and may have {MOST_CHARACTERS:,}. Shorten it.")
        self._spellings = spellings
        phrases = split_phrases(text)
        # The longer the list, the less likely it is that any one phrase is said.
        discount = math.log(max(len(phrases) / _SHORT_LIST, 1))
        forms = sorted((pair for phrase in phrases for pair in self._forms(phrase)), key=lambda pair: -pair[1])
        self._worth = {form: max(bonus(form) - discount - cost, 0) for form, cost in forms}
        self._sorted = sorted(self._worth)
        self.continuations = functools.cache(self._continuations)

    def _forms(self, phrase: str) -> Iterator[tuple[bytes, float]]:
        """How it may stand in a text, each with what that earns less. A model may not know that it has capitals."""
        cases = dict.fromkeys([phrase, phrase.lower(), phrase[0].upper() + phrase[1:]])
        written = [form for case in cases if self._spellings.can_write(form := f" {case}".encode(errors="replace"))]
        if not written:
            raise OptionError(f"hotwords has {phrase!r}, which this model's vocabulary cannot spell. Leave it out.")
        for form in written:
            cost = 0 if form is written[0] else _OTHER_CASE
            yield form, cost
            if is_unspaced(phrase[0]):
                yield form[1:], cost

    def _continuations(self, match: Match) -> tuple[dict[int, Match], Tensor]:
        """Each token that takes `match` further with where that leads, and those tokens as a tensor."""
        later = itertools.islice(self._sorted, bisect.bisect_left(self._sorted, match), None)
        found = {
            token: match + piece
            for phrase in itertools.takewhile(lambda phrase: phrase.startswith(match), later)
            for piece in self._spellings.starting(phrase[len(match) :])
            for token in self._spellings.tokens[piece]
        }
        return found, torch.tensor(list(found), dtype=torch.int64, device="cpu")

    def earned(self, match: Match, following: int | None = None) -> float | None:
        """What `match` earns if it is a whole phrase, and the `following` token does not make its last word longer."""
        if match not in self._worth:
            return None
        after = b"" if following is None else self._spellings.of.get(following, b"")
        goes_on = after.decode(errors="ignore")[:1].isalnum() and not is_unspaced(match.decode()[-1])
        return None if goes_on else self._worth[match]


def bonus(match: Match) -> float:
    """The most that a phrase earns. A long one has more ways to be misspelled, and fewer to be said by chance."""
    return min(_BONUS_A_BYTE * len(match.lstrip()), _MOST_BONUS)
