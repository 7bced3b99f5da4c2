"""How far a rewritten model's numbers are from the stock model's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

TOLERANCE = 1e-4
# A key's bias has no gradient in exact arithmetic, so its computed one is rounding alone. A tensor far smaller than
# the largest is therefore measured against this share of the largest.
_FLOOR = 1e-3


def relative_errors(found: Mapping[str, Tensor | None], expected: Mapping[str, Tensor | None]) -> dict[str, float]:
    """The relative L2 error of each tensor, the worst first. It is infinite where only one side has a tensor."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items() if tensor is not None}
    floor = max(_FLOOR * max(norms.values(), default=0.0), torch.finfo(torch.float32).tiny)
    errors = {}
    for name in {**expected, **found}:
        ours, theirs = found.get(name), expected.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            errors[name] = 0.0 if ours is theirs else math.inf
        else:
            error = float((ours.to(theirs) - theirs).double().norm()) / max(norms[name], floor)
            errors[name] = error if math.isfinite(error) else math.inf
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def stock_loss(outputs: Mapping[str, Tensor]) -> Tensor:
    """The sum of the losses in a stock model's outputs. GPT-2's double heads return two."""
    return torch.stack([value for name, value in outputs.items() if name.rpartition("_")[2] == "loss"]).sum()
