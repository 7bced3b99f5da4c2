"""The gradients of one call, from before its backward passes until they have joined the earlier ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shardwright.errors import ModelError
from shardwright.parallel.step.caller import CallerParameters
from shardwright.parallel.step.gradients import Gradients
from shardwright.parallel.step.scaling import LossScale


class Backward:
    """Making one sets the earlier gradients aside, as they are whole and must not be summed again.

    Attributes:
        weight: What to multiply the loss by before each backward pass.
    """

    def __init__(self, gradients: Gradients, caller: CallerParameters, scale: LossScale | None) -> None:
        self._gradients = gradients
        self._caller = caller
        self._scale = scale
        self._loss_scale = scale.value if scale else 1.0
        self.weight = self._loss_scale * gradients.mean_over
        self._earlier = gradients.set_aside()
        caller.hooks.begin(caller.note_loss)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """If the passes fail, the gradients are as they were before."""
        try:
            yield
        except BaseException:
            self._gradients.drop()
            self._gradients.add(self._earlier)
            self._gradients.whole.show_again()
            self._caller.keep(new=False, earlier=True)
            raise

    def finish(
        self, loss: Tensor, factor: float, callers_loss: bool, admits: Callable[[bool, bool], bool] | None = None
    ) -> bool:
        """Add the gradients, times `factor`. Returns whether they were kept; if not, none is left. Collective.

        `admits(finite, continues)` may refuse even finite ones. A call continues a step if it has found the last
        call's gradients as they were left.
        """
        with self.undone_on_error():
            self._gradients.finish(factor / self._loss_scale)
            callers_loss |= self._caller.hooks.finish(scaled=factor != self.weight, callers_loss=callers_loss)
            size = self._caller.finish(factor / self.weight, callers_loss)
            continues = self._gradients.are_as_left(self._earlier)
        self._gradients.add(self._earlier)
        self._caller.hooks.gradients.run_after_adding()
        norms = self._gradients.norms()
        size = size + norms.sum()
        finite, nothing = torch.stack([(size + loss).isfinite(), size == 0]).tolist()  # The one wait for a GPU.
        if nothing and not self._caller.hooks.gradients.exist and self._gradients.are_all_missing():
            self._caller.keep(new=False, earlier=True)
            raise ModelError(
                "The loss depends on no parameter that trains, so there is no gradient. With reentrant gradient "
                "checkpointing and frozen embeddings, pass use_reentrant=False, or use Options(recompute=1.0)."
            )
        kept = admits(finite, continues) if admits else finite
        self._caller.keep(new=kept, earlier=kept)
        if kept:
            self._gradients.show(norms)
        else:
            self._gradients.clear()
        if self._scale:
            self._scale.update(finite)
        return kept
