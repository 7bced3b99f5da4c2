"""The few methods of a trainer that must know of the layout. Its loops are its own."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from shardwright.common.processes import world_group
from shardwright.errors import ModelError, OptionError, PolicyError
from shardwright.parallel.api.first_rank import first_on_meta, lacks_weights
from shardwright.parallel.api.functions import restore
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.api.planning import with_defaults
from shardwright.parallel.checkpoint.adapters import stock_name
from shardwright.parallel.comm.mesh import training_on
from shardwright.parallel.hf_trainer.any_module import ModuleModel, ModuleTrainer
from shardwright.parallel.hf_trainer.arguments import (
    has_stock_loss,
    has_users_loss,
    is_online,
    loads_by_rank,
    refuse_arguments,
    refuse_trainer,
    take_options,
    trl_classes,
)
from shardwright.parallel.hf_trainer.checkpoints import Checkpoints, unwrapped
from shardwright.parallel.hf_trainer.model import TrainerModel
from shardwright.parallel.hf_trainer.online import OnlineTrainer
from shardwright.parallel.hf_trainer.own_gathers import RefusedGathers
from shardwright.parallel.hf_trainer.sharing import SHARE, Share, Sharing
from shardwright.parallel.hf_trainer.teacher import Teacher
from shardwright.parallel.hf_trainer.unread import Reopened, following, open_model, opening_names
from shardwright.parallel.layers.criterion import IGNORED
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.parallel.step.microbatches import ITEMS
from shardwright.parallel.step.optimizers import require_supported
from shardwright.parallel.step.passes import MARK

if TYPE_CHECKING:
    from transformers import TrainingArguments

logger = logging.getLogger(__name__)

_Trainer = TypeVar("_Trainer")


def parallel_trainer(cls: type[_Trainer]) -> type[_Trainer]:
    """A subclass of `cls`, a transformers `Trainer` or one of its subclasses, that shards its model.

    It also takes `layout`, `options` and `policy`. Start it on each rank, as torchrun does. Batch sizes count each
    data-parallel rank's examples, and training goes as it would in one process with the global batch. With
    `average_over_ranks=True`, each such rank computes the loss on its own examples instead, as under DDP.

    The model may also be a folder, a hub name or a `ParallelModel`, and no process then holds all of it.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise OptionError(f"parallel_trainer takes a class of trainer, such as transformers.Trainer, not {cls!r}.")
    refuse_trainer(cls)
    kind: Any = cls
    return kind if issubclass(kind, _ParallelTrainer) else _subclass(kind)


@functools.cache
def _subclass(cls: Any) -> Any:
    before = (OnlineTrainer, _ParallelTrainer) if is_online(cls) else (ModuleTrainer, _ParallelTrainer)
    own = () if cls is transformers.Trainer else (cls,)
    return type(cls.__name__, (*before, *own, _Beneath), {"__doc__": cls.__doc__})


class _Beneath(transformers.Trainer):
    """A mixin that stands directly before `Trainer`, so that what a subclass adds to these methods still runs."""

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(open_model(model) if isinstance(model, str | os.PathLike) else model, *args, **kwargs)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        self._load_training_state(checkpoint)


