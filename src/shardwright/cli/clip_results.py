"""The file in which `evaluate` puts every clip's result."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shardwright.cli.flags import Given
from shardwright.cli.origin import Source
from shardwright.cli.record import Action, Protected, Record
from shardwright.cli.terminal import say
from shardwright.common.files import file_identity
from shardwright.errors import OptionError
from shardwright.speech.transcript.writers import json_line, spreadsheet_text

Results = Sequence[Mapping[str, object]]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


class ResultsFile:
    """The file that --output names, for the results on `data` under `settings`. A bad one is refused at once."""

    def __init__(self, path: Path, data: Sequence[Path], settings: Given, overwrite: bool) -> None:
        if path.suffix.lower() not in (".jsonl", *_DELIMITERS):
            raise OptionError(f"--output must end in .jsonl, .csv or .tsv, which gives its format, not {path}.")
        self._path = path
        self._data = data
        self._settings = settings
        self._record = Record(path.with_suffix(""), Source(data), overwrite=overwrite)

    def check(self, inputs: Iterable[str | Path]) -> None:
        """Refuse, before the work, one of the inputs, a file that is not ours to replace, or an unwritable one."""
        if (identity := file_identity(self._path)) is not None and identity in map(file_identity, inputs):
            raise OptionError(f"--output would replace {self._path}, which is an input. Name another file.")
        try:
            self._record.judge(self._path.suffix, self._settings)
        except Protected as error:
            raise Protected(f"{error} Name another --output, or add --overwrite.") from None
        self._record.prepare(self._path.suffix)

    def write(self, results: Results) -> None:
        """Write a line for each clip, in the format that the suffix names."""
        delimiter = _DELIMITERS.get(self._path.suffix.lower())
        text = _table(results, delimiter) if delimiter else "".join(map(json_line, results))
        actions, diverted = self._record.write({self._path.suffix: (text, self._settings)})
        if diverted:
            raise Protected(diverted[0])
        verb = "Replaced" if Action.REPLACE in actions.values() else "Wrote"
        say(f"{verb} {self._path} for {', '.join(map(str, self._data))}")


def _table(results: Results, delimiter: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(results[0])
    for result in results:
        writer.writerow(spreadsheet_text(value) if isinstance(value, str) else value for value in result.values())
    return text.getvalue()
