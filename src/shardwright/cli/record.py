"""The record, beside our outputs, of what made each one, and the rule for which files may be kept or replaced.

Outputs that differ only in their suffix share one file of JSON, in a hidden folder and under a digest of their name:

    {"version": 1, "outputs": {".srt": ENTRY}, "pending": {".srt": ENTRY}}

An entry is written before its output. If that replaces a file, the entry is pending until then, and counts only for a
file with its digest. So the record is true wherever a kill falls.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import itertools
import json
import os
import shutil
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock

from shardwright.cli.flags import ON, Flag, Given
from shardwright.cli.origin import Source, digest
from shardwright.common.files import encoded, file_digest, make_writable_folder, require_writable, write_whole
from shardwright.errors import StorageError

OVERWRITE = Flag("overwrite", ON, "Also replace files that were edited, or were not made from this input.")
FOLDER = ".shardwright"
_VERSION = 1


class Action(enum.Enum):
    """What to do with the path of an output."""

    WRITE = enum.auto()
    REPLACE = enum.auto()
    SKIP = enum.auto()  # It was made from this source with these settings, though it may have been edited since.
    KEEP = enum.auto()  # Nothing is known of it.


class Protected(StorageError):
    """A file is not ours to replace."""


@dataclass(frozen=True)
class _Entry:
    """What made one output, and the digest of what was written. `Source` describes the source's three digests."""

    written: str
    place: str | None
    stamp: str | None
    content: str | None
    settings: Given


def hidden_path(stem: Path, suffix: str) -> Path:
    """A file of ours that goes with the outputs named `stem`. It gives no name away, and is never too long."""
    return stem.parent / FOLDER / f"{digest(unicodedata.normalize('NFC', stem.name))[:32]}{suffix}"


