"""The embedding and the head, each holding this rank's tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwright.parallel.comm import collectives
from shardwright.parallel.layers import widening
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.cross_entropy import Slicing, sliced_cross_entropy
from shardwright.parallel.layers.state import RunState

# Logits in a slice: 128 MB in fp32 on a CPU, and 512 MB on a GPU, which needs larger products to stay busy.
LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**27}


def look_up_own_tokens(state: RunState, own: range, vocabulary: int, forward: Forward, ids: Tensor, /) -> Tensor:
    """An embedding's `forward` over the rows `own`, summed over the ranks."""
    # An id outside the vocabulary is left as it is, so that the lookup refuses it on every rank.
    elsewhere = (ids >= 0) & (ids < vocabulary) & ((ids < own.start) | (ids >= own.stop))
    rows = forward((ids - own.start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[..., None], 0)
    return collectives.reduce_from_region(rows, state.mesh.tp, state.lossy)


class Held:
    """The head's input, and what the model was given in place of logits."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden
        self.marker = hidden.float()  # So that a model's own cast to fp32 changes nothing.
        self._version = self.marker._version

    def is_unchanged(self, logits: Tensor) -> bool:
        """Whether the model has returned the marker, and not written to it."""
        return logits is self.marker and logits._version == self._version


class VocabularyHead(nn.Linear):
    """The projection onto the vocabulary. While `holding`, it hands its input on, for `cross_entropy` to finish."""

    state: RunState
    widths: tuple[int, ...]  # Each rank's tokens; a single entry if the vocabulary is not split.
    multiple: int
    sliced: bool
    held: list[Held] | None

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Held]]:
        """Form no logits inside. Gives what each call was passed."""
        self.held = []
        try:
            yield self.held
        finally:
            self.held = None

    def forward(self, hidden: Tensor) -> Tensor:
        split = len(self.widths) > 1
        group = self.state.mesh.tp
        if split:
            hidden = collectives.copy_to_region(hidden, group, self.state.lossy)
        if self.held is not None:
            self.held.append(Held(hidden))
            return self.held[-1].marker
        logits = widening.linear(hidden, self.weight, self.bias)
        return collectives.gather_columns(logits, group, self.widths) if split else logits

    @torch.compiler.disable
    def cross_entropy(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The summed loss of `[rows, width]` held states. Ranks exchange two numbers a row, and no logits."""
        return sliced_cross_entropy(hidden, self.weight, self.bias, labels, self.slicing(hidden.device))

    def slicing(self, device: torch.device) -> Slicing:
        split = len(self.widths) > 1
        group = self.state.mesh.tp
        at_once = LOGITS_AT_ONCE.get(device.type, LOGITS_AT_ONCE["cpu"])
        return Slicing(
            rows=max(at_once // max(self.widths), 1) if self.sliced else None,
            multiple=self.multiple,
            first_token=sum(self.widths[: group.rank]) if split else 0,
            stack_ranks=group.all_gather if split else None,
        )
