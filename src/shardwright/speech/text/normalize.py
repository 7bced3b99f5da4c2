"""Text as it is scored: without the differences of case, punctuation and spelling that are not errors."""

from __future__ import annotations

import functools
import json
import unicodedata
from collections.abc import Callable
from pathlib import Path


@functools.cache
def _english() -> Callable[[str], str]:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    # Our own copy of Whisper's table: only some models ship it, and a score must not depend on the model's folder.
    table = json.loads((Path(__file__).parent / "spellings/english.json").read_bytes())
    # One entry ends in a stray tag, and so would never match the American word.
    return EnglishTextNormalizer({british: american.removesuffix("</span>") for british, american in table.items()})


def normalize(text: str, language: str | None) -> str:
    """Lower-case `text` with single spaces and no punctuation.

    English also gets Whisper's rules for numbers, contractions, titles and British spellings. Other languages keep
    their combining marks, which Whisper's own rule would turn into spaces: in Indic scripts, Thai and Arabic they are
    the vowels.
    """
    text = unicodedata.normalize("NFKC", text)
    if language == "en":
        text = _english()(text.replace("’", "'"))
        return " ".join(word for word in text.split() if word.strip(".%$¢€£"))
    if language in ("tr", "az"):
        text = text.replace("İ", "i").replace("I", "ı")
    return " ".join("".join(map(_scored, text.lower())).split())


def _scored(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # Joiners, direction marks and soft hyphens.
        return ""
    return " " if category[0] in "PS" else character