class Record:
    """The outputs of one source, which are `stem` with a suffix.

    Args:
        stem: Their path, less the suffix.
        source: What they are made from now.
        overwrite: Any file may be replaced.
        skip_existing: A file that this source and the same settings made is left as it is.
    """

    def __init__(self, stem: Path, source: Source, *, overwrite: bool = False, skip_existing: bool = False) -> None:
        self._stem = stem
        self._source = source
        self._overwrite = overwrite
        self._skip_existing = skip_existing
        self._file = hidden_path(stem, ".record")

    def path(self, suffix: str) -> Path:
        """Where the output with this suffix goes."""
        return self._stem.parent / f"{self._stem.name}{suffix}"

    def judge(self, suffix: str, settings: Given, *, worked: bool = False) -> Action:
        """What to do with an output that would be made with `settings`, or has been if the job has `worked`.

        Raises:
            Protected: Its file may be neither kept as it is nor replaced.
        """
        path = self.path(suffix)
        if not os.path.isfile(path):
            return Action.WRITE
        entry, edited = self._entry(suffix)
        if self._skip_existing and entry and entry.settings == settings and self._same_content(entry):
            return Action.SKIP
        if self._overwrite:
            return Action.REPLACE
        if entry is None:
            if self._skip_existing and not worked:
                return Action.KEEP
            raise Protected(f"{path} exists, with no record of what made it: it may be someone's work, or from 0.2.0.")
        is_sibling = entry.content is not None and entry.content == self._source.parent
        if not (is_sibling or self._same_place(entry) or self._same_content(entry)):
            known = entry.place and self._source.paths
            raise Protected(f"{path} {'was made from' if known else 'may be the output for'} another input.")
        if edited:
            stale = ", and the recording or the options have changed too" if self._skip_existing else ""
            raise Protected(f"{path} has been edited since it was written{stale}.")
        return Action.REPLACE

    def made_from(self, suffix: str) -> str | None:
        """The digest of the input for which this output was written, whether or not it has been edited since."""
        entry, _ = self._entry(suffix)
        return entry.content if entry else None

    def prepare(self, suffix: str) -> None:
        """Refuse now, before the work, an output or a record that cannot be written."""
        require_writable(self.path(suffix))
        self._make_folder()

    def write(self, outputs: Mapping[str, tuple[str, Given]]) -> tuple[dict[Path, Action], list[str]]:
        """Write each suffix's text, with its settings, if its file may still be written, or else beside that file.

        Returns:
            What was done with each path, and a message for each text that had to go elsewhere.
        """
        actions = {}
        diverted = []
        with self._locked():
            for suffix, (text, settings) in outputs.items():
                try:
                    actions[suffix] = self.judge(suffix, settings, worked=True)
                except Protected as error:
                    names = (f".new{number if number > 1 else ''}{suffix}" for number in itertools.count(1))
                    spare = next(path for path in map(self.path, names) if not os.path.lexists(path))
                    write_whole(spare, text)
                    diverted.append(f"{error} That happened during the work, so it is kept. The result is in {spare}.")
            wanted = [suffix for suffix, action in actions.items() if action is not Action.SKIP]
            self._commit({suffix: outputs[suffix] for suffix in wanted})
        return {self.path(suffix): action for suffix, action in actions.items()}, diverted

    def _commit(self, outputs: Mapping[str, tuple[str, Given]]) -> None:
        source = self._source
        settled, pending = self._load()
        entries = {}
        for suffix, (text, settings) in outputs.items():
            written = hashlib.sha256(encoded(text)).hexdigest()
            entries[suffix] = _Entry(written, source.place(self._stem.parent), source.stamp, source.content, settings)
            if not os.path.isfile(self.path(suffix)):
                settled[suffix] = entries[suffix]
                pending.pop(suffix, None)
                continue
            if suffix in pending and (present := self._entry(suffix)[0]):  # A kill may have left that one pending.
                settled[suffix] = present
            pending[suffix] = entries[suffix]
        self._save(settled, pending)
        for suffix, (text, _) in outputs.items():
            write_whole(self.path(suffix), text)
        if pending.keys() & entries:
            self._save(settled | entries, {suffix: pending[suffix] for suffix in pending.keys() - entries})

    def _entry(self, suffix: str) -> tuple[_Entry | None, bool]:
        """The entry for a file that exists, and whether the file has been edited."""
        try:
            present = file_digest(self.path(suffix))
        except OSError:
            return None, False
        settled, pending = self._load()
        if suffix in pending and pending[suffix].written == present:
            return pending[suffix], False
        return settled.get(suffix), suffix in settled and settled[suffix].written != present

    def _same_place(self, entry: _Entry) -> bool:
        return entry.place is not None and entry.place == self._source.place(self._stem.parent)

    def _same_content(self, entry: _Entry) -> bool:
        if entry.content is None:
            return False
        return (self._same_place(entry) and entry.stamp == self._source.stamp) or entry.content == self._source.content

    def _load(self) -> tuple[dict[str, _Entry], dict[str, _Entry]]:
        """The settled and the pending entries. A record that is damaged, or of a later version, vouches for nothing."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            record = json.loads(self._file.read_bytes())
            if record["version"] == _VERSION:
                settled = {suffix: _Entry(**entry) for suffix, entry in record["outputs"].items()}
                pending = {suffix: _Entry(**entry) for suffix, entry in record["pending"].items()}
                return settled, pending
        return {}, {}

    def _save(self, settled: dict[str, _Entry], pending: dict[str, _Entry]) -> None:
        record = {"version": _VERSION, "outputs": settled, "pending": pending}
        write_whole(self._file, json.dumps(record, default=dataclasses.asdict) + "\n")

    def _make_folder(self) -> None:
        folder = self._file.parent
        try:
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(OSError):  # Whoever may write outputs here needs to write records too.
                    shutil.copymode(folder.parent, folder)
            make_writable_folder(folder)
        except OSError as error:
            raise StorageError(f"Cannot write in {folder}: {error.strerror}.") from None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other jobs from writing in this folder between our look at a file and our writing it."""
        self._make_folder()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
                stack.enter_context(filelock.FileLock(self._file.with_name("lock"), mode=0o666))
            yield
