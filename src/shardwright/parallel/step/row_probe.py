"""Finding out whether a call of a module treats each row alone, by trying it on a few of them."""

from __future__ import annotations

import contextlib
import copy
import gc
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.errors import ModelError
from shardwright.parallel.comm import random
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.layers.user_code import LIBRARIES, is_users, layers_of, package_of
from shardwright.parallel.miniature.comparison import TOLERANCE, is_close
from shardwright.parallel.trees import tensors_in

ROWS = 4
_TORCHS = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_buffers"}  # FSDP and hooks change these.
_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist"}
_ENTRIES = 100  # How many values of a list, a dict or a config are looked at.
_ROUNDED = 2e-2  # The tolerance for products in half precision or TF32.


def is_plain_norm(module: nn.Module) -> bool:
    """Whether `module` is a batch norm that does no more than torch's, so that ranks can synchronise it."""
    return isinstance(module, BATCH_NORMS) and package_of(type(module).forward) == "torch"


def settings_of(module: nn.Module, arguments: Sequence[object]) -> int:
    """A digest of the plain values that may steer a user's code in a call: arguments, attributes and globals."""
    users = _users_modules(module)
    values = list(arguments) if users else []
    for each in users:
        values += [value for name, value in vars(each).items() if name not in _TORCHS or name == "training"]
    for kind in dict.fromkeys(base for each in users for base in type(each).__mro__):
        if package_of(kind) not in LIBRARIES:
            values += [kind, *_globals_read_by(kind)]
    return random.mix(repr([leaf for value in values for leaf in _plain_values(value)]))


def _globals_read_by(kind: type) -> list[object]:
    found: dict[str, object] = {}
    for function in (inner for method in vars(kind).values() for inner in layers_of(method)):
        if isinstance(function, FunctionType):
            found |= {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return list(found.values())


def _users_modules(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if is_users(type(each).forward)]


def _plain_values(value: Any) -> list[object]:
    """`value` if it is a number or text, or else those that it holds directly."""
    if not isinstance(value, list | tuple | dict):
        value = getattr(value, "__dict__", [value])
    held = value.values() if isinstance(value, Mapping) else value
    return [each for each in islice(held, _ENTRIES) if isinstance(each, int | float | str)]


class Watch(TorchFunctionMode):
    """This mode follows what one call computes from its rows, to see if any of it outlives the call.

    Attributes:
        is_steered: Whether a user's code has read a number from another tensor, such as a draw or a count of steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.is_steered = False

    def follow(self, tensor: Tensor) -> Tensor:
        self.made[id(tensor)] = tensor
        return tensor

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = set(map(id, tensors_in((args, kwargs))))
        if any(each in self.made for each in given):
            self.made.update({id(tensor): tensor for tensor in tensors_in(result) if id(tensor) not in given})
        elif getattr(func, "__name__", "") in _READS:
            self.is_steered |= sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES
        return result


# It calls the module on the rows at these places, within the watch. It returns no tensors unless they go by row.
Run = Callable[[list[int], Watch], list[Tensor]]


@torch.no_grad()
def treats_rows_alone(module: nn.Module, run: Run, rows: int, seed: int, device: torch.device) -> bool:
    """Whether parts of the rows give the whole's results, and the module keeps nothing of them. It is left as it was.

    Dropout draws other masks for a part. So in training mode, some rows are tried beside others under one seed.
    A trial says nothing of other calls if a user's code takes its course by chance, or by a number in a buffer.
    """
    places = list(range(rows))
    half = rows // 2
    rounds = device.type == "cuda" and (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
    tolerance = _ROUNDED if torch.is_autocast_enabled(device.type) else 10 * TOLERANCE if rounds else TOLERANCE

    watches: list[Watch] = []
    has_users_code = bool(_users_modules(module))

    def seeded(places: list[int]) -> list[Tensor]:
        watches.append(Watch())
        with random.seeded(seed, device):
            before = pickle.dumps(random.host_states())
            found = run(places, watches[-1])
            watches[-1].is_steered |= has_users_code and pickle.dumps(random.host_states()) != before
        return [tensor.double().nan_to_num(0, 0, 0) for tensor in found]

    def ignore_others(kept: list[int], usual: list[Tensor]) -> bool:
        found = seeded([place if place in kept else 0 for place in places])
        return agree([tensor[kept] for tensor in usual], [tensor[kept] for tensor in found])

    def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        return bool(ours) and all(is_close(one, other, tolerance) for one, other in zip(ours, theirs, strict=True))

    with _as_found(module) as has_kept, torch.compiler.set_stance("force_eager"):
        try:
            for each in module.modules():
                each.training &= not is_plain_norm(each)  # They couple rows in a way that is dealt with.
            usual = seeded(places)
            in_training = [ignore_others(kept, usual) for kept in (places[:half], places[::2])]
            for each in module.modules():
                each.training = False
            parts = [torch.cat(pair) for pair in zip(seeded(places[:half]), seeded(places[half:]), strict=True)]
            is_alone = all(in_training) and agree(parts, seeded(places)) and not has_kept()
        except Exception:  # Such as a module that was given a mask for all the rows.
            is_alone = False
        is_alone = is_alone and not any(watch.is_steered for watch in watches) and not _outlived(watches)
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
    tables = [table for own in members.values() for name, table in own.items() if name not in _TORCHS]
    tables += [getattr(value, "__dict__", None) for each in _users_modules(module) for value in vars(each).values()]
    contents: list[tuple[Any, Any]] = [(table, copy.copy(table)) for table in tables if type(table) in (list, dict)]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]

    def has_kept() -> bool:
        new = [
            value for each, own in members.items() for name, value in vars(each).items() if value is not own.get(name)
        ]
        refilled = any(_ids(table) != _ids(before) for table, before in contents)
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
            if _ids(table) != _ids(before):
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(before)
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _ids(table: Any) -> list[int]:
    return list(map(id, table.values() if isinstance(table, dict) else table))
