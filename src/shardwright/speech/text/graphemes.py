"""Where text may be cut: between grapheme clusters, which are what a reader takes for single characters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import regex

from shardwright.speech.text.languages import UNSPACED_LETTER

# Unicode's clusters (\X) still part some things that are written as one. A match is a place where text holds together.
_JOINED = regex.compile(
    r"""
      (?= \ * [\p{M}\p{InSC=Vowel_Dependent}--\p{Logical_Order_Exception}] )  # Before a vowel sign or a tone mark.
    | (?<= \p{Logical_Order_Exception} ) (?= \S )                  # After a Thai or Lao vowel that leads its consonant.
    | (?<= [\p{InSC=Invisible_Stacker}\u200d] ) (?= \p{L} )        # Inside a stack of consonants, or a conjunct.
    | (?<= [\u0e31\u0eb1\u0ebb] \p{M}* ) (?= \p{L} )               # After a Thai or Lao vowel that needs a final.
    | (?<= \S ) (?= \p{L} \p{M}? [\u0e4c\u0ecc\u103a\u17cb\u17cd] )  # Before a consonant marked as final or silent.
    | (?<= \S ) (?= [\u0e01-\u0e2e]{2} \p{M}? \u0e4c )             # Before a Thai final that has a silent one after it.
    | (?<= \S ) (?= [\u0e2f\u0e46\u0ebd\u0ec6\u17d7\u0f0b] )       # Before a sign that ends or repeats a syllable.
    """,
    regex.VERBOSE | regex.V1,
)
_CLOSING = r"[\p{lb=CL}\p{lb=CP}\p{lb=EX}\p{lb=IS}\p{lb=NS}\p{lb=CJ}\p{Pf}\p{Terminal_Punctuation}…%]"
_OPENING = r"[\p{lb=OP}\p{Pi}]"
# Chinese shares a few signs with Latin words, such as the dot of Catalan's "l·l" and the one below Vietnamese vowels.
_UNSPACED = rf"(?:(?!\p{{Script_Extensions=Latin}}(?<![\uff01-\uff60])){UNSPACED_LETTER})"
_LINE_BREAK = regex.compile(
    rf"(?<=\S)(?=[ \u3000])|(?<={_UNSPACED}|\u200b)(?!{_CLOSING})(?<!{_OPENING})(?=\S)"
    rf"|(?<=\S)(?<!{_OPENING})(?!{_CLOSING})(?={_UNSPACED})"
)
_ANY_UNSPACED = regex.compile(_UNSPACED)


def boundaries(text: str) -> set[int]:
    """The offsets inside `text` at which one cluster ends and the next starts."""
    starts = {cluster.start() for cluster in regex.finditer(r"\X", text)}
    return starts - {0} - {place.start() for place in _JOINED.finditer(text)}


def line_breaks(text: str) -> set[int]:
    """The offsets at which a line may end: before a space, and in an unspaced script between clusters.

    Punctuation stays with the text that it opens or closes.
    """
    return boundaries(text) & {place.start() for place in _LINE_BREAK.finditer(text)}


def is_unspaced(text: str) -> bool:
    """Whether `text` has any letter of a script that leaves no spaces between words."""
    return _ANY_UNSPACED.search(text) is not None


def join_clusters(words: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
    """Join each of `words` that starts inside a cluster to the one before. Each is a text and its number of tokens."""
    allowed = boundaries("".join(text for text, _ in words))
    offsets = itertools.accumulate((len(text) for text, _ in words), initial=0)
    joined: list[tuple[str, int]] = []
    for offset, (text, count) in zip(offsets, words, strict=False):
        if joined and offset not in allowed:
            joined[-1] = (joined[-1][0] + text, joined[-1][1] + count)
        else:
            joined.append((text, count))
    return joined
