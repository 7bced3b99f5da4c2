"""Where sentences and clauses end, in any script."""

from __future__ import annotations

import regex

_QUOTES = r"""[\p{Pe}\p{Pf}\p{Pi}"']*\s*$"""
SENTENCE_END = regex.compile(rf"[\p{{Sentence_Terminal}}…\u0f0d]{_QUOTES}")
CLAUSE_END = regex.compile(rf"[\p{{Terminal_Punctuation}}…–—]{_QUOTES}|\s-$")
ABBREVIATION = regex.compile(r"\W*(?:Mrs?|Ms|Dr|Prof|St|Sra?|Mme|Nr|vs|(?!I\.)\p{Lu}|(?:\p{L}\.)+\p{L})\.")


def ends_sentence(word: str, following: str) -> bool:
    """Whether a sentence ends between two words. The full stop of a title or an initial ends none."""
    abbreviated = ABBREVIATION.fullmatch(word.strip())
    return bool(SENTENCE_END.search(word)) and not abbreviated and not following.strip()[0].islower()
