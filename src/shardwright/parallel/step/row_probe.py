"""Finding out whether a call of a module treats each row alone, by trying it on a few of them."""

from __future__ import annotations

import contextlib
import copy
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.errors import ModelError
from shardwright.parallel.comm import random
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.layers.user_code import package_of
from shardwright.parallel.miniature.comparison import TOLERANCE, is_close
from shardwright.parallel.trees import tensors_in

ROWS = 4
_TORCHS = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_buffers"}  # FSDP and hooks change these.
_ROUNDED = 2e-2  # The tolerance for products in half precision or TF32.


def is_plain_norm(module: nn.Module) -> bool:
    """Whether `module` is a batch norm that does no more than torch's, so that ranks can synchronise it."""
    return isinstance(module, BATCH_NORMS) and package_of(type(module).forward) == "torch"


class Watch(TorchFunctionMode):
    """This mode follows what one call computes from its rows, to see if any of it outlives the call."""

    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def follow(self, tensor: Tensor) -> Tensor:
        self.made[id(tensor)] = tensor
        return tensor

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = set(map(id, tensors_in((args, kwargs))))
        if any(each in self.made for each in given):
            self.made.update({id(tensor): tensor for tensor in tensors_in(result) if id(tensor) not in given})
        return result


# It calls the module on the rows at these places, within the watch. It returns no tensors unless they go by row.
Run = Callable[[list[int], Watch], list[Tensor]]


@torch.no_grad()
def treats_rows_alone(module: nn.Module, run: Run, rows: int, seed: int, device: torch.device) -> bool:
    """Whether parts of the rows give the whole's results, and the module keeps nothing of them. It is left as it was.

    Dropout draws other masks for a part. So in training mode, the first rows are tried beside others under one seed.
    """
    places = list(range(rows))
    half = rows // 2
    rounds = device.type == "cuda" and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
    tolerance = _ROUNDED if torch.is_autocast_enabled(device.type) else 10 * TOLERANCE if rounds else TOLERANCE

    watches: list[Watch] = []

    def seeded(places: list[int]) -> list[Tensor]:
        watches.append(Watch())
        with random.seeded(seed, device):
            return [tensor.double().nan_to_num(0, 0, 0) for tensor in run(places, watches[-1])]

    def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        return bool(ours) and all(is_close(one, other, tolerance) for one, other in zip(ours, theirs, strict=True))

    with _as_found(module) as has_kept, torch.compiler.set_stance("force_eager"):
        try:
            for each in module.modules():
                each.training &= not is_plain_norm(each)  # They couple rows in a way that is dealt with.
            beside = [seeded(places[:half] + others) for others in (places[half:], [0] * (rows - half))]
            for each in module.modules():
                each.training = False
            parts = [torch.cat(pair) for pair in zip(seeded(places[:half]), seeded(places[half:]), strict=True)]
            first, again = ([tensor[:half] for tensor in found] for found in beside)
            is_alone = agree(first, again) and agree(parts, seeded(places)) and not has_kept()
        except Exception:  # Such as a module that was given a mask for all the rows.
            is_alone = False
        is_alone = is_alone and not _outlived(watches)
    # The real call replaces one trial's tensors, but several trials' have been collected somewhere.
    if _outlived(watches, beyond=1):
        raise ModelError(
            f"{type(module).__name__} collects tensors outside the module, so it cannot be tried on a few rows. Return "
            "them, or keep them in an attribute. Or let each rank have only its own rows: pass [batch] to "
            "forward_backward, or average_over_ranks=True to a trainer."
        )
    return is_alone


def _outlived(watches: list[Watch], beyond: int = 0) -> bool:
    """Whether more than so many calls have left tensors behind."""
    if sum(bool(watch.made) for watch in watches) > beyond:
        gc.collect()
    return sum(bool(watch.made) for watch in watches) > beyond


@contextlib.contextmanager
def _as_found(module: nn.Module) -> Iterator[Callable[[], bool]]:
    """Put the modules' attributes and buffers back afterwards. Yields a test for whether any has taken new values."""
    members = {each: dict(vars(each)) for each in module.modules()}
    tables = (table for own in members.values() for name, table in own.items() if name not in _TORCHS)
    contents = [(table, copy.copy(table)) for table in tables if type(table) in (list, dict)]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]

    def has_kept() -> bool:
        new = [
            value for each, own in members.items() for name, value in vars(each).items() if value is not own.get(name)
        ]
        refilled = any(list(map(id, _values(table))) != list(map(id, _values(before))) for table, before in contents)
        written = any(not torch.equal(buffer, before) for buffer, before in buffers)
        return refilled or written or any(isinstance(value, float) for value in new)

    try:
        yield has_kept
    finally:
        for each, own in members.items():
            each.training = own["training"]
            if package_of(type(each)) not in ("transformers", "torch"):  # They note hooks and weights that stay.
                vars(each).clear()
                vars(each).update(own)
        for table, before in contents:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(before)
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _values(table: Any) -> Any:
    return table.values() if isinstance(table, dict) else table
