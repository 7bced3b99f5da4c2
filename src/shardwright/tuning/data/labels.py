"""Whether the labels of a data set are the classes that they would be taken for."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence

_FEW = 10
_FLAG = "add --labels-as-written to take each as a class of its own."


def label_doubts(labels: Sequence[str]) -> list[str]:
    """Why the rows' `labels` may not be meant as one class each, if there is a reason."""
    names = list(dict.fromkeys(labels))
    spellings: dict[object, str] = {}
    for name in names:
        if (other := spellings.setdefault(_meaning(name), name)) != name:
            show = ascii if unicodedata.normalize("NFC", other) == unicodedata.normalize("NFC", name) else repr
            return [f"The labels {show(other)} and {show(name)} differ only in spelling. Spell them alike, or {_FLAG}"]
    shown = ", ".join(repr(name[:40]) for name in names[:3])
    if _are_scores([number for number in spellings if isinstance(number, float)], len(names)):
        return [f"Labels such as {shown} look like scores, which this command cannot predict. Group them, or {_FLAG}"]
    if len(names) > _FEW and len(names) > 0.8 * len(labels):
        return [
            f"{len(labels):,} rows have {len(names):,} different labels, such as {shown}. If they are text to write, "
            f"name their column with --target-column or --text-column. Else {_FLAG}"
        ]
    for name in names:
        parts = [_meaning(part.strip(" []'\"")) for part in re.split("[,;|]", name)]
        if len(parts) > 1 and (name.startswith("[") or all(part in spellings for part in parts)):
            return [f"The label {name!r} looks like several, and a row can have only one. Choose one, or {_FLAG}"]
    return []


def _meaning(label: str) -> float | str:
    """What all spellings of a label share."""
    with contextlib.suppress(ValueError):
        if "_" not in label and math.isfinite(number := float(label.replace(",", ".").rstrip("%"))):
            return number
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)|(?<=\w)\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _are_scores(numbers: Sequence[float], labels: int) -> bool:
    """Numbered classes are whole, and leave few numbers out. Among scores, a few cells may say "NA"."""
    if 2 * len(numbers) <= labels:
        return False
    sparse = len(numbers) > _FEW and max(numbers) - min(numbers) > 2 * len(numbers)
    return sparse or not all(number.is_integer() for number in numbers)
