"""Gradients that are accumulated over several calls. If one call is not finite, the whole step must be skipped.

An optimiser's `step`, any `zero_grad` and our clipping end a step. A loop that is told of a skip may use none of them.
With `num_items_in_batch` its step ends when the calls have had that many items. Without it, the step ends when the
caller reads `skipped`, or when anything looks at the gradients.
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
        self._ended = False
        self._items: float | None = None
        self._counts = (0.0, 0.0)

    def notice(self) -> None:
        """The caller knows of the skip."""
        self._noticed = True

    def end_step(self) -> None:
        """This rank is at the end of a step. The others hear of it at the next call, if they need to."""
        self._watch.stop()
        self._ended = True

    def begin_call(self) -> None:
        """Call this before the gradients are touched. Collective."""
        self._watch.stop()
        if self._spoiled:
            self._noticed |= self._watch.was_read
            is_over = self._ended or self._watch.was_cleared or self._has_run_out()
            self._ended = any(self._world.all_gather_object(is_over))
        if self._ended:
            self._spoiled = False
            self._counts = (0.0, 0.0)
        self._ended = False

    def admits(self, finite: bool, continues: bool, items: float | None, counts: tuple[float, float]) -> bool:
        """Record a call. Trainers count a causal model's labels with or without each row's first: `counts` has both."""
        if items != self._items or not (self._spoiled or (continues and items not in self._counts)):
            self._spoiled = False
            self._counts = (0.0, 0.0)
        self._items = items
        self._counts = (self._counts[0] + counts[0], self._counts[1] + counts[1])
        self._spoiled |= not finite
        self._noticed = False
        return not self._spoiled

    def end_call(self, parameters: Sequence[nn.Parameter]) -> None:
        """Call this after the gradients are final."""
        if self._spoiled:
            self._watch.start(parameters)

    def _has_run_out(self) -> bool:
        """A count that the calls pass without meeting it is a mere divisor, and says nothing of the step's end."""
        if self._items is None or self._counts[0] > self._items:
            return self._noticed
        return self._items in self._counts
