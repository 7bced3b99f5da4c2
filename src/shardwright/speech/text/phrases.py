"""A list of names and terms, as people type one."""

from __future__ import annotations

import re
import unicodedata

_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}\b)|[;\r\n、،]")  # The comma of "1,000" is none.
_AROUND = "\"'“”„«»‘\ufeff "


def split_phrases(text: str) -> list[str]:
    """The phrases between its commas or lines, without quotes. With neither, each word is one."""
    parts = _SEPARATOR.split(unicodedata.normalize("NFKC", text).replace("’", "'").strip().removesuffix("."))
    phrases = (" ".join(part.split()).strip(_AROUND) for part in (parts if len(parts) > 1 else parts[0].split()))
    return list(dict.fromkeys(filter(None, phrases)))
