"""Sharing out the work of any module, while every dp rank runs its code on the global batch.

The outermost calls that prove to treat each row alone are cut by rows, and their outputs gathered with gradients.
Whatever is around them, such as a loss that compares the rows, sees them all. So the results are one process's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import pickle
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from shardwright.common.ranges import even_ranges
from shardwright.errors import ModelError
from shardwright.parallel.comm import random
from shardwright.parallel.layers import lockstep
from shardwright.parallel.layers.batch_norm import synchronised
from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layers.user_code import has_users_hooks
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.step import row_probe
from shardwright.parallel.step.gathered import Parts, ShardedTensor, whole
from shardwright.parallel.trees import leaves_in, map_leaves, map_tensors, tensors_in, with_tensors

logger = logging.getLogger(__name__)

_PLAIN = (Tensor, bool, int, float, str, torch.dtype, torch.device, type(None))
_LARGE = 0.1  # The least share of the parameters for which a module without parts is worth gathering after.


class RowSharing:
    """This class wraps the modules of one model. Their calls are collective while the state has the `global_batch`."""

    def __init__(self, model: nn.Module, state: RunState, editor: Editor) -> None:
        self._model = model
        self._state = state
        self._group = state.mesh.dp
        self._is_filler: bool | None = None  # While a part of the rows runs: whether it only keeps this rank in step.
        self._last: dict[nn.Module, bool | None] = {}  # What that was at each module's last call.
        self._calls = Counter[Hashable]()
        self._coupled: set[Hashable] = set()
        self._tried: set[Hashable] = set()  # Each kind of call, with the settings under which it has been tried.
        self._has_shared = False
        for norm in filter(row_probe.is_plain_norm, model.modules()):
            editor.note(type(norm).__name__, "synchronised over the dp ranks")
            editor.wrap(norm, self._normalise, norm)

    def wrap_calls(self, layers: Collection[nn.Module], editor: Editor) -> None:
        """This goes around all other passes, whereas the batch norms are wrapped before any."""
        total = _size(self._model)
        inner = {module for layer in layers for module in list(layer.modules())[1:]}
        for module in self._model.modules():
            is_called = type(module).forward is not nn.Module.forward
            if is_called and module not in inner and not row_probe.is_plain_norm(module):
                size = _size(module)
                if size >= _LARGE * total or (size and (module in layers or bool(module._modules))):
                    editor.wrap(module, self._call, module)

    def _place_of(self, module: nn.Module) -> bool | None:
        """None if the module is called with the global batch, and else whether its rows are a filler."""
        if not self._state.global_batch:
            return self._state.filler
        is_recomputed = self._is_filler is None and torch._C._current_graph_task_id() != -1
        self._last[module] = self._last.get(module) if is_recomputed else self._is_filler
        return self._last[module]

    @torch.compiler.disable
    def _normalise(self, norm: nn.Module, forward: Forward, x: Tensor, /) -> Tensor:
        if (is_filler := self._place_of(norm)) is None:
            return forward(x)
        return synchronised(dataclasses.replace(self._state, filler=is_filler), norm, forward, x)

    def _call(self, module: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
        if self._place_of(module) is not None:
            return forward(*args, **kwargs)
        call = _Call(forward, args, kwargs)
        key = (module, module.training, call.form)
        if call.can_be_cut and self._is_proved(key, module, call):
            if (outputs := self._run_shared(call)) is not None:
                self._has_shared = True
                return outputs
            self._coupled.add(key)
        if any(isinstance(tensor, ShardedTensor) for tensor in tensors_in((args, kwargs))):
            args, kwargs = map_tensors(whole, (args, kwargs))
        outputs = forward(*args, **kwargs)
        if module is self._model and call.can_be_cut and not self._has_shared and self._state.mesh.rank == 0:
            self._has_shared = True
            logger.warning(
                "No part of %s treats each row alone, so every dp rank runs the whole global batch. That is exact, but "
                "saves no time.",
                type(module).__name__,
            )
        return outputs

    def _is_proved(self, key: Hashable, module: nn.Module, call: _Call) -> bool:
        """A module may couple rows only at times. So a call with new settings is tried, as are calls 1, 2, 4, 8..."""
        if key in self._coupled:
            return False
        self._calls[key] += 1
        count = self._calls[key]
        if any(map(has_users_hooks, module.modules())):  # A loss may read what a hook has kept.
            return False
        settings = row_probe.settings_of(module, call.arguments)
        is_due = count.bit_count() == 1 or (key, settings) not in self._tried
        if self._group.sum_counts([is_due], self._state.mesh.device) == [0]:
            return True
        self._tried.add((key, settings))
        rows = min(call.rows, row_probe.ROWS)
        first = call.map_rows(lambda tensor: whole(tensor[:rows]).detach())

        def run(places: list[int], watch: row_probe.Watch) -> list[Tensor]:
            part = first.map_rows(lambda tensor: watch.follow(tensor[places]))
            before = part.contents()
            with watch:
                outputs = part.run()
            is_unchanged = part.contents() == before or part.place_of(outputs) is not None
            return tensors_in(outputs) if is_unchanged and _row_forms(outputs, len(places)) else []

        with self._in_part(is_filler=False):
            proved = row_probe.treats_rows_alone(module, run, rows, count, self._state.mesh.device)
        proved &= row_probe.settings_of(module, call.arguments) == settings  # Or every trial would move a global on.
        if not all(self._group.all_gather_object(proved)):
            self._coupled.add(key)
        return key not in self._coupled

    @contextlib.contextmanager
    def _in_part(self, is_filler: bool) -> Iterator[None]:
        self._is_filler = is_filler
        try:
            yield
        finally:
            self._is_filler = None

    def _run_shared(self, call: _Call) -> object:
        """The outputs for all rows, or None if the ranks' outputs cannot be joined."""
        mesh = self._state.mesh
        runs = even_ranges(call.rows, self._group.size)
        counts = list(map(len, runs))
        run = runs[self._group.rank] or runs[0]
        # Each rank draws its own masks. The stream that all share moves on only if one has drawn.
        with torch.random.fork_rng(devices=[]):
            seed = random.mix(_draw(), self._group.rank)
        with random.seeded(seed, mesh.device), self._in_part(is_filler=not counts[self._group.rank]):
            before = pickle.dumps(random.get_states(mesh.device))
            part = call.map_rows(lambda tensor: whole(tensor)[run.start : run.stop].clone())
            outputs = part.run()
            has_drawn = pickle.dumps(random.get_states(mesh.device)) != before
        lockstep.require_same_layer(self._state, lockstep.END)
        forms, draws = zip(*self._group.all_gather_object((_row_forms(outputs, len(run)), has_drawn)), strict=True)
        if any(draws):
            _draw()
        if forms[0] is None or len(set(forms)) > 1:
            return None
        joined = [Parts(mesh, each[: counts[self._group.rank]], 0, counts).as_tensor() for each in tensors_in(outputs)]
        found = map_leaves(lambda leaf: _NoCache() if isinstance(leaf, Cache) else leaf, with_tensors(outputs, joined))
        if isinstance(outputs, dict) and (place := part.place_of(outputs)) is not None:
            call.arguments[place].update(found)  # As sentence-transformers does, it has added to its argument.
        return found


