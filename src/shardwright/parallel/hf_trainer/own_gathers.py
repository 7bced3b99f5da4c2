"""A loss that was written for DDP may gather the other ranks' rows. Here it has them already, and would get copies."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shardwright.errors import OptionError
from shardwright.parallel.trees import tensors_in


class RefusedGathers(TorchFunctionMode):
    """Inside this mode, only torch and Shardwright may gather rows of numbers from other processes."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        is_gather = getattr(func, "__module__", None) == dist.all_gather.__module__ and "all_gather" in func.__name__
        if is_gather and any(t.is_floating_point() and t.ndim > 1 for t in tensors_in((args, kwargs))) and _is_users():
            raise OptionError(
                "The loss gathers rows with torch.distributed, but each dp rank has the global batch already, so it "
                "would count each row several times. Leave the gather out, or pass average_over_ranks=True, and each "
                "rank has only its own examples, as under DDP."
            )
        return func(*args, **kwargs or {})


def _is_users() -> bool:
    """Whether the nearest caller outside torch, and outside this file, is not Shardwright."""
    modules = (each.frame.f_globals.get("__name__", "") for each in inspect.stack(0))
    libraries = (name.partition(".")[0] for name in modules if name != __name__)
    return next((name for name in libraries if name not in ("torch", "contextlib")), "shardwright") != "shardwright"
