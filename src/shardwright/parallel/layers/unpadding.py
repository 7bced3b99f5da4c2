"""Leaving a batch's padding out of the MLPs. Nothing attends to it and it has no label, so no gradient changes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.common.cuda import upload
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.criterion import IGNORED
from shardwright.parallel.layers.state import RunState

_MOST_KEPT = 0.9  # With less padding, picking the rest costs what it saves.


def unpadded_positions(mask: object, targets: Sequence[Tensor], device: torch.device) -> Tensor | None:
    """The flat positions to compute, or None for all. `targets` have what each position predicts."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.is_cpu:
        return None
    # A padded position with a label may see no key at all, and then attends to the padding too.
    if any(target.shape != mask.shape or ((mask == 0) & (target != IGNORED)).any() for target in targets):
        return None
    kept = mask.flatten().nonzero()[:, 0]
    return upload(kept, device) if 0 < len(kept) <= _MOST_KEPT * mask.numel() else None


def skip_padding(state: RunState, forward: Forward, hidden: Tensor, /) -> Tensor:
    """Wrap an MLP. It gives zeros for the padding, unless a hook might see them."""
    if (kept := state.unpadded) is None or state.hooked:
        return forward(hidden)
    flat = hidden.flatten(0, 1)
    found = forward(flat.index_select(0, kept)[None])[0]
    return found.new_zeros(len(flat), found.shape[1]).index_put_((kept,), found).unflatten(0, hidden.shape[:2])
