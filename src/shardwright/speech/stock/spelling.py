"""What each token adds to a text, for any tokenizer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"


def spell(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """Each token is decoded after the last that added text, as a tokenizer strips the ends of what it decodes."""
    pieces: list[str] = []
    start = written = 0
    before = ""
    is_blank = False
    for count in range(1, len(ids) + 1):
        text = decode(ids[start:count])
        is_unfinished = text.endswith(_UNFINISHED) and count < len(ids)
        piece = "" if is_unfinished else re.sub(r"\s", " ", text[len(before) :])
        if is_blank and piece.startswith(" "):  # The space was a token of its own, which shows only now.
            pieces[-1] = " "
            pieces.append(piece[1:])
        else:
            pieces.append(piece)
        is_blank = not piece and not is_unfinished
        if piece.strip():
            start = written
            written = count
            before = decode(ids[start:count])
        elif piece:
            before = text
    return pieces


def keep_only(pieces: Sequence[str], text: str) -> list[str]:
    """`pieces` that spell `text`, which is theirs without a model's framing, such as "language English"."""
    text = " ".join(text.split())
    first = "".join(pieces).rfind(text)
    if first < 0:
        return [text, *[""] * (len(pieces) - 1)]
    offsets = itertools.accumulate(map(len, pieces), initial=0)
    return [
        piece[max(first - offset, 0) : max(first + len(text) - offset, 0)]
        for piece, offset in zip(pieces, offsets, strict=False)
    ]
