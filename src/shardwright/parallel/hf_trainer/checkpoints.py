"""A trainer's methods that save and load, which assume that every process has the whole model."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState, TrainerState

from shardwright.errors import StorageError
from shardwright.parallel.checkpoint import resume
from shardwright.parallel.checkpoint.loading import read_into
from shardwright.parallel.checkpoint.shards import Shards
from shardwright.parallel.hf_trainer.control import SharedControl
from shardwright.parallel.rewrite.editor import Editor

_STATE = "shardwright"  # Within a trainer's checkpoint: ours, with the optimiser's state.
_PROGRESS = "trainer_state.json"  # The file that a trainer writes last.
_OPTIMIZER = "optimizer.pt"
_SCHEDULER = "scheduler.pt"
_STAGING = "_saving"  # A trainer neither uploads a folder with such a name, nor takes it for a checkpoint.
_TRAINERS_OWN = (_STATE, _OPTIMIZER, _SCHEDULER, "rng_state*", "model*.safetensors*", "adapter_*")
_LARGEST_NOTICE = 2**12


class _Notice:
    """A stock trainer that finds no optimizer.pt starts a fresh optimiser. One that loads this fails with the reason.

    Of the few things that torch's safe loader calls, `torch.device` quotes its argument in its error.
    """

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return torch.device, (
            "This checkpoint keeps its optimiser in shardwright/, which a plain Trainer cannot read. Resume it with "
            "shardwright.parallel_trainer(Trainer), on any number of processes, or load it as the model of a new run.",
        )


class Checkpoints(SharedControl):
    """A mixin that stands before a `Trainer`. Its subclass gives `_sharded()`, whose `parallel` is the model."""

    _staged: Path | None = None  # The checkpoint that is being written, under another name.

    @property
    def _shards(self) -> Shards:
        return self._sharded().parallel._executor.shards

    def train(self, *args: object, **kwargs: object) -> object:
        if given := args[0] if args else kwargs.get("resume_from_checkpoint"):
            with self._shards.together("find the checkpoint"):
                found = _resumable(given, Path(self.args.output_dir))
            if args:
                args = (found, *args[1:])
            else:
                kwargs["resume_from_checkpoint"] = found
        lender = self._sharded().parallel._saver.lender
        if lender:
            lender.expect_a_save(False)
        result = super().train(*args, **kwargs)
        if lender:
            lender.expect_a_save(True)
        return result

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: object) -> object:
        """Early releases of transformers 5 would resume with the checkpoint's rows for a rank, whatever `dp` is now."""
        return super()._inner_training_loop(batch_size=self.args.train_batch_size, **kwargs)

    def _before_first_step(self) -> None:
        """Rehearse a save, so that what would fail at the first checkpoint, or at the end, fails now."""
        args = self.args
        shards = self._shards
        optimizer = unwrapped(self.optimizer)
        checkpoints = args.save_strategy != "no"
        folder = Path(args.output_dir, _STAGING) if checkpoints else Path(tempfile.mkdtemp())
        action = f"save to {args.output_dir}, so training does not start"
        size = 0
        try:
            with shards.together(action):
                if args.should_save:
                    _make_empty(folder)
                    size += self._sharded().parallel._saver.rehearse(folder)
                if args.should_save and checkpoints:
                    self._without_weights(transformers.Trainer._save, self, str(folder))
                    stateful = [each for each in self.callback_handler.callbacks if isinstance(each, ExportableState)]
                    TrainerState(stateful_callbacks=stateful).save_to_json(str(folder / _PROGRESS))
            with shards.together(action):
                if checkpoints and not args.save_only_model:
                    size += resume.rehearse(folder, shards, optimizer, self.lr_scheduler.state_dict())
            size = sum(shards.mesh.world.all_gather_object(size))
            with shards.together(action):
                if args.should_save and checkpoints:
                    _require_room(folder, size)
        finally:
            if args.should_save or not checkpoints:
                shutil.rmtree(folder, ignore_errors=True)

    def save_model(self, output_dir: str | None = None, *args: object, **kwargs: object) -> None:
        folder = self._destination(os.path.expanduser(output_dir or self.args.output_dir))
        with self._sharded().parallel._saver.saving(Path(folder)):
            # The tokenizer and the arguments, and any upload.
            self._without_weights(super().save_model, output_dir and folder, *args, **kwargs)

    def _without_weights(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        editor = Editor()
        editor.set(self.model, "save_pretrained", lambda *args, **kwargs: None)
        try:
            save(*args, **kwargs)
        finally:
            editor.undo()

    def _destination(self, folder: str) -> str:
        """Where to write what the trainer means for `folder`."""
        return str(self._staged.with_name(_STAGING)) if Path(folder) == self._staged else folder

    def _save_checkpoint(self, model: torch.nn.Module, trial: object, *args: object, **kwargs: object) -> None:
        """The trainer's own method runs, with its files sent to a folder that gets its name with the last of them."""
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        staging = folder.with_name(_STAGING)
        with self._shards.together(f"write the checkpoint {folder}"):
            if self.args.should_save:
                _make_empty(staging)
        if self.state.best_global_step == self.state.global_step:  # The trainer would look whether it exists.
            self.state.best_model_checkpoint = str(folder)
        editor = Editor()
        editor.set(self, "_staged", folder)
        editor.set(self.state, "save_to_json", functools.partial(self._finish_checkpoint, folder))
        try:
            super()._save_checkpoint(model, trial, *args, **kwargs)
        finally:
            editor.undo()
            if self.args.should_save:
                shutil.rmtree(staging, ignore_errors=True)
        self.accelerator.wait_for_everyone()

    def _finish_checkpoint(self, folder: Path, path: str) -> None:
        if Path(path) != folder / _PROGRESS or self._staged is None:
            type(self.state).save_to_json(self.state, path)
            return
        staging = folder.with_name(_STAGING)
        try:
            type(self.state).save_to_json(self.state, str(staging / _PROGRESS))
            _put_in_place(staging, folder)
        except OSError as error:
            raise StorageError(f"Cannot write the checkpoint {folder}: {error}.") from error
        self._staged = None

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(self._destination(output_dir))
        schedule = self.lr_scheduler.state_dict()
        with self._shards.together(f"write the checkpoint {output_dir}"):
            if self.args.should_save:
                shutil.rmtree(folder / _STATE, ignore_errors=True)
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(_Notice(), folder / _OPTIMIZER)
                torch.save(schedule, folder / _SCHEDULER)
        self._sharded().parallel.save_checkpoint(folder / _STATE, unwrapped(self.optimizer), schedule)

    def _save_rng_state(self, output_dir: str) -> None:
        with self._shards.together(f"write the checkpoint {output_dir}"):  # Each rank has a file.
            super()._save_rng_state(self._destination(output_dir))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """On another number of processes all take the first rank's streams, as ranks that share a batch draw alike."""
        files = sorted(Path(checkpoint).glob("rng_state*.pth")) if checkpoint else []
        if len(files) in (0, self.args.world_size):
            super()._load_rng_state(checkpoint)
            return
        name = "rng_state.pth" if self.args.world_size == 1 else f"rng_state_{self.args.process_index}.pth"
        with tempfile.TemporaryDirectory() as folder:
            shutil.copyfile(files[0], Path(folder, name))
            super()._load_rng_state(folder)

    def _load_training_state(self, checkpoint: str | None) -> None:
        if checkpoint:
            state = self._sharded().parallel.load_checkpoint(Path(checkpoint, _STATE), unwrapped(self.optimizer))
            self.lr_scheduler.load_state_dict(state)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        read_into(self._shards, self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        if _has_our_state(folder):  # It has the weights as they were scored, not rounded to the saved model's type.
            resume.load_weights(folder / _STATE, self._shards)
        else:
            self._load_from_checkpoint(str(folder))
        self.accelerator.wait_for_everyone()  # The first rank goes on to remove checkpoints.


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """The optimiser within accelerate's wrapper."""
    return optimizer.optimizer if hasattr(optimizer, "_is_accelerate_prepared") else optimizer


def _resumable(given: Any, output: Path) -> str:
    """The checkpoint that was named, or for True the newest whole one. It must have an optimiser that we can read."""
    if given is True:
        whole = [file.parent for file in output.glob(f"checkpoint-*/{_PROGRESS}")]
        steps = {int(step): each for each in whole if (step := each.name.removeprefix("checkpoint-")).isdecimal()}
        if not steps:
            raise _NoCheckpoint(f"resume_from_checkpoint: {output} has no whole checkpoint.")
        given = steps[max(steps)]
    folder = Path(given)
    if not (folder / _PROGRESS).exists():
        raise _NoCheckpoint(f"resume_from_checkpoint: {folder} is not a whole checkpoint: it has no {_PROGRESS}.")
    if not _has_our_state(folder):
        has = (
            "the optimiser of a trainer that was not parallel, which cannot be read"
            if (folder / _SCHEDULER).exists()
            else "no optimiser, as save_only_model leaves none"
        )
        raise StorageError(f"resume_from_checkpoint: {folder} has {has}. Load it as the model, and start a new run.")
    return str(folder)


class _NoCheckpoint(StorageError, ValueError):
    """This error is also the trainer's own `ValueError`, on which scripts start a fresh run."""


def _has_our_state(folder: Path) -> bool:
    """A stock trainer may have written its own checkpoint over ours, and left our part of it."""
    stock = (folder / _OPTIMIZER).exists() and (folder / _OPTIMIZER).stat().st_size > _LARGEST_NOTICE
    return (folder / _STATE).is_dir() and not stock


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _require_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < size:  # Some network file systems give no sizes.
        raise StorageError(
            f"A checkpoint will take {size / 1e6:,.0f} MB, and the disk of {folder.parent} has {disk.free / 1e6:,.0f} "
            "MB free. Make room, or choose another output_dir."
        )


def _put_in_place(staging: Path, folder: Path) -> None:
    """Rename `staging`. As the trainer does, write over a checkpoint of this step, and keep other files in it."""
    resume.sync(*staging.rglob("*"), staging)
    earlier = folder.with_name(f"{_STAGING}-replaced")
    shutil.rmtree(earlier, ignore_errors=True)
    if folder.exists():
        for entry in folder.iterdir():
            if not (staging / entry.name).exists() and not any(fnmatchcase(entry.name, own) for own in _TRAINERS_OWN):
                copy: Any = shutil.copytree if entry.is_dir() else shutil.copy2
                copy(entry, staging / entry.name)
        folder.replace(earlier)
    staging.replace(folder)
    resume.sync(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)
