"""Word and character error rates."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING, NamedTuple

from shardwright.speech.text.languages import UNSPACED
from shardwright.speech.text.normalize import normalize

if TYPE_CHECKING:
    import jiwer

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR")


class Errors(NamedTuple):
    """Edits needed to reach a reference, and the reference's length, in words and in characters."""

    word_errors: int = 0
    words: int = 0
    character_errors: int = 0
    characters: int = 0

    @property
    def wer(self) -> float:
        """Errors per reference word. With no reference words, the number of words made up."""
        return self.word_errors / max(self.words, 1)

    @property
    def cer(self) -> float:
        """Errors per reference character."""
        return self.character_errors / max(self.characters, 1)


class Edits(NamedTuple):
    """The word errors by kind, and those of the texts as they are written, with case and punctuation."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    raw_word_errors: int = 0
    raw_words: int = 0


def compare(reference: str, hypothesis: str, language: str | None) -> tuple[Errors, Edits]:
    """Compare two texts after normalising them. In a language written without spaces, each letter is a word."""
    import jiwer

    texts = [normalize(text, language) for text in (reference, hypothesis)]
    words = texts
    raw = [" ".join(unicodedata.normalize("NFC", text).split()) for text in (reference, hypothesis)]
    if _is_unspaced(texts[0], language):
        texts = [text.replace(" ", "") for text in texts]
        words = [_spaced(text) for text in texts]
        raw = [_spaced(text.replace(" ", "")) for text in raw]
    by_word = jiwer.process_words(words[0], words[1])
    kinds = (by_word.substitutions, by_word.deletions, by_word.insertions)
    errors = Errors(*_counts(by_word), *_counts(jiwer.process_characters(texts[0], texts[1])))
    return errors, Edits(*kinds, *_counts(jiwer.process_words(raw[0], raw[1])))


def _counts(result: jiwer.WordOutput | jiwer.CharacterOutput) -> tuple[int, int]:
    """The errors, and the reference's length."""
    missed = result.substitutions + result.deletions
    return missed + result.insertions, missed + result.hits


def _is_unspaced(reference: str, language: str | None) -> bool:
    """Whether to score by letter. The language may be a model's wrong guess, so the reference's script overrules it."""
    letters = [unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS) for letter in reference if letter.isalpha()]
    if language in UNSPACED:
        return any(letters) or not letters
    return 2 * sum(letters) > len(letters)


def _spaced(text: str) -> str:
    """Put a space before each letter, whose combining marks stay with it."""
    return "".join(letter if unicodedata.category(letter)[0] == "M" else f" {letter}" for letter in text).strip()
