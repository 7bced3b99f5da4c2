"""Finding out whether a call of a module treats each row alone, by trying it on a few of them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.parallel.comm import random
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.layers.user_code import package_of
from shardwright.parallel.miniature.comparison import TOLERANCE, is_close
from shardwright.parallel.trees import tensors_in

ROWS = 4
_ROUNDED = 2e-2  # The tolerance for products in half precision or TF32.

# It calls the module on the rows at these places, and returns its tensors. They all have as many rows.
Run = Callable[[list[int]], list[Tensor]]


@torch.no_grad()
def treats_rows_alone(module: nn.Module, run: Run, rows: int, seed: int, device: torch.device) -> bool:
    """Whether parts of the rows give the whole's results, and the module keeps nothing of them. It is left as it was.

    Dropout draws other masks for a part. So in training mode, the first rows are tried beside others under one seed.
    """
    places = list(range(rows))
    half = rows // 2
    rounds = device.type == "cuda" and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
    tolerance = _ROUNDED if torch.is_autocast_enabled(device.type) else 10 * TOLERANCE if rounds else TOLERANCE

    def seeded(places: list[int]) -> list[Tensor]:
        with random.seeded(seed, device):
            return [tensor.double().nan_to_num(0, 0, 0) for tensor in run(places)]

    def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        return all(is_close(one, other, tolerance) for one, other in zip(ours, theirs, strict=True))

    with _as_found(module) as has_kept:
        try:
            for each in module.modules():
                each.training &= not isinstance(each, BATCH_NORMS)  # They couple rows in a way that is dealt with.
            beside = [seeded(places[:half] + others) for others in (places[half:], [0] * (rows - half))]
            for each in module.modules():
                each.training = False
            parts = [torch.cat(pair) for pair in zip(seeded(places[:half]), seeded(places[half:]), strict=True)]
            first, again = ([tensor[:half] for tensor in found] for found in beside)
            return agree(first, again) and agree(parts, seeded(places)) and not has_kept()
        except Exception:  # Such as a module that was given a mask for all the rows.
            return False


@contextlib.contextmanager
def _as_found(module: nn.Module) -> Iterator[Callable[[], bool]]:
    """Put the modules' attributes and buffers back afterwards. Yields a test for whether any has taken new values."""
    members = {each: dict(vars(each)) for each in module.modules()}
    tables = (table for own in members.values() for name, table in own.items() if name == "_buffers" or name[0] != "_")
    contents = [(table, copy.copy(table)) for table in tables if type(table) in (list, dict)]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]

    def has_kept() -> bool:
        new = [
            value for each, own in members.items() for name, value in vars(each).items() if value is not own.get(name)
        ]
        refilled = any(list(map(id, _values(table))) != list(map(id, _values(before))) for table, before in contents)
        written = any(not torch.equal(buffer, before) for buffer, before in buffers)
        return refilled or written or any(map(_holds_numbers, new))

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


def _holds_numbers(value: object) -> bool:
    return isinstance(value, float) or any(not isinstance(each, nn.Parameter) for each in tensors_in(value))