class _ParallelTrainer(Checkpoints):
    def __init__(
        self,
        *args: Any,
        layout: Layout | None = None,
        options: Options | None = None,
        policy: Policy | None = None,
        average_over_ranks: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(average_over_ranks, bool):
            raise OptionError(f"average_over_ranks must be True or False, not {average_over_ranks!r}.")
        with_defaults(layout, options)
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                refuse_arguments(given, kwargs.get("model_init"))
        self._reopened: dict[torch.nn.Module, Reopened] = {}
        optimizer = (kwargs.get("optimizers") or [None])[0]
        args = tuple(self._as_stock(each, optimizer) for each in args)
        kwargs = {name: self._as_stock(each, optimizer) for name, each in kwargs.items()}
        if self._reopened:
            gc.collect()  # Or FSDP's former state would keep the old shares until all the new ones are made.
        model = kwargs.get("model", args[0] if args else None)
        if earlier := next((each for each in self._reopened.values() if each.module is model), None):
            layout = layout or earlier.layout
            options = options or earlier.options
            options = replace(options, frozen_dtype=options.frozen_dtype or earlier.options.frozen_dtype)
            policy = policy or (earlier.policy if layout == earlier.layout else None)
        self._layout, self._options = with_defaults(layout, options)
        self._policy = policy
        self._averages = average_over_ranks
        self._sharing = Sharing(self._layout.dp, by_rank=average_over_ranks and self._layout.dp > 1)
        self._sharded_model: TrainerModel | None = None
        self._teachers: list[torch.nn.Module] = []
        self._has_prepared_data = False
        self._has_trained = False
        self._has_prepared_evaluation = False
        self._has_global_sizes = False
        self._stays_on_host = False
        with opening_names(type(self)):
            super().__init__(*args, **kwargs)
        self._sharded()
        for each in list(self._reopened.values()):
            self._add_teacher(each.module)

    def _as_stock(self, given: Any, optimizer: torch.optim.Optimizer | None) -> Any:
        """An argument with its models as the trainer expects them, though they are sharded or an earlier trainer's."""
        if isinstance(given, ParallelModel):
            core = core_of(given.module)
            self._reopened[core] = self._reopened.get(core) or Reopened(given, optimizer)
            return given.module
        if isinstance(given, torch.nn.Module) and any(MARK in vars(each) for each in given.modules()):
            restore(given)
        if isinstance(given, list) and any(isinstance(each, ParallelModel | torch.nn.Module) for each in given):
            return [self._as_stock(each, optimizer) for each in given]
        return given

    def _sharded(self) -> TrainerModel:
        """The model is sharded as late as possible: a trainer may first add adapters or tokens to it, and copy it."""
        if self._sharded_model is None:
            refuse_arguments(self.args, self.model_init)
            self._parameter_count = _count_parameters(self.model)
            with following(self.optimizer, self.model):
                self._sharded_model = self._shard(self.model, self._layout, self._options, self._policy, trains=True)
            self._choose_sharing()
            if isinstance(reference := getattr(self, "ref_model", None), torch.nn.Module):
                self._shard_reference(reference)
            while self._teachers:
                self._add_teacher(self._teachers.pop())
        return self._sharded_model

    def _shard(
        self, model: Any, layout: Layout, options: Options, policy: Policy | None, trains: bool = False
    ) -> TrainerModel:
        options = take_options(self.args, model, options)
        if absent := world_group().broadcast_object(first_on_meta(model)):
            raise lacks_weights(absent)
        with training_on(self.args.device):
            kind = ModuleModel if is_any_module(core_of(model)) else TrainerModel
            sharded = kind(model, layout, options, policy, self._sharing, trains)
        if earlier := self._reopened.pop(core_of(model), None):
            earlier.become(sharded.parallel)
        return sharded

    def _shard_reference(self, reference: torch.nn.Module) -> None:
        """Only what is in 4 bits in the model is so in its reference, or the two would differ before any step."""
        trained = {stock_name(name) for name, each in self.model.named_parameters() if each.requires_grad}
        trained = {name.removeprefix("base_model.model.") for name in trained}
        for name, parameter in reference.named_parameters():
            parameter.requires_grad_(self._options.frozen_dtype == "nf4" and name in trained)
        self._shard(reference, self._layout, self._options, self._policy)
        reference.requires_grad_(False)

    def _add_teacher(self, model: torch.nn.Module) -> None:
        """The trainer has a model that it will only call. TRL reads no more than the outputs of such a one."""
        if self._sharded_model is None:
            self._teachers.append(model)
            return
        if any(MARK in vars(each) for each in model.modules()):
            return
        earlier = next((each for each in self._reopened.values() if each.module is model), None)
        if earlier or (trl_classes(type(self)) and not is_any_module(core_of(model))):
            try:
                self._shard_teacher(model, earlier)
                return
            except (ModelError, OptionError, PolicyError) as error:
                if self.args.process_index == 0:
                    logger.warning("Every rank holds the whole of the %s. %s", type(model).__name__, error)
        rewritten = self._sharded_model.parallel._executor.rewritten
        Teacher(model, rewritten.state.mesh, self._sharing, rewritten.design.options.precision, rewritten.editor)

    def _shard_teacher(self, model: Any, earlier: Reopened | None) -> None:
        """It has the trained model's axes, with stages of its own, and keeps the values that it has."""
        core = core_of(model)
        own = self._layout
        ep = own.ep if own.ep > 1 and core.config.model_type == core_of(self.model).config.model_type else 1
        layout = Layout(tp=own.tp, pp=own.pp, dp=own.dp, cp=own.cp, ep=ep, replicas=own.replicas, zero=own.zero)
        options = earlier.options if earlier else replace(self._options, frozen_dtype=None, merge_padding=False)
        self._shard(model.requires_grad_(False), layout, options, earlier.policy if earlier else None)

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
        require_supported(unwrapped(self.optimizer))
        return optimizer

    @contextlib.contextmanager
    def _global_sizes(self, *given: object) -> Iterator[None]:
        """Enclose code that goes by the batch sizes in `given`, to pair, group or weigh the examples."""
        editor = Editor()
        factor = 1 if self._has_global_sizes else self._layout.dp
        editor.set(self, "_has_global_sizes", True)
        for args in (each for each in given if isinstance(each, transformers.TrainingArguments)):
            for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
                editor.set(args, name, getattr(args, name) * factor)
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
            with self._sharing.changed(share=_share_of(inputs)), sharded.batch(training=True, plain=plain):
                sharded.counted = (args[0] if args else kwargs.get(ITEMS)) is not None
                with self._watching_first_step():
                    loss = super().training_step(model, _without_share(inputs), *args, **kwargs)
        finally:
            self._stays_on_host = False
        if self.accelerator.sync_gradients:
            sharded.end_accumulation()
        if self._sharing.by_rank:
            loss = sharded.loss
            self._leave_to_count(inputs)
        return loss.to(self.args.device)

    def _watching_first_step(self) -> contextlib.AbstractContextManager[object]:
        compiles = self._options.compile or self.args.torch_compile  # The mode would be traced, and all compiled twice.
        is_watched = self._sharing.splits_calls and self._sharing.users_loss and not (compiles or self._has_trained)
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
        held = _count_parameters(self.model)
        copies = self._sharded().mesh.world.size / (self._layout.dp if self._sharing.by_rank else 1)
        self.current_flos *= self._parameter_count / max(held, 1) / copies
        super().store_flos()

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *args: object, **kwargs: object) -> object:
        sharded = self._sharded()
        group = sharded.mesh.dp
        editor = Editor()
        sharded.counted = False
        if self._has_prepared_evaluation:
            same = self.accelerator.same_batch(inputs)
            if isinstance(inputs, list):
                inputs[:] = same
            else:
                inputs.update(same)
        self._note_last_batch(inputs)
        self._sharing.share = _share_of(inputs)  # It holds while the loop gathers this step's results.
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
            share = _share_of(inputs)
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


def _count_parameters(model: Any) -> int:
    """What the trainer counts operations by. It counts none for a module without this method."""
    return model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0


def _without_fillers_labels(batch: Any) -> Any:
    """`batch` with no label to count, if it only keeps its rank in step."""
    if SHARE not in batch or batch[SHARE].own:
        return batch
    blanks = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return {**batch, **{name: torch.full_like(batch[name], IGNORED) for name in blanks}}


def _share_of(inputs: Any) -> Share | None:
    return inputs.get(SHARE) if isinstance(inputs, Mapping) else None


def _without_share(inputs: Any) -> Any:
    if not isinstance(inputs, Mapping):  # An online trainer's examples.
        return inputs
    return {name: value for name, value in inputs.items() if name != SHARE}
