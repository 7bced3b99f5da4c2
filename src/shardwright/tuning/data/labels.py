"""What the labels of a data set are: a class for each row, several, or scores; and why that may be in doubt."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shardwright.errors import DataError

# These are transformers' names for a classifier's `problem_type`.
ONE = "single_label_classification"
SEVERAL = "multi_label_classification"
SCORES = "regression"

_FEW = 10
_LARGEST_SCORE = 1e15  # The square of an error must fit in fp32.
_FLAG = "add --labels-as-written to take each as a class of its own."
_DELIMITERS = "|;,"
_OF_SEVERAL = ("labels", "tags", "topics", "categories", "genres", "classes", "intents")
_OF_CLASSES = ("category", "class", "intent")
_TRUTHS: dict[object, float] = {0: 0.0, "false": 0.0, "no": 0.0, 1: 1.0, "true": 1.0, "yes": 1.0}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class LabelFormat:
    """How the labels of some rows are to be read.

    Attributes:
        problem: `ONE`, `SEVERAL` or `SCORES`.
        delimiter: What divides the labels in a cell that is no list.
        places: The length of lists that have a value for each label, as [0, 1, 1] does, and not the labels' names.
        listed: Whether the labels are in lists, so that a blank one is missing and does not mean none.
        decimal_comma: Whether some score shows that 1,234 is not over a thousand.
    """

    problem: str
    delimiter: str = "|"
    places: int = 0
    listed: bool = False
    decimal_comma: bool = False

    @classmethod
    def of(cls, labels: Sequence[str], role: str, problem: str | None) -> LabelFormat:
        """The format of `labels`, from a column with that `role`. Unless it is given, they show the `problem`."""
        if problem == ONE:
            return cls(ONE)
        counts = collections.Counter(filter(None, labels))
        lists = {label: items for label in counts if (items := _items(label)) is not None}
        delimiter = next((mark for mark in _DELIMITERS if any(mark in label for label in counts.keys() - lists)), "|")
        problem = problem or _problem(counts, lists, role, delimiter)
        lengths = collections.Counter[int]()
        for label, items in lists.items():
            if isinstance(items, list) and (problem == SCORES or (len(items) > 1 and None not in map(_truth, items))):
                lengths[len(items)] += counts[label]
        places = lengths.most_common(1)[0][0] if 2 * lengths.total() > counts.total() else 0
        commas = (label for label in counts if "," in label and isinstance(_meaning(label), float))
        return cls(problem, delimiter, places, bool(lists), not all(map(_THOUSANDS.fullmatch, commas)))

    @property
    def allows_none(self) -> bool:
        """Whether a blank label says that a row has none."""
        return self.problem == SEVERAL and not self.listed

    def outputs(self, labels: Collection[str], role: str, known: Sequence[str]) -> set[str]:
        """The names of a model's outputs for `labels`. Values without names take the `known` ones, if those fit."""
        if self.problem == ONE:
            return set(labels)
        named = [items for items in map(_items, labels) if isinstance(items, dict)]
        if named or not (self.places or self.problem == SCORES):
            return {name for names in named or map(self._names, labels) for name in names}
        if len(known) == (self.places or 1):
            return set(known)
        return set(map(str, range(self.places))) or {role.partition(":")[2]}

    def _names(self, label: str) -> list[str]:
        items = _items(label)
        return [name.strip() for name in (label.split(self.delimiter) if items is None else items) if name.strip()]

    def values(self, label: str, names: Sequence[str]) -> list[float]:
        """For each of the model's `names`, the row's score, or 1 if the row has that label and else 0."""
        items = _items(label)
        if isinstance(items, dict):
            if items.keys() != set(names):
                raise DataError(f"it has values for {quoted(list(items))}, and the model for {quoted(names)}.")
            cells = [items[name] for name in names]
        elif self.places or self.problem == SCORES:
            cells = [label] if items is None else items
            if len(cells) != len(names):
                raise DataError(f"its label {label[:40]!r} has {len(cells)} values, and the model has {len(names)}.")
        else:
            own = [label] if label in names else self._names(label)
            if unknown := [name for name in own if name not in names]:
                raise DataError(f"its label {unknown[0]!r} is not one that the model is trained on: {quoted(names)}.")
            return [float(name in own) for name in names]
        return [_score(cell, self.decimal_comma) if self.problem == SCORES else _flag(cell) for cell in cells]


