"""A run's output folder: what marks it as ours, its metrics and its checkpoints. Only rank 0 changes it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from shardwright.errors import OptionError, StorageError

_VERSION = 1
_LOCK_SECONDS = 5
_CHECKPOINT = re.compile(r"step-(\d+)")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write at `path` into a message."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. "
            "Make room or choose another --output; --resume continues from the last checkpoint."
        ) from None


class RunFolder:
    """The folder that `--output` names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.adapter = path / "adapter"
        self._checkpoints = path / "checkpoints"
        self._weights = path / "model.safetensors"
        self._lock = path / ".run.lock"
        self._new_record = path / ".run.json"

    def earlier_run(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """The record of the run to continue, if any. Refuses a folder whose content we were not asked to touch."""
        with writing(self.path):
            if not self.path.exists() or not set(self.path.iterdir()) - {self._lock, self._new_record} or overwrite:
                return None
        record, checkpoints = self._read_record(), self.checkpoints()
        if record is None and not (checkpoints and self.record.exists()):
            raise OptionError(
                f"{self.path} is not empty, and holds no run to resume. "
                "Choose another --output, or add --overwrite to write into it."
            )
        if not resume:
            raise OptionError(
                f"{self.path} holds another run. Add --resume to continue it or --overwrite to discard it, "
                "or choose another --output."
            )
        if not checkpoints:
            if self._weights.exists():
                raise OptionError(
                    f"The run in {self.path} has finished, and has no checkpoint to go on from. "
                    f"To train it further, give --model {self.path} and another --output."
                )
            return None
        if record is None:
            raise StorageError(f"{self.record} is damaged. Restore it, or start again with --overwrite.")
        if (version := record["version"]) != _VERSION:
            raise StorageError(f"{self.record} has format {version}, and this release reads {_VERSION}. Upgrade.")
        return record

    def _read_record(self) -> dict[str, Any] | None:
        """None if it is missing, damaged, or another program's file of that name."""
        try:
            record = json.loads(self.record.read_bytes())
        except (OSError, ValueError):
            return None
        return record if isinstance(record, dict) and {"version", "settings"} <= record.keys() else None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when the process dies."""
        lock = filelock.FileLock(self._lock, timeout=_LOCK_SECONDS)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StorageError(f"Another run is using {self.path}. Stop it, or choose another --output.") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, record: Mapping[str, Any]) -> None:
        """Start a new run, in place of any that was here."""
        with writing(self.path):
            if self.record.exists():
                for checkpoint in self.checkpoints():
                    _remove(checkpoint)
                for damaged in self._checkpoints.glob("step-*.damaged"):
                    shutil.rmtree(damaged)
                self._remove_partial_saves()
                for file in (*self.tensorboard.glob("events.out.tfevents.*"), *self.adapter.glob("adapter_*")):
                    file.unlink()
                self._weights.unlink(missing_ok=True)
            _write_through(self._new_record, json.dumps({"version": _VERSION, **record}), "w")
            self._new_record.replace(self.record)

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint after `step` belongs."""
        return self._checkpoints / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The complete checkpoints, newest first."""
        found = [(int(m[1]), path) for path in self._checkpoints.glob("*") if (m := _CHECKPOINT.fullmatch(path.name))]
        return [path for _, path in sorted(found, reverse=True)]

    def rewind(self, step: int) -> None:
        """Forget what came after `step`: metrics, half-written saves, and checkpoints that would not load."""
        with writing(self.path):
            self._checkpoints.mkdir(exist_ok=True)
            self._remove_partial_saves()
            for path in self.checkpoints():
                if int(path.name.removeprefix("step-")) > step:
                    aside = path.with_name(f"{path.name}.damaged")
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(aside)
            with open(self.metrics, "a+b") as file:
                file.seek(0)
                file.truncate(sum(len(line) for _, line in zip(range(step), file, strict=False)))

    def _remove_partial_saves(self) -> None:
        for partial in (
            *self._checkpoints.glob(".step-*"),
            *self.path.glob(".saving-*"),
            *self.adapter.glob(".saving-*"),
        ):
            shutil.rmtree(partial)

    def log(self, metrics: Mapping[str, Any], durable: bool) -> None:
        """Add a step's line. It must be `durable` before a checkpoint, since a resume will not write it again."""
        plain = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with writing(self.metrics):
            _write_through(self.metrics, json.dumps(plain), "a", durable)

    def prune(self, keep: int) -> None:
        """Remove all but the newest checkpoints."""
        with writing(self._checkpoints):
            for path in self.checkpoints()[keep:]:
                _remove(path)


def _remove(checkpoint: Path) -> None:
    # Under its own name, a half-removed checkpoint would pass for a damaged one.
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def _write_through(path: Path, line: str, mode: str, durable: bool = True) -> None:
    with open(path, mode, encoding="utf-8") as file:
        file.write(line + "\n")
        if durable:
            file.flush()
            os.fsync(file.fileno())