class _Call:
    """A call of a module. Its rows are those of its first tensor, and any tensor with as many goes by them."""

    def __init__(self, forward: Forward, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._forward = forward
        self._args = args
        self._kwargs = kwargs
        self.arguments: list[Any] = [*args, *kwargs.values()]
        leaves = leaves_in((args, kwargs))
        tensors = tensors_in(leaves)
        self.rows = next((len(tensor) for tensor in tensors if tensor.ndim), 0)
        self.form = (tuple(kwargs), len(leaves), tuple((each.ndim, self._goes_by_row(each)) for each in tensors))
        has_list = any(self._is_list_of_rows(each) for each in leaves_in((args, kwargs), self._is_list_of_rows))
        self.can_be_cut = self.rows > 1 and not has_list and all(isinstance(leaf, _PLAIN) for leaf in leaves)

    def _goes_by_row(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == (self.rows,)

    def _is_list_of_rows(self, value: object) -> bool:
        return isinstance(value, list) and len(value) == self.rows

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> _Call:
        """The call, with `function` applied to each tensor that goes by row."""
        given = (self._args, self._kwargs)
        return _Call(self._forward, *map_tensors(lambda t: function(t) if self._goes_by_row(t) else whole(t), given))

    def contents(self) -> list[tuple[int, int]]:
        """What changes if the module writes to an argument."""
        return [(id(leaf), getattr(leaf, "_version", 0)) for leaf in leaves_in(self.arguments)]

    def place_of(self, outputs: object) -> int | None:
        """Which argument the module has returned, if it has."""
        return next((place for place, each in enumerate(self.arguments) if each is outputs), None)

    def run(self) -> object:
        return self._forward(*self._args, **self._kwargs)


class _NoCache:
    """What stands for a key/value cache that has only this rank's rows."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ModelError("Under dp, a model within a module returns no cache. To have one, pass it a DynamicCache().")


def _row_forms(outputs: object, rows: int) -> Hashable:
    """What must be alike on all ranks for their outputs to be joined. None if one is not a result for each row."""
    leaves: list[Any] = [leaf for leaf in leaves_in(outputs) if not isinstance(leaf, Cache)]
    tensors = tensors_in(leaves)
    others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    if not tensors or any(each.shape[:1] != (rows,) for each in tensors):
        return None
    if any(isinstance(leaf, float) or not isinstance(leaf, _PLAIN) for leaf in others):
        return None
    return tuple(others), tuple((each.shape[1:], each.dtype, each.requires_grad) for each in tensors)


def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
