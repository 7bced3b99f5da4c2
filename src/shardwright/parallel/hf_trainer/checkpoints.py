"""A trainer's methods that save and load, which assume that every process has the whole model."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import StorageError
from shardwright.parallel.checkpoint.loading import read_into
from shardwright.parallel.rewrite.editor import Editor

_STATE = "shardwright"  # Within a trainer's checkpoint: ours, with the optimiser's state.
_Base: Any = object


class Checkpoints(_Base):
    """A mixin that stands before a `Trainer`. Its subclass gives `_sharded()`, whose `parallel` is the model."""

    def save_model(self, output_dir: str | None = None, *args: object, **kwargs: object) -> None:
        self._sharded().parallel.save_pretrained(output_dir or self.args.output_dir)
        editor = Editor()
        editor.set(self.model, "save_pretrained", lambda *args, **kwargs: None)
        try:
            super().save_model(output_dir, *args, **kwargs)  # The tokenizer and the arguments, and any upload.
        finally:
            editor.undo()
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save:  # As the trainer does, write over an earlier run's checkpoint of this step.
            shutil.rmtree(Path(output_dir, _STATE), ignore_errors=True)
        parallel = self._sharded().parallel
        parallel.save_checkpoint(Path(output_dir, _STATE), unwrapped(self.optimizer), self.lr_scheduler.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and Path(checkpoint, _STATE).is_dir():
            state = self._sharded().parallel.load_checkpoint(Path(checkpoint, _STATE), unwrapped(self.optimizer))
            self.lr_scheduler.load_state_dict(state)
        elif checkpoint and Path(checkpoint, "scheduler.pt").exists():
            raise StorageError(
                f"resume_from_checkpoint: {checkpoint} has the optimiser of a trainer that was not parallel, which "
                "cannot be read. Load it as the model, and start a new run."
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        read_into(self._sharded().parallel._executor.shards, self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()  # The first rank goes on to remove checkpoints.


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """The optimiser within accelerate's wrapper."""
    return optimizer.optimizer if hasattr(optimizer, "_is_accelerate_prepared") else optimizer
