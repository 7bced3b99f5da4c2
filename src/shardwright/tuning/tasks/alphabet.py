"""A transcript as the tokens of a recogniser. Nothing becomes an unknown token, and nothing is lost unsaid."""

from __future__ import annotations

import json
import logging
import tempfile
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import transformers

from shardwright.errors import DataError

logger = logging.getLogger(__name__)

_NAMED = 40


class Alphabet:
    """What a model with `size` tokens can write.

    Attributes:
        of_letters: Whether each token is a letter, so that more can be added.
        added: The letters that `learn` has added.
    """

    def __init__(self, tokenizer: Any, size: int, drops_punctuation: bool, may_grow: bool) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.of_letters = may_grow and isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer)
        self.added: list[str] = []
        self._drops_punctuation = drops_punctuation
        reserved = {tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id}
        self._reserved = reserved - {None}
        self._special = [str(token) for token in tokenizer.all_special_tokens if str(token).strip()]
        self._known: dict[str, bool] = {}
        # A letter with no other case, such as ß, may have been added to a vocabulary of either.
        letters = [piece for piece in tokenizer.get_vocab() if len(piece.swapcase()) == 1 and piece.swapcase() != piece]
        lower = any(map(str.islower, letters))
        upper = any(map(str.isupper, letters))
        self._case = "lower" if lower and not upper else "upper" if upper and not lower else None

    def learn(self, texts: Iterable[str]) -> None:
        """Add the letters of `texts` that a vocabulary of letters lacks, and say how the texts will be changed."""
        texts = (text for text in texts if not self._special_in(text))
        characters = {character for text in texts for character in unicodedata.normalize("NFC", text)}
        if any(self._in_case(character) != character for character in characters):
            logger.info("The model writes only %s case, so it learns the transcripts in that.", self._case)
        if not self.of_letters:
            return
        self.added = self._lacking(self._as_written(" ".join(characters)))
        self.size = max(self.size, max(self.tokenizer.get_vocab().values()) + 1) if self.added else self.size
        for letter in self.added:
            self.tokenizer.encoder[letter] = self.size
            self.tokenizer.decoder[self.size] = letter
            self._known[letter] = True
            self.size += 1
        if self.added:
            advice = " --drop-punctuation leaves such marks out." if any(map(_is_punctuation, self.added)) else ""
            logger.info("Adding to the model's vocabulary: %s.%s", _named(self.added), advice)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`. Raises `DataError` unless they spell it."""
        if special := self._special_in(text):
            raise DataError(f"its transcript has {special!r}, which is one of the model's special tokens. Remove it.")
        text = self._as_written(text)
        if (ids := self._spelling(text)) is not None:
            return ids
        lacking = self._lacking(text) or [next((word for word in text.split() if self._spelling(word) is None), text)]
        advice = "Write the text as the model does"
        if all(map(_is_punctuation, "".join(lacking))):
            advice = "Add --drop-punctuation to leave such marks out"
        raise DataError(f"the model's vocabulary lacks {_named(lacking)}. {advice}.")

    def _special_in(self, text: str) -> str | None:
        return next((token for token in self._special if token in text), None)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of tokens whose repeats and blanks are gone already."""
        plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False, "group_tokens": False}
        return self.tokenizer.decode(list(ids), **plainly).strip()

    def _as_written(self, text: str) -> str:
        characters = map(self._in_case, unicodedata.normalize("NFC", text))
        return " ".join("".join(map(self._kept, characters)).split())

    def _in_case(self, character: str) -> str:
        changed = getattr(character, self._case)() if self._case else character
        return changed if len(changed) == 1 else character

    def _kept(self, character: str) -> str:
        """A sign that is dropped parts words, unless it is an apostrophe."""
        if not (self._drops_punctuation and _is_punctuation(character)) or self._has(character):
            return character
        if character in "'\u2019\u02bc":
            return "'" if self._has("'") else ""
        return " "

    def _lacking(self, text: str) -> list[str]:
        reserved = {" ", self.tokenizer.word_delimiter_token} if self.of_letters else {" "}
        return sorted(character for character in set(text) - reserved if not self._has(character))

    def _has(self, character: str) -> bool:
        if character not in self._known:
            self._known[character] = self._spelling(character) is not None
        return self._known[character]

    def _spelling(self, text: str) -> list[int] | None:
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if any(token is None or token >= self.size or token in self._reserved for token in ids):
            return None
        return ids if _bare(self.decode(ids)) == _bare(text) else None


def new_tokenizer() -> Any:
    """A vocabulary of no letters yet, for an encoder that has never written text. Its blank comes first."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "vocab.json")
        tokens = ("<pad>", "<s>", "</s>", "<unk>", "|")
        file.write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
        return transformers.Wav2Vec2CTCTokenizer(str(file))


def _bare(text: str) -> str:
    """Tokenizers may change a text's spaces, its case and the form of its characters."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _named(characters: Sequence[str]) -> str:
    more = f" and {len(characters) - _NAMED:,} more" if len(characters) > _NAMED else ""
    return ", ".join(map(repr, characters[:_NAMED])) + more
