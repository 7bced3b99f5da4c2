"""The two ways in which data-parallel ranks share a trainer's batch.

By default each rank is the one process: it has the global batch, and runs all of the trainer's code on it. Only the
model's calls are shared out, and their outputs gathered. So any loss and any metric is that of one process.

*By rank*, each has only its own examples, as under DDP. That is exact for a loss that is a sum over a known count.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

SHARE = "shardwright_share"  # The key of a batch that holds its `Share`.


@dataclass(frozen=True)
class Share:
    """This rank's examples among the global batch's. A rank with none is given one, to keep in step."""

    own: int
    total: int


@dataclass
class Sharing:
    """What a trainer, its accelerator and its models all know of the batch at hand.

    Attributes:
        by_rank: Whether each rank has only its own examples.
        share: This rank's, if so.
        users_loss: Whether the loss has code of the user's, which may read what hooks and modules have kept.
        in_step: Whether all ranks are making the same calls of the models, as they do within a trainer's step.
        summon: While the first rank runs a function alone, what makes the others run it too.
    """

    ranks: int
    by_rank: bool
    share: Share | None = None
    users_loss: bool = False
    in_step: bool = False
    summon: Callable[[], object] | None = None

    @property
    def splits_calls(self) -> bool:
        """Whether a call of a model has the global batch, of which this rank is to run a part."""
        return self.in_step and self.ranks > 1 and not self.by_rank

    @property
    def is_filler(self) -> bool:
        """Whether this rank's batch only keeps it in step with the others."""
        return self.share is not None and self.share.own == 0

    @property
    def processes(self) -> int:
        """How many processes the trainer is to believe in: those that have examples of their own."""
        if not self.by_rank:
            return 1
        return min(self.ranks, self.share.total) if self.share else self.ranks

    @property
    def fraction(self) -> float:
        """This rank's share of the global batch's examples."""
        return self.share.own / self.share.total if self.share else 1 / self.ranks

    def begin_call(self) -> None:
        """A model is to be called, which takes all ranks."""
        if summon := self.summon:
            self.summon = None
            summon()

    @contextlib.contextmanager
    def changed(self, **fields: object) -> Iterator[None]:
        """Set some fields, and put them back at the end."""
        before = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)
