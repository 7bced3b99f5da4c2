"""The language of clips that name none."""

from __future__ import annotations

import collections
import logging
import math
import unicodedata
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.errors import DataError
from shardwright.speech.text.languages import LANGUAGES
from shardwright.tuning.data.clips import Clip

logger = logging.getLogger(__name__)

# Gives the languages' codes, and each clip's probability of each.
Listen = Callable[[Sequence[Clip]], tuple[Sequence[str], Tensor]]

_SAMPLE = 16
_AT_ONCE = 4
_SURE = 0.9
_LIKELY = 0.5
_LETTERS = 40
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH", "IDEOGRAPHIC")


def script_of(row: Clip) -> str:
    """The script that most of a row's first letters are in. Texts in two scripts are seldom in one language."""
    text = (row.text or "")[:_LETTERS]
    if text.isascii():
        return "LATIN" if any(map(str.isalpha, text)) else ""
    words = (unicodedata.name(letter, "?").split()[0] for letter in text if letter.isalpha())
    counts = collections.Counter("EAST ASIAN" if word.startswith(_EAST_ASIAN) else word for word in words)
    return max(counts, key=counts.__getitem__, default="")


def detect_language(name: str, rows: Sequence[Clip], listen: Listen) -> str:
    """The one language of a sample of `rows`. Clips without text count only if all are so.

    Raises:
        DataError: The model is unsure, or sure of several.
    """
    spoken = [row for row in rows if row.text] or rows
    sample = spoken[:: math.ceil(len(spoken) / _SAMPLE)]
    heard = [listen(sample[start : start + _AT_ONCE]) for start in range(0, len(sample), _AT_ONCE)]
    names = [LANGUAGES.get(code, code).title() for code in heard[0][0]]
    chances = torch.cat([each for _, each in heard])
    best = int(chances.mean(0).argmax())
    advice = "Give --language, or a language column if there are several."
    for row, own in zip(sample, chances, strict=True):
        if row.text and own.max() >= _SURE and int(own.argmax()) != best:
            raise DataError(
                f"No language is given for {name}, which sounds like {names[best]}, but row {row.row} of "
                f"{row.listed_in} sounds like {names[int(own.argmax())]}. {advice}"
            )
    if sample[0].text and chances[:, best].mean() < _LIKELY:
        raise DataError(f"No language is given for {name}, and the model is unsure if it is {names[best]}. {advice}")
    logger.info("No language is given for %s. It sounds like %s, so that is used.", name, names[best])
    return heard[0][0][best]
