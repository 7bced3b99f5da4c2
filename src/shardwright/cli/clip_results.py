"""The file in which `evaluate` puts every clip's result."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shardwright.common.files import file_identity, require_writable, write_whole
from shardwright.errors import OptionError
from shardwright.speech.transcript.writers import json_line, spreadsheet_text

Results = Sequence[Mapping[str, object]]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def check_results_path(path: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse, before the work, a file of no known format, one of the inputs, or one that cannot be written."""
    if path.suffix.lower() not in (".jsonl", *_DELIMITERS):
        raise OptionError(f"--output must end in .jsonl, .csv or .tsv, which gives its format, not {path}.")
    if (identity := file_identity(path)) is not None and identity in map(file_identity, inputs):
        raise OptionError(f"--output would replace {path}, which is an input. Name another file.")
    require_writable(path)


def write_results(path: Path, results: Results) -> None:
    """Write a line for each clip, in the format that the suffix of `path` names."""
    if delimiter := _DELIMITERS.get(path.suffix.lower()):
        write_whole(path, _table(results, delimiter))
    else:
        write_whole(path, "".join(map(json_line, results)))


def _table(results: Results, delimiter: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(results[0])
    for result in results:
        writer.writerow(spreadsheet_text(value) if isinstance(value, str) else value for value in result.values())
    return text.getvalue()