def _problem(
    counts: collections.Counter[str], lists: dict[str, list[str] | dict[str, str]], role: str, delimiter: str
) -> str:
    kind, _, column = role.lower().partition(":")
    if kind == "score":
        return SCORES
    if any(label.startswith(('["', "['", '{"', "[]")) for label in lists) or 2 * len(lists) > len(counts):
        values = [_meaning(item) for items in lists.values() if isinstance(items, list) for item in items]
        fractions = sum(isinstance(value, float) and not value.is_integer() for value in values)
        return SCORES if 4 * fractions > len(values) else SEVERAL
    numbers = {label: number for label in counts if isinstance(number := _meaning(label), float)}
    # 2,5 may be a score or two classes, so it decides nothing.
    divided = [label.split(delimiter) for label in counts if delimiter in label and label not in numbers]
    if column in _OF_SEVERAL and any("|" in label for label in counts):
        return SEVERAL
    if any(all(part.strip() in counts for part in parts) for parts in divided):
        return SEVERAL
    has_fractions = any("." in label and not number.is_integer() for label, number in numbers.items())
    mostly_numbers = 2 * sum(counts[label] for label in numbers) > counts.total()
    return SCORES if has_fractions and mostly_numbers and column not in _OF_CLASSES else ONE


def _items(label: str) -> list[str] | dict[str, str] | None:
    """What a list or an object holds, as JSON has it, or as Python and NumPy print a list. None for anything else."""
    if not re.fullmatch(r"\[.*\]|\{.*\}", label, re.DOTALL):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(label, parse_int=str, parse_float=str)
        return list(map(str, value)) if isinstance(value, list) else {key: str(each) for key, each in value.items()}
    if strings := re.findall(r"""(["'])(.*?)\1""", label):
        return [item for _, item in strings]
    return re.split(r"\s*,\s*|(?<=[\d.])\s+(?=[-\d])", label[1:-1].strip())


def _truth(cell: str) -> float | None:
    return _TRUTHS.get(_meaning(cell.strip()))


def _flag(cell: str) -> float:
    if (value := _truth(cell)) is None:
        raise DataError(f"it has {cell[:40]!r} where a label is 0 or 1. For scores, give --score-column.")
    return value


def _score(cell: str, decimal_comma: bool) -> float:
    if _THOUSANDS.fullmatch(cell) and not decimal_comma:
        raise DataError(f"its score {cell!r} may have a decimal comma, or thousands. Write it with a point, or none.")
    if "%" in cell or not isinstance(number := _meaning(cell.replace("\N{MINUS SIGN}", "-")), float):
        raise DataError(f"its score {cell[:40]!r} is not a plain number.")
    if abs(number) > _LARGEST_SCORE:
        raise DataError(f"its score {cell[:40]!r} is over {_LARGEST_SCORE:g}. Scale the scores down.")
    return number


def quoted(names: Sequence[str]) -> str:
    """The first few `names`, for a message."""
    return ", ".join([*map(repr, names[:12]), *(["..."] if len(names) > 12 else [])])


def spelling_doubts(labels: Sequence[str], several: bool = False) -> list[str]:
    """Why two of the `labels`, of which a row may have `several`, may be meant as one."""
    keep = "add --multi-label and --labels-as-written to keep them apart." if several else _FLAG
    spellings: dict[object, str] = {}
    for name in labels:
        if (other := spellings.setdefault(_meaning(name), name)) != name:
            show = ascii if unicodedata.normalize("NFC", other) == unicodedata.normalize("NFC", name) else repr
            return [f"The labels {show(other)} and {show(name)} differ only in spelling. Spell them alike, or {keep}"]
    return []


def label_doubts(labels: Sequence[str], of_texts: bool = False) -> list[str]:
    """Why the rows' `labels` may not be meant as one class each. Only texts can have scores, or several labels."""
    names = list(dict.fromkeys(labels))
    if doubts := spelling_doubts(names):
        return doubts
    shown = ", ".join(repr(name[:40]) for name in names[:3])
    if _are_scores([number for number in map(_meaning, names) if isinstance(number, float)], len(names)):
        advice = "Name their column with --score-column" if of_texts else "A recording has a class: group them"
        if of_texts and any("," in name for name in names):
            advice += ", add --multi-label if they are lists"
        return [f"Labels such as {shown} look like scores. {advice}, or {_FLAG}"]
    if len(names) > _FEW and len(names) > 0.8 * len(labels):
        return [
            f"{len(labels):,} rows have {len(names):,} different labels, such as {shown}. If they are text to write, "
            f"name their column with --target-column or --text-column. Else {_FLAG}"
        ]
    parts = {name: {_meaning(part.strip(" []'\"")) for part in re.split(f"[{_DELIMITERS}]", name)} for name in names}
    uses = collections.Counter(part for own in parts.values() for part in own)
    for name, own in parts.items():
        if len(own) > 1 and (name.startswith("[") or all(uses[part] > 1 for part in own)):
            advice = "If it is, add --multi-label. Else" if of_texts else "A recording can have one: choose it, or"
            return [f"The label {name!r} looks like several. {advice} {_FLAG}"]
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
