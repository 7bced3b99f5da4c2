"""A loss that the trainer's user wrote, of which each data-parallel rank computes a part."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwright.parallel.hf_trainer.model import TrainerModel

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger(__name__)


def adapt_own_loss(trainer: Trainer, model: TrainerModel) -> None:
    """Correct the user's loss for data parallelism where that is possible, and warn of the rest."""
    if trainer.compute_loss_func is not None:
        trainer.compute_loss_func = _SumOrMean(trainer.compute_loss_func, model)
    is_stock = type(trainer).compute_loss.__module__.partition(".")[0] in ("transformers", "trl")
    if model.mesh.rank == 0 and (trainer.compute_loss_func is not None or not is_stock):
        logger.warning(
            "Under dp, each rank computes your loss on its own rows, as under DDP. A mean over tokens or weighted "
            "classes then differs from one process's. For the same numbers, give a compute_loss_func that divides a "
            "sum by num_items_in_batch."
        )


class _SumOrMean:
    """The trainer adds up the ranks' results. That is wrong for a function that ignores the count, and takes a mean."""

    def __init__(self, function: Callable[..., Tensor], model: TrainerModel) -> None:
        self._function = function
        self._model = model
        self._is_mean: bool | None = None

    def __call__(self, outputs: object, labels: object, num_items_in_batch: Tensor | None = None) -> Tensor:
        loss = self._function(outputs, labels, num_items_in_batch=num_items_in_batch)
        if num_items_in_batch is None:
            return loss
        if self._is_mean is None:
            with torch.no_grad():
                again = self._function(outputs, labels, num_items_in_batch=2 * num_items_in_batch)
            tells = bool(loss.isfinite() and loss != 0)
            found = self._model.mesh.dp.all_gather_object(bool(torch.isclose(again, loss, atol=0)) if tells else None)
            self._is_mean = next((each for each in found if each is not None), None)
        return loss * self._model.fraction if self._is_mean else loss
