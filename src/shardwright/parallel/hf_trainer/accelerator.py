"""The trainer's `Accelerator`, which wraps no model, and knows of no other process unless ranks have own examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor

from shardwright.parallel.hf_trainer import loader
from shardwright.parallel.hf_trainer.sharing import Sharing

if TYPE_CHECKING:
    from shardwright.parallel.hf_trainer.model import TrainerModel


class LayoutAccelerator(Accelerator):
    """`adopt` makes this accelerator from the one that the trainer has made.

    Attributes:
        training_loaders: While the trainer makes its training data, the loaders that have been prepared for that.
        has_global_samplers: Whether the trainer's batch samplers draw global batches already.
    """

    _sharing: Sharing
    _model: Callable[[], TrainerModel]
    _add_teacher: Callable[[torch.nn.Module], None]
    training_loaders: list[Any] | None = None
    has_global_samplers = False

    @classmethod
    def adopt(
        cls,
        accelerator: Any,
        sharing: Sharing,
        model: Callable[[], TrainerModel],
        add_teacher: Callable[[torch.nn.Module], None],
    ) -> None:
        """`model` shards the trainer's model when it is first called. That model casts and scales by itself."""
        accelerator.__class__ = cls
        vars(accelerator).update(_sharing=sharing, _model=model, _add_teacher=add_teacher)
        vars(accelerator).update(scaler=None, native_amp=False)

    @property
    def num_processes(self) -> int:
        return self._sharing.processes

    @property
    def process_index(self) -> int:
        """Within a step this goes with `num_processes` and `gather`. Outside, it may choose who prints or saves."""
        if not self._sharing.in_step:
            return self.state.process_index
        return self._model().mesh.dp.rank if self._sharing.by_rank else 0

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._model().overflowed

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> object:
        if evaluation_mode:
            self._add_teacher(model)
        return model

    def prepare_data_loader(self, data_loader: Any, *args: object, **kwargs: object) -> object:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return data_loader
        group = self._model().mesh.dp
        trains = self.training_loaders is not None
        unread = trains and group.rank > 0 and not self._sharing.by_rank
        loader.seed_workers(data_loader, group.rank)
        if self._sharing.by_rank:
            data_loader = loader.own_examples(data_loader, group.rank, group.size)
        elif self.has_global_samplers and data_loader.batch_size is None:
            unread = False
        elif group.size > 1:
            data_loader = loader.global_batches(data_loader, group.size, unread)
        settings = self.dataloader_config
        prepared = prepare_data_loader(
            data_loader,
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=not unread,
            rng_types=self.rng_types.copy(),
            dispatch_batches=False,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
        )
        self._dataloaders.append(prepared)
        if self.training_loaders is not None:
            self.training_loaders.append(prepared)
        return prepared

    def same_batch(self, batch: object, on_host: bool = False) -> Any:
        """A prepared loader's global batch, alike on all ranks even if the data is augmented at random. Collective."""
        if self._sharing.ranks == 1 or self._sharing.by_rank:
            return batch
        return loader.from_first_rank(batch, self._model().mesh, None if on_host else self.device)

    def backward(self, loss: Tensor, **kwargs: object) -> None:
        self._model().backward(loss)

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """The L2 norm of the whole model is quickest our own way. torch's clipping is exact for any other."""
        model = self._model()
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        held = model.parallel._executor.shards.parameters()
        ours, theirs = ({id(p) for p in each if p.grad is not None and p.numel()} for each in (held, given))
        if norm_type == 2 and model.mesh.world.sum_counts([ours != theirs], model.mesh.device) == [0]:
            return model.parallel.clip_grad_norm_(max_norm)
        return torch.nn.utils.clip_grad_norm_(given, max_norm, norm_type)

    def gather(self, tensor: object) -> Any:
        if not self._sharing.by_rank:
            return tensor
        return recursively_apply(self._gather_rows, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> object:
        if not use_gather_object and _has_only_tensors(input_data):
            return super().gather_for_metrics(input_data)
        if self._sharing.by_rank:
            own = [] if self._sharing.is_filler else input_data
            input_data = [item for part in self._model().mesh.dp.all_gather_object(own) for item in part]
        state = self.gradient_state
        is_cut = state.end_of_dataloader and state.remainder > 0 and isinstance(input_data, list | tuple | Tensor)
        return input_data[: state.remainder] if is_cut else input_data

    def pad_across_processes(self, tensor: object, *args: Any, **kwargs: Any) -> Any:
        return super().pad_across_processes(tensor, *args, **kwargs) if self._sharing.by_rank else tensor

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> object:
        return recursively_apply(partial(self._reduce, reduction), tensor, error_on_other_type=True)

    def _reduce(self, reduction: str, own: Tensor) -> Tensor:
        parts = self.gather(own[None])
        if reduction == "max":
            return parts.amax(0)
        return parts.sum(0) / len(parts) if reduction == "mean" else parts.sum(0)

    def _gather_rows(self, tensor: Tensor) -> Tensor:
        """The data-parallel ranks' rows, of which the last batch leaves some with fewer, or none."""
        mesh = self._model().mesh
        rows = torch.atleast_1d(tensor.detach())
        counts = mesh.dp.all_gather_object(0 if self._sharing.is_filler else len(rows))
        rows = rows[: counts[mesh.dp.rank]].to(mesh.device)
        padded = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, max(counts) - len(rows)))
        return torch.cat([part[:count] for part, count in zip(mesh.dp.all_gather(padded), counts, strict=True)])


def _has_only_tensors(data: object) -> bool:
    """accelerate gathers anything else as objects, and from all processes."""
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
