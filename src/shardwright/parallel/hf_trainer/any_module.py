"""Training a module that is no transformers model, such as one of sentence-transformers, or of the user's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import DataError, OptionError
from shardwright.parallel.checkpoint import resume
from shardwright.parallel.hf_trainer.checkpoints import _STATE, Checkpoints
from shardwright.parallel.hf_trainer.model import TrainerModel
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.step import batches
from shardwright.parallel.step.gathered import whole
from shardwright.parallel.step.open_step import OpenStep
from shardwright.parallel.trees import Batch, map_tensors


class ModuleModel(TrainerModel):
    """A sharded module whose calls share themselves out. A loss may use any of its methods, parts and parameters."""

    _in_loss = False

    @contextlib.contextmanager
    def batch(self, training: bool = False, plain: bool = False) -> Iterator[None]:
        state = self._rewritten.state
        state.global_batch = not self._sharing.by_rank
        try:
            with super().batch(training):
                yield
        finally:
            state.global_batch = False

    def compute_loss(self, compute: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call the trainer's `compute_loss`, with the weights that are outside the layers gathered."""
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        if self._sharing.splits_calls and isinstance(inputs, Mapping):
            digests = self.mesh.dp.all_gather_object(batches.digest([inputs]))
            if len(set(digests)) > 1:
                raise DataError(
                    "The dp ranks have different batches, but each must have the global one. Pass a data loader of "
                    "your own through self.accelerator.prepare, and give it no DistributedSampler."
                )
        if self._open is None and self._stack is not None:
            step = OpenStep(self._executor, self._training, self._sharing.is_filler)
            self._open = self._stack.enter_context(step.running())
        before = self._in_loss
        self._in_loss = True
        try:
            return self._executor.sharding.run(functools.partial(compute, *args, **kwargs))
        finally:
            self._in_loss = before

    def _forward(self, names: list[str], forward: Forward, /, *args: object, **kwargs: object) -> object:
        return super()._forward([], functools.partial(self._as_called, forward), args=args, kwargs=kwargs)

    def _as_called(self, forward: Forward, args: tuple[object, ...], kwargs: Batch) -> object:
        outputs = forward(*args, **kwargs)
        # Outside `compute_loss`, FSDP hooks these tensors, and it cannot hook a stand-in.
        return outputs if self._in_loss or not torch.is_grad_enabled() else map_tensors(whole, outputs)

    def _call(self, step: OpenStep, forward: Forward, inputs: Batch) -> object:
        outputs, _ = step.call(forward, inputs)
        if self._rewritten.design.options.precision == "fp32":
            return outputs
        return map_tensors(lambda t: t.float() if t.is_floating_point() else t, outputs)  # As accelerate does.


class ModuleTrainer:
    """A mixin that stands before `_ParallelTrainer`. For a transformers model it does nothing."""

    def _has_module(self: Any) -> bool:
        return isinstance(self._sharded(), ModuleModel)

    @contextlib.contextmanager
    def _around_loss(self: Any) -> Iterator[None]:
        editor = Editor()
        if self._has_module():
            around = functools.partial(self._sharded().compute_loss, self.compute_loss)
            editor.set(self, "compute_loss", functools.update_wrapper(around, self.compute_loss))
        try:
            yield
        finally:
            editor.undo()

    def training_step(self: Any, *args: object, **kwargs: object) -> object:
        with self._around_loss():
            return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self: Any, *args: object, **kwargs: object) -> object:
        with self._around_loss():
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def evaluation_loop(self: Any, *args: object, **kwargs: object) -> object:
        """An evaluator of sentence-transformers makes other calls on each rank, so all weights are gathered for it."""
        loop = functools.partial(super().evaluation_loop, *args, **kwargs)  # type: ignore[misc]
        if not (self._has_module() and getattr(self, "evaluator", None)):
            return loop()
        sharding = self._sharded().parallel._executor.sharding
        with torch.no_grad(), sharding.step(backward=False):
            return sharding.run_gathered(loop)

    def get_batch_sampler(self: Any, dataset: object, batch_size: int, *args: object, **kwargs: object) -> object:
        """sentence-transformers draws its batches with this. It keeps duplicates out of the global batch, then."""
        if not self._sharing.by_rank:
            batch_size *= self._layout.dp
            self.accelerator.has_global_samplers = True
        return super().get_batch_sampler(dataset, batch_size, *args, **kwargs)  # type: ignore[misc]

    def _before_first_step(self: Any) -> None:
        if self._has_module() and self.args.load_best_model_at_end and self.args.save_only_model:
            raise OptionError(f"For a {type(self.model).__name__}, load_best_model_at_end needs save_only_model off.")
        super()._before_first_step()  # type: ignore[misc]

    def _without_weights(self: Any, *args: object, **kwargs: object) -> None:
        editor = Editor()
        if self._has_module():
            editor.set(self.model, "state_dict", dict)
        try:
            super()._without_weights(*args, **kwargs)  # type: ignore[misc]
        finally:
            editor.undo()

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The trainer's own method runs on rank 0, which has the whole module meanwhile."""
        if not self._has_module():
            return super().save_model(output_dir, _internal_call)  # type: ignore[misc]
        folder = Path(self._destination(str(Path(output_dir or self.args.output_dir).expanduser())))
        save = super(Checkpoints, self).save_model  # type: ignore[misc]
        with self._sharded().parallel._saver.saving(folder, write=lambda staging: save(str(staging), True)):
            pass
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: object = None) -> None:
        if self._has_module():
            resume.load_weights(Path(resume_from_checkpoint, _STATE), self._shards)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]
