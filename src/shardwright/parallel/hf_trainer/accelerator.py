"""The trainer's `Accelerator`, for which only data-parallel ranks are other processes, and which wraps no model."""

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

from shardwright.parallel.hf_trainer.loader import shared_out

if TYPE_CHECKING:
    from shardwright.parallel.hf_trainer.model import TrainerModel


class LayoutAccelerator(Accelerator):
    """`adopt` makes this accelerator from the one that the trainer has made."""

    _ranks: int
    _model: Callable[[], TrainerModel]

    @classmethod
    def adopt(cls, accelerator: Any, ranks: int, model: Callable[[], TrainerModel]) -> None:
        """`model` shards the trainer's model when it is first called. That model casts and scales by itself."""
        accelerator.__class__ = cls
        vars(accelerator).update(_ranks=ranks, _model=model, scaler=None, native_amp=False)

    @property
    def num_processes(self) -> int:
        return self._ranks

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._model().overflowed

    def prepare_model(self, model: object, *args: object, **kwargs: object) -> object:
        return model

    def prepare_data_loader(self, data_loader: Any, *args: object, **kwargs: object) -> object:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return data_loader
        group = self._model().mesh.dp
        settings = self.dataloader_config
        prepared = prepare_data_loader(
            shared_out(data_loader, group.rank, group.size),
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            rng_types=self.rng_types.copy(),
            dispatch_batches=False,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
        )
        self._dataloaders.append(prepared)
        return prepared

    def backward(self, loss: Tensor, **kwargs: object) -> None:
        self._model().backward(loss)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: int = 2) -> Tensor:
        return self._model().parallel.clip_grad_norm_(max_norm)

    def gather(self, tensor: object) -> Any:
        return recursively_apply(partial(_gather_rows, self._model()), tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> object:
        if not use_gather_object:
            return super().gather_for_metrics(input_data)
        model = self._model()
        parts: list[list[object]] = model.mesh.dp.all_gather_object([] if model.is_filler else input_data)
        found = [item for part in parts for item in part]
        state = self.gradient_state
        return found[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else found

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> object:
        def over_ranks(own: Tensor) -> Tensor:
            parts = self.gather(own[None])
            return {"sum": parts.sum(0), "mean": parts.sum(0) / len(parts), "max": parts.amax(0)}[reduction]

        return recursively_apply(over_ranks, tensor, error_on_other_type=True)


def _gather_rows(model: TrainerModel, tensor: Tensor) -> Tensor:
    """The data-parallel ranks' rows, of which the last batch leaves some with fewer, or none."""
    group = model.mesh.dp
    rows = torch.atleast_1d(tensor.detach())
    if group.size == 1:
        return rows
    counts = group.all_gather_object(0 if model.is_filler else len(rows))
    rows = rows[: counts[group.rank]].to(model.mesh.device)
    padded = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, max(counts) - len(rows)))
    return torch.cat([part[:count] for part, count in zip(group.all_gather(padded), counts, strict=True)])
