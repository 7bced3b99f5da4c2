"""A run's output folder: what in it is ours, its metrics, its checkpoints and its model. Only rank 0 changes it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from shardwright.common.files import write_whole
from shardwright.errors import OptionError, StorageError
from shardwright.store.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_PICKLED,
    ADAPTER_SAFETENSORS,
    CARD,
    CONFIG,
    MANIFEST,
    SAFETENSORS,
    TRAINING_CHECKPOINT,
)
from shardwright.store.tensors import INDEX_SUFFIX
from shardwright.tuning.run.config_file import config_text, is_unedited
from shardwright.tuning.run.record import RunRecord, damaged, parse, read_fields
from shardwright.tuning.tasks.pretrained import SIDE_FILES

PLOT = "curves.svg"
EVENTS_SUFFIX = ".shardwright"

_LOCK_SECONDS = 5
_CHECKPOINT = re.compile(r"step-(\d{6,})")
_SPARE_CARD = "model_card.md"
_CONFIG_FILES = ("run.yaml", "run.repeat.yaml")
_MODEL = (SAFETENSORS, CONFIG, *SIDE_FILES)
_ADAPTER = tuple(f"adapter/{name}" for name in (ADAPTER_CONFIG, ADAPTER_SAFETENSORS, *SIDE_FILES))
# No run writes these, and a loader could take them in place of what it does write.
_RIVALS = (SAFETENSORS + INDEX_SUFFIX, "model-*-of-*.safetensors", "pytorch_model*", "adapter_*", MANIFEST)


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
    """The folder that `--output` names.

    Attributes:
        staging: Where the model is written, until `publish` puts it in the folder itself.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.staging = path / ".model.partial"
        self._ready = path / ".model.ready"
        self._checkpoints = path / "checkpoints"
        self._lock = path / ".run.lock"
        self._new_record = path / ".run.json"

    def read_record(self) -> RunRecord | None:
        """The record of the run that is here, if there is one."""
        fields = read_fields(self.record)
        if fields is None and self.checkpoints() and self.record.exists():
            raise damaged(self.record, "it is not a run's record")
        return None if fields is None else parse(fields, self.record)

    def earlier_run(self, resume: bool, overwrite: bool, adapter: bool = False) -> RunRecord | None:
        """The record of the run to continue, if any. Refuses a folder whose content is not ours to touch."""
        with writing(self.path):
            if not self.path.exists() or not set(self.path.iterdir()) - {self._lock, self._new_record}:
                return None
        if not self._holds_run() and not overwrite:
            raise OptionError(
                f"{self.path} is not empty, and holds no run to resume. "
                "Choose another --output, or add --overwrite to write into it."
            )
        if not resume and not overwrite:
            raise OptionError(
                f"{self.path} holds another run. Add --resume to continue it or --overwrite to discard it, "
                "or choose another --output."
            )
        self._refuse_clashes(adapter)
        record = None if overwrite else self.read_record()
        if record is None or self.checkpoints():
            return record
        if self.has_model() and (record.version == 1 or record.model_step is not None):
            raise OptionError(
                f"The run in {self.path} has finished, and has no checkpoint to go on from. "
                f"To train it further, give --model {self.path} and another --output."
            )
        return None

    def _holds_run(self) -> bool:
        return read_fields(self.record) is not None or (self.record.exists() and bool(self.checkpoints()))

    def _refuse_clashes(self, adapter: bool) -> None:
        patterns = [*_MODEL, *_RIVALS, PLOT, _SPARE_CARD]
        if adapter:
            patterns += [*_ADAPTER, f"adapter/{ADAPTER_PICKLED}"]
        ours = {self.path / name for name in self._model_files()}
        if self._holds_run():
            ours.update(self.checkpoints())
        else:
            patterns += [self.record.name, self.metrics.name]
        found = [path for pattern in patterns for path in self.path.glob(pattern)]
        found += [path for path in self._checkpoints.glob("*") if _CHECKPOINT.fullmatch(path.name)]
        if theirs := sorted(path.relative_to(self.path).as_posix() for path in set(found) - ours):
            raise OptionError(
                f"{self.path} has {', '.join(theirs[:6])}, which no run in it wrote, and which this run would replace "
                "or be mistaken for. Move them away, or choose another --output."
            )

    def _model_files(self) -> list[str]:
        """The files of a finished model that a run of ours wrote here, and that are still ours."""
        if not self._holds_run():
            return []
        fields = read_fields(self.record) or {}
        if not isinstance(fields.get("files"), list):  # Version 1 did not list them, and damage may have lost the list.
            names = list(_MODEL)
            if isinstance(fields.get("settings"), dict) and fields["settings"].get("lora"):
                names += _ADAPTER
            return names if fields.get("version") == 1 else [*names, PLOT]
        # A list that was tampered with must not lead outside the folder.
        names = [name for name in fields["files"] if not os.path.isabs(name) and ".." not in Path(name).parts]
        card = self.path / CARD
        edited = card.is_file() and zlib.crc32(card.read_bytes()) != fields.get("card")
        return [name for name in names if name != CARD or not edited]

    def may_replace(self, folder: Path) -> bool:
        """Whether a run here could change or remove the model in `folder`."""
        here = self.path.resolve()
        there = folder.resolve()
        return there in (here, here / "adapter") or there.parent == here / self._checkpoints.name

    def has_model(self) -> bool:
        """Whether a finished model is here, be it an earlier run's."""
        return (self.path / SAFETENSORS).exists()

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

    def begin(self, record: RunRecord) -> None:
        """Start a new run, in place of any that was here. That run's model stays until `publish`."""
        with writing(self.path):
            self._move_model_in()
            record = dataclasses.replace(record, **self._ownership())
            if self._holds_run():
                for checkpoint in self.checkpoints():
                    _remove(checkpoint)
                for aside in self._checkpoints.glob("step-??????*.damaged"):
                    shutil.rmtree(aside)
                for file in self.tensorboard.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"):
                    file.unlink()
            self._write_record(record)

    def go_on(self, record: RunRecord) -> RunRecord:
        """Keep the recipe that a resumed run follows from here on. Returns it as it is stored."""
        with writing(self.path):
            self._move_model_in()
            earlier = read_fields(self.record) or {}
            same_type = earlier.get("settings", {}).get("save_dtype") == record.settings["save_dtype"]
            step = earlier.get("model_step") if same_type else None
            record = dataclasses.replace(record, **self._ownership(), model_step=step)
            self._write_record(record)
            self._write_config(record.settings | record.layout | record.options)
        return record

    def _write_config(self, settings: Mapping[str, Any]) -> None:
        """Write the config file that repeats the run. One that the user wrote or edited stays."""
        for path in (self.path / name for name in _CONFIG_FILES):
            if not path.exists() or (path.is_file() and is_unedited(path.read_bytes())):
                write_whole(path, config_text(settings))
                return

    def _ownership(self) -> dict[str, Any]:
        there = [name for name in self._model_files() if (self.path / name).exists()]
        return {"files": there, "card": (read_fields(self.record) or {}).get("card")}

    def _write_record(self, record: RunRecord) -> None:
        _write_through(self._new_record, record.text(), "w")
        self._new_record.replace(self.record)

    def publish(self, step: int) -> None:
        """Put the model in `staging`, which has the weights of `step`, in place of all of the one before."""
        with writing(self.path):
            record = self.read_record()
            card = zlib.crc32((self.staging / CARD).read_bytes())
            assert record is not None
            if (self.path / CARD).exists() and CARD not in self._model_files():
                (self.staging / CARD).rename(self.staging / _SPARE_CARD)
            new = sorted(
                path.relative_to(self.staging).as_posix() for path in self.staging.rglob("*") if path.is_file()
            )
            done = dataclasses.replace(record, files=new, model_step=step, card=card)
            _write_through(self.staging / self.record.name, done.text(), "w")
            # Until the move is over, the record must own both models' files.
            self._write_record(dataclasses.replace(record, files=sorted({*self._model_files(), *new})))
            self.staging.rename(self._ready)
            self._move_model_in()

    def _move_model_in(self) -> None:
        """Move the ready model into the folder. If `publish` is killed here, the next run ends the move."""
        if (done := read_fields(self._ready / self.record.name)) is not None:
            for name in set(self._model_files()) - set(done["files"]):
                (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Only an empty one goes.
                (self.path / "adapter").rmdir()
            for name in (*done["files"], self.record.name):
                if (self._ready / name).exists():
                    (self.path / name).parent.mkdir(exist_ok=True)
                    (self._ready / name).replace(self.path / name)
        shutil.rmtree(self._ready, ignore_errors=True)

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint after `step` belongs."""
        return self._checkpoints / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """Our complete checkpoints, newest first."""
        named = (path for path in self._checkpoints.glob("*") if _CHECKPOINT.fullmatch(path.name))
        ours = [path for path in named if (path / TRAINING_CHECKPOINT).exists() or (path / "extra.pt").exists()]
        return sorted(ours, key=step_of, reverse=True)

    def rewind(self, step: int) -> None:
        """Forget what came after `step`: metrics, half-written saves, and checkpoints that would not load."""
        with writing(self.path):
            self._checkpoints.mkdir(exist_ok=True)
            for pattern in (".step-??????*", "step-??????*.new"):
                for partial in self._checkpoints.glob(pattern):
                    shutil.rmtree(partial)
            for partial in (*self.path.glob(self.staging.name), *self.path.glob(".saving-*")):
                shutil.rmtree(partial)
            for path in self.checkpoints():
                if step_of(path) > step:
                    aside = path.with_name(f"{path.name}.damaged")
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(aside)
            with open(self.metrics, "a+b") as file:
                file.seek(0)
                file.truncate(sum(len(line) for _, line in zip(range(step), file, strict=False)))

    def log(self, metrics: Mapping[str, Any], durable: bool) -> None:
        """Add a step's line. It must be `durable` before a checkpoint, since a resume will not write it again."""
        plain = {key: value if value is not None and math.isfinite(value) else None for key, value in metrics.items()}
        with writing(self.metrics):
            _write_through(self.metrics, json.dumps(plain), "a", durable)

    def logged(self) -> list[dict[str, Any]]:
        """The whole lines of metrics.jsonl."""
        lines = []
        with contextlib.suppress(OSError), open(self.metrics, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    lines.append(json.loads(line))
        return lines

    def amend(self, step: int, metrics: Mapping[str, object]) -> None:
        """Add to the last line, which is that of `step`."""
        if (lines := self.logged()) and lines[-1]["step"] == step:
            with writing(self.metrics):
                os.truncate(self.metrics, self.metrics.read_bytes().rstrip().rfind(b"\n") + 1)
            self.log(lines[-1] | dict(metrics), durable=True)

    def prune(self, keep: int, bests: Collection[int] = ()) -> None:
        """Remove all but the newest checkpoints, and the one among `bests` that each of those takes for the best."""
        with writing(self._checkpoints):
            checkpoints = self.checkpoints()
            spared = {max((best for best in bests if best <= step_of(path)), default=-1) for path in checkpoints[:keep]}
            for path in checkpoints[keep:]:
                if step_of(path) not in spared:
                    _remove(path)


def step_of(checkpoint: Path) -> int:
    """The step after which a checkpoint was written."""
    return int(checkpoint.name.removeprefix("step-"))


def _remove(checkpoint: Path) -> None:
    # Under its own name, a half-removed checkpoint would pass for a damaged one.
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def _write_through(path: Path, line: str, mode: str, durable: bool = True) -> None:
    with open(path, mode, encoding="utf-8") as file:
        file.write(line + "\n")
        if durable:
            file.flush()
            os.fsync(file.fileno())
