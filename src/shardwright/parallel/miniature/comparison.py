"""How far a rewritten model's numbers are from the stock model's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

TOLERANCE = 1e-4
# For a miniature that decides whether a model may train. Rounding stays far below it, and a wrong sum far above.
CHECK_TOLERANCE = 1e-3
# Some gradients, such as that of a key's bias, are zero in exact arithmetic. In fp32 they come out as rounding noise
# of about 1e-7 of the largest tensor, in the stock model too, and have no relative error to speak of.
_NOISE = 1e-6
_SCALE_FOR_NOISE = 1e-2


def scales_of(expected: Mapping[str, Tensor | None]) -> dict[str, float]:
    """What the error of each tensor is relative to."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items() if tensor is not None}
    largest = max([*norms.values(), torch.finfo(torch.float32).tiny])
    return {name: norm if norm > _NOISE * largest else _SCALE_FOR_NOISE * largest for name, norm in norms.items()}


def relative_errors(found: Mapping[str, Tensor | None], expected: Mapping[str, Tensor | None]) -> dict[str, float]:
    """The relative L2 error of each tensor, the worst first. It is infinite where only one side has a tensor."""
    errors = {}
    scales = scales_of(expected)
    for name in {**expected, **found}:
        ours = found.get(name)
        theirs = expected.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            errors[name] = 0.0 if ours is theirs else math.inf
        else:
            error = float((ours.to(theirs).double() - theirs.double()).norm()) / scales[name]
            errors[name] = error if math.isfinite(error) else math.inf
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def stock_loss(outputs: Mapping[str, Tensor]) -> Tensor:
    """The loss in a stock model's outputs. A model with a second head for multiple choice returns two."""
    return torch.stack([outputs[name] for name in ("loss", "mc_loss") if outputs.get(name) is not None]).sum()


def relative_error(found: Tensor, expected: Tensor) -> float:
    return relative_errors({"": found.detach()}, {"": expected.detach()})[""]


def is_close(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Whether two tensors have one shape, and a relative L2 error within `tolerance`."""
    return relative_error(found, expected) <= tolerance
