"""The few methods of a trainer that must know of the layout. Its loops are its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from shardwright.errors import OptionError
from shardwright.parallel.api.functions import restore
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.api.planning import with_defaults
from shardwright.parallel.hf_trainer.arguments import refuse_arguments, refuse_losses_over_rows, take_options
from shardwright.parallel.hf_trainer.checkpoints import Checkpoints, unwrapped
from shardwright.parallel.hf_trainer.loader import SHARE, without_fillers_labels
from shardwright.parallel.hf_trainer.model import TrainerModel
from shardwright.parallel.hf_trainer.own_loss import adapt_own_loss
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.parallel.step.microbatches import ITEMS
from shardwright.parallel.step.optimizers import require_elementwise
from shardwright.parallel.step.passes import MARK

if TYPE_CHECKING:
    from transformers import TrainingArguments

_Trainer = TypeVar("_Trainer")


def parallel_trainer(cls: type[_Trainer]) -> type[_Trainer]:
    """A subclass of `cls`, a transformers `Trainer` or one of its subclasses, that shards its model.

    It also takes `layout`, `options` and `policy`. Start it on each rank, as torchrun does. Batch sizes count each
    data-parallel rank's examples, and training goes as it would in one process with the global batch.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise OptionError(f"parallel_trainer takes a class of trainer, such as transformers.Trainer, not {cls!r}.")
    kind: Any = cls
    return kind if issubclass(kind, _ParallelTrainer) else _subclass(kind)


@functools.cache
def _subclass(cls: Any) -> Any:
    return type(cls.__name__, (_ParallelTrainer, cls), {"__doc__": cls.__doc__})


class _ParallelTrainer(Checkpoints):
    def __init__(
        self,
        *args: object,
        layout: Layout | None = None,
        options: Options | None = None,
        policy: Policy | None = None,
        **kwargs: object,
    ) -> None:
        self._layout, self._options = with_defaults(layout, options)
        self._policy = policy
        self._sharded_model: TrainerModel | None = None
        for given in (*args, *kwargs.values()):
            if isinstance(given, ParallelModel):
                raise OptionError("parallel_trainer shards the model itself. Pass the plain model, and layout=.")
            if isinstance(given, transformers.TrainingArguments):
                refuse_arguments(given, kwargs.get("model_init"))
                refuse_losses_over_rows(given, self._layout)
            if isinstance(given, torch.nn.Module) and MARK in vars(core_of(given)):  # An earlier trainer's.
                restore(given)
        super().__init__(*args, **kwargs)
        self._sharded()

    def _sharded(self) -> TrainerModel:
        """The model is sharded as late as possible: a trainer may first add adapters or tokens to it, and copy it."""
        if self._sharded_model is None:
            refuse_arguments(self.args, self.model_init)
            names = {parameter: name for name, parameter in self.model.named_parameters()}
            options = take_options(self.args, self.model, self._options)
            self._sharded_model = TrainerModel(self.model, self._layout, options, self._policy, trains=True)
            if isinstance(reference := getattr(self, "ref_model", None), torch.nn.Module):
                options = take_options(self.args, reference, options)
                TrainerModel(reference.requires_grad_(False), self._layout, options, self._policy, trains=False)
            if self._layout.dp > 1:
                adapt_own_loss(self, self._sharded_model)
            if self.optimizer:
                for group in self.optimizer.param_groups:
                    group["params"] = [self.model.get_parameter(names[p]) if p in names else p for p in group["params"]]
        return self._sharded_model

    def create_accelerator_and_postprocess(self) -> None:
        from shardwright.parallel.hf_trainer.accelerator import LayoutAccelerator  # It needs the accelerate package.

        super().create_accelerator_and_postprocess()
        LayoutAccelerator.adopt(self.accelerator, self._layout.dp, self._sharded)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Each rank moves its share alone."""

    def _has_mixed_mesh_grads(self, model: torch.nn.Module) -> bool:
        return False

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self._layout.dp

    def create_optimizer(self, *args: object, **kwargs: object) -> object:
        held = set(self._sharded().parallel._executor.shards.parameters())
        absent = [p for p in self.model.parameters() if p.requires_grad and p not in held]
        for parameter in absent:  # So that every stage has the same groups.
            parameter.requires_grad_(False)
        try:
            optimizer = super().create_optimizer(*args, **kwargs)
        finally:
            for parameter in absent:
                parameter.requires_grad_(True)
        require_elementwise(unwrapped(self.optimizer))
        return optimizer

    def _get_num_items_in_batch(self, batch_samples: list[object], device: torch.device) -> Tensor | int | None:
        with self._sharded().outside_batch():
            return super()._get_num_items_in_batch(list(map(without_fillers_labels, batch_samples)), device)

    def training_step(self, model: torch.nn.Module, inputs: Any, *args: object, **kwargs: object) -> Tensor:
        sharded = self._sharded()
        stock = type(self).compute_loss is transformers.Trainer.compute_loss
        plain = stock and self.compute_loss_func is None and self.label_smoother is None
        with sharded.outside_batch(), sharded.batch(inputs.get(SHARE), training=True, plain=plain):
            sharded.counted = (args[0] if args else kwargs.get(ITEMS)) is not None
            super().training_step(model, _without_share(inputs), *args, **kwargs)
        if self.accelerator.sync_gradients:
            sharded.end_accumulation()
        return sharded.loss.to(self.args.device)

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *args: object, **kwargs: object) -> object:
        sharded = self._sharded()
        editor = Editor()
        sharded.counted = False
        self._note_last_batch(inputs)
        if ITEMS in inspect.signature(self.compute_loss).parameters and sharded.mesh.dp.size > 1:
            editor.set(self, "compute_loss", functools.partial(self._counted_loss, self.compute_loss, inputs))
            editor.set(self, "current_gradient_accumulation_steps", 1)
        try:
            with sharded.batch(inputs.get(SHARE)):
                loss, *rest = super().prediction_step(model, _without_share(inputs), *args, **kwargs)
        finally:
            editor.undo()
        if loss is not None:  # The loop repeats it for each example that a rank may have, and gathers those.
            group = sharded.mesh.dp
            loss = group.all_reduce(sharded.term(loss.detach()))
            loss = loss if group.size == 1 else loss.repeat(0 if group.rank else group.size)
        return loss, *rest

    def _note_last_batch(self, inputs: Any) -> None:
        """A stream's length is not known, so the loop would weigh its last batch as a full one."""
        state = self.accelerator.gradient_state
        if state.end_of_dataloader and state.remainder < 0:
            share = inputs.get(SHARE)
            state.active_dataloader.remainder = share.total if share else find_batch_size(inputs) or -1

    def _counted_loss(
        self, compute_loss: Callable[..., object], batch: object, /, *args: object, **kwargs: object
    ) -> object:
        """A mean over one rank's labels is no part of the mean over all, so evaluation counts them as training does."""
        items = self._get_num_items_in_batch([batch], self.args.device)
        self._sharded().counted = items is not None
        return compute_loss(*args, **{**kwargs, ITEMS: items})

    def evaluation_loop(self, *args: object, **kwargs: object) -> object:
        with self._sharded().outside_batch():
            return super().evaluation_loop(*args, **kwargs)


def _without_share(inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != SHARE}
