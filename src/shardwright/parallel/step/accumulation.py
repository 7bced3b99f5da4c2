"""Gradients that are accumulated over several calls. If one call is not finite, the whole step must be skipped.

Nothing tells us where a step ends. With `num_items_in_batch` it ends when the calls have had that many items. Without
it, it ends when the caller reads `skipped`, or when anything, such as an optimiser, looks at the gradients.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from shardwright.common.processes import Group
from shardwright.parallel.step.optimizers import GradientWatch


class Accumulation:
    """This class decides, alike on all ranks, whether a call's gradients may be kept."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._watch = GradientWatch()
        self._spoiled = False
        self._noticed = False
        self._items: float | None = None
        self._counts = (0.0, 0.0)

    def notice(self) -> None:
        """The caller knows of the skip."""
        self._noticed = True

    def end_step(self) -> None:
        """All ranks are at the end of a step."""
        self._watch.stop()
        self._spoiled = False
        self._items = None

    def begin_call(self) -> None:
        """Call this before the gradients are touched."""
        self._noticed |= self._watch.stop()
        if self._spoiled and self._items is None and any(self._world.all_gather_object(self._noticed)):
            self.end_step()

    def admits(self, finite: bool, had_earlier: bool, items: float | None, counts: tuple[float, float]) -> bool:
        """Record a call. Trainers count a causal model's labels with or without each row's first: `counts` has both."""
        if items != self._items or not (had_earlier or self._spoiled) or self._is_complete():
            self._spoiled = False
            self._counts = (0.0, 0.0)
        self._items = items
        self._counts = (self._counts[0] + counts[0], self._counts[1] + counts[1])
        self._spoiled |= not finite
        self._noticed = False
        return finite and not self._spoiled

    def end_call(self, parameters: Sequence[nn.Parameter]) -> None:
        """Call this after the gradients are final."""
        if self._spoiled and self._items is None:
            self._watch.start(parameters)

    def _is_complete(self) -> bool:
        return self._items is not None and (self._counts[0] >= self._items or self._counts[1] == self._items)
