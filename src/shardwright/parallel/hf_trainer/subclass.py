"""The few methods of a trainer that must know of the layout. Its loops are its own."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from shardwright.common.processes import world_group
from shardwright.errors import OptionError
from shardwright.parallel.api.first_rank import first_on_meta, lacks_weights
from shardwright.parallel.api.functions import restore
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.api.planning import with_defaults
from shardwright.parallel.comm.mesh import training_on
from shardwright.parallel.hf_trainer.arguments import (
    has_stock_loss,
    has_users_loss,
    loads_by_rank,
    refuse_arguments,
    refuse_trainer,
    take_options,
)
from shardwright.parallel.hf_trainer.checkpoints import Checkpoints, unwrapped
from shardwright.parallel.hf_trainer.model import TrainerModel
from shardwright.parallel.hf_trainer.own_gathers import RefusedGathers
from shardwright.parallel.hf_trainer.sharing import SHARE, Sharing
from shardwright.parallel.hf_trainer.teacher import Teacher
from shardwright.parallel.layers.criterion import IGNORED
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
    data-parallel rank's examples, and training goes as it would in one process with the global batch. With
    `average_over_ranks=True`, each such rank computes the loss on its own examples instead, as under DDP.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise OptionError(f"parallel_trainer takes a class of trainer, such as transformers.Trainer, not {cls!r}.")
    refuse_trainer(cls)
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
        average_over_ranks: bool = False,
        **kwargs: object,
    ) -> None:
        self._layout, self._options = with_defaults(layout, options)
        self._policy = policy
        if not isinstance(average_over_ranks, bool):
            raise OptionError(f"average_over_ranks must be True or False, not {average_over_ranks!r}.")
        self._averages = average_over_ranks
        self._sharing = Sharing(self._layout.dp, by_rank=average_over_ranks and self._layout.dp > 1)
        self._sharded_model: TrainerModel | None = None
        self._teachers: list[torch.nn.Module] = []
        self._has_prepared_data = False
        self._has_trained = False
        self._has_prepared_evaluation = False
        self._stays_on_host = False
        for given in (*args, *kwargs.values()):
            if isinstance(given, ParallelModel):
                raise OptionError("parallel_trainer shards the model itself. Pass the plain model, and layout=.")
            if isinstance(given, transformers.TrainingArguments):
                refuse_arguments(given, kwargs.get("model_init"))
            if isinstance(given, torch.nn.Module) and MARK in vars(core_of(given)):  # An earlier trainer's.
                restore(given)
        super().__init__(*args, **kwargs)
        self._sharded()

    def _sharded(self) -> TrainerModel:
        """The model is sharded as late as possible: a trainer may first add adapters or tokens to it, and copy it."""
        if self._sharded_model is None:
            refuse_arguments(self.args, self.model_init)
            self._parameter_count = self.model.num_parameters(exclude_embeddings=True)
            names = {parameter: name for name, parameter in self.model.named_parameters() if self.optimizer}
            self._sharded_model = self._shard(self.model, trains=True)
            self._choose_sharing()
            if isinstance(reference := getattr(self, "ref_model", None), torch.nn.Module):
                self._shard(reference.requires_grad_(False), trains=False)
            while self._teachers:
                self._add_teacher(self._teachers.pop())
            if self.optimizer:
                for group in self.optimizer.param_groups:
                    group["params"] = [self.model.get_parameter(names[p]) if p in names else p for p in group["params"]]
        return self._sharded_model

    def _shard(self, model: Any, trains: bool) -> TrainerModel:
        options = take_options(self.args, model, self._options)
        if absent := world_group().broadcast_object(first_on_meta(model)):
            raise lacks_weights(absent)
        with training_on(self.args.device):
            return TrainerModel(model, self._layout, options, self._policy, self._sharing, trains)

    def _add_teacher(self, model: torch.nn.Module) -> None:
        """The trainer has given its accelerator a model that it will only call."""
        if self._sharded_model is None:
            self._teachers.append(model)
        elif not any(MARK in vars(each) for each in model.modules()):
            rewritten = self._sharded_model.parallel._executor.rewritten
            Teacher(model, rewritten.state.mesh, self._sharing, rewritten.design.options.precision, rewritten.editor)

    def _choose_sharing(self) -> None:
        self._sharing.users_loss = has_users_loss(self)
        if self._layout.dp > 1 and not self._averages:
            self._sharing.by_rank = loads_by_rank(self, self._sharded().has_one_mean)

    def create_accelerator_and_postprocess(self) -> None:
        from shardwright.parallel.hf_trainer.accelerator import LayoutAccelerator  # It needs the accelerate package.

        super().create_accelerator_and_postprocess()
        LayoutAccelerator.adopt(self.accelerator, self._sharing, self._sharded, self._add_teacher)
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

    @contextlib.contextmanager
    def _global_sizes(self, *given: object) -> Iterator[None]:
        """Enclose code that goes by the batch sizes in `given`, to pair, group or weigh the examples."""
        editor = Editor()
        for args in (each for each in given if isinstance(each, transformers.TrainingArguments)):
            for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
                editor.set(args, name, getattr(args, name) * self._layout.dp)
        try:
            yield
        finally:
            editor.undo()

    def _get_train_sampler(self, *args: object, **kwargs: object) -> object:
        with self._global_sizes(self.args):
            return super()._get_train_sampler(*args, **kwargs)

    def _get_eval_sampler(self, *args: object, **kwargs: object) -> object:
        with self._global_sizes(self.args):
            return super()._get_eval_sampler(*args, **kwargs)

    def _prepare_dataset(self, *args: object, **kwargs: object) -> object:
        """TRL's trainers call this, also for a dataset that `evaluate` is given."""
        with self._global_sizes(*args, *kwargs.values()):
            return super()._prepare_dataset(*args, **kwargs)

    def _precompute_ref_logps(self, *args: object, **kwargs: object) -> object:
        """TRL's trainers call this to run the reference on a whole dataset."""
        with self._sharing.changed(in_step=True):
            return super()._precompute_ref_logps(*args, **kwargs)

    def get_train_dataloader(self) -> object:
        self._choose_sharing()
        prepared: list[Any] = []
        self.accelerator.training_loaders = prepared
        try:
            loader = super().get_train_dataloader()
        finally:
            self.accelerator.training_loaders = None
        self._has_prepared_data = bool(prepared)
        if self._is_plain():
            for each in prepared:
                each.device = None
        return loader

    def get_eval_dataloader(self, *args: object, **kwargs: object) -> object:
        self._choose_sharing()
        return super().get_eval_dataloader(*args, **kwargs)

    def _is_plain(self) -> bool:
        """Whether only the model reads a training batch. It then stays on the host, where the padding is found."""
        return has_stock_loss(self, "Trainer")

    def _prepare_inputs(self, inputs: Any) -> object:
        return inputs if self._stays_on_host and inputs else super()._prepare_inputs(inputs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: object, **kwargs: object) -> object:
        if self._has_prepared_data:
            same_batch = functools.partial(self.accelerator.same_batch, on_host=self._is_plain())
            epoch_iterator = map(same_batch, epoch_iterator)
        with self._sharing.changed(in_step=True):  # A trainer may generate its examples here.
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[object], device: torch.device) -> Tensor | int | None:
        with self._sharing.changed(share=None):
            return super()._get_num_items_in_batch(list(map(_without_fillers_labels, batch_samples)), device)

    def training_step(self, model: torch.nn.Module, inputs: Any, *args: object, **kwargs: object) -> Tensor:
        sharded = self._sharded()
        plain = self._is_plain()
        self._stays_on_host = plain
        try:
            with self._sharing.changed(share=inputs.get(SHARE)), sharded.batch(training=True, plain=plain):
                sharded.counted = (args[0] if args else kwargs.get(ITEMS)) is not None
                with self._watching_first_step(plain):
                    loss = super().training_step(model, _without_share(inputs), *args, **kwargs)
        finally:
            self._stays_on_host = False
        if self.accelerator.sync_gradients:
            sharded.end_accumulation()
        if self._sharing.by_rank:
            loss = sharded.loss
            self._leave_to_count(inputs)
        return loss.to(self.args.device)

    def _watching_first_step(self, plain: bool) -> contextlib.AbstractContextManager[object]:
        compiles = self._options.compile or self.args.torch_compile  # The mode would be traced, and all compiled twice.
        is_watched = self._sharing.splits_calls and not (plain or compiles or self._has_trained)
        self._has_trained = True
        return RefusedGathers() if is_watched else contextlib.nullcontext()

    def _leave_to_count(self, inputs: Any) -> None:
        """The loop goes on to count this rank's tokens. A filler has none, and one process pads all rows alike."""
        name = getattr(self.model, "main_input_name", "input_ids")
        if SHARE not in inputs or name not in inputs:
            return
        if self.args.include_num_input_tokens_seen == "all" and "attention_mask" in inputs:
            inputs[name] = self.accelerator.pad_across_processes(inputs[name].to(self.args.device), dim=1)
        if not inputs[SHARE].own:
            inputs.update({each: inputs[each][:0] for each in (name, "attention_mask") if each in inputs})

    def store_flos(self) -> None:
        """The trainer adds up all ranks' operations, which each has counted from the parameters that it holds."""
        held = self.model.num_parameters(exclude_embeddings=True)
        copies = self._sharded().mesh.world.size / (self._layout.dp if self._sharing.by_rank else 1)
        self.current_flos *= self._parameter_count / max(held, 1) / copies
        super().store_flos()

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *args: object, **kwargs: object) -> object:
        sharded = self._sharded()
        group = sharded.mesh.dp
        editor = Editor()
        sharded.counted = False
        if self._has_prepared_evaluation:
            inputs.update(self.accelerator.same_batch(inputs))
        self._note_last_batch(inputs)
        self._sharing.share = inputs.get(SHARE)  # It holds while the loop gathers this step's results.
        if self._sharing.by_rank and ITEMS in inspect.signature(self.compute_loss).parameters:
            editor.set(self, "compute_loss", functools.partial(self._counted_loss, self.compute_loss, inputs))
            editor.set(self, "current_gradient_accumulation_steps", 1)
        try:
            with sharded.batch():
                loss, *rest = super().prediction_step(model, _without_share(inputs), *args, **kwargs)
        finally:
            editor.undo()
        if loss is not None and self._sharing.by_rank:  # The loop repeats it for each example, and gathers those.
            loss = group.all_reduce(sharded.term(loss.detach())).repeat(0 if group.rank else 1)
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

    def evaluation_loop(self, dataloader: Any, *args: object, **kwargs: object) -> object:
        editor = Editor()
        editor.set(self, "_has_prepared_evaluation", getattr(dataloader, "_is_accelerate_prepared", False))
        try:
            with self._sharing.changed(share=None), self._global_sizes(self.args):
                return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            editor.undo()


def _without_fillers_labels(batch: Any) -> Any:
    """`batch` with no label to count, if it only keeps its rank in step."""
    if SHARE not in batch or batch[SHARE].own:
        return batch
    blanks = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return {**batch, **{name: torch.full_like(batch[name], IGNORED) for name in blanks}}


def _without_share(inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != SHARE}
