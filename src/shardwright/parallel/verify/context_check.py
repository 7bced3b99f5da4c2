"""Whether a model mixes positions outside attention: two threads run a miniature as `cp` ranks would."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.common.processes import Group
from shardwright.parallel.comm.mesh import offline_mesh
from shardwright.parallel.layers.balance import setting
from shardwright.parallel.layers.calls import Forward, hidden_input
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layout import Layout
from shardwright.parallel.miniature.comparison import CHECK_TOLERANCE, is_close
from shardwright.parallel.miniature.dummy_inputs import first_output, run, take
from shardwright.parallel.miniature.miniature import Miniature, undisturbed
from shardwright.parallel.policy import Policy, RouterLoss
from shardwright.parallel.rewrite.context import eager_attention_of, split_positions
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.structure import find_structure
from shardwright.parallel.trees import Batch, tensors_in
from shardwright.parallel.verify.comparing import with_rules

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class _Threads(Group):
    """A group whose ranks are threads."""

    barrier: Any = None
    posted: dict[int, object] = field(default_factory=dict)

    def _exchange(self, value: object) -> list[Any]:
        self.posted[self.rank] = value
        self.barrier.wait()
        values = [self.posted[rank] for rank in range(self.size)]
        self.barrier.wait()
        return values

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.stack(self._exchange(tensor))

    def all_to_all_rows(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return torch.cat([parts[self.rank] for parts in self._exchange(rows.split(sent))])


class _OwnNumbering(TorchFunctionMode):
    """A mode that fails if positions are counted from 0. That may matter only at lengths beyond a miniature's."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.arange and len(result) == self._length:
            raise ValueError("it numbers its positions itself")
        return result


def _without_own_numbering(forward: Forward, /, *args: object, **kwargs: object) -> object:
    with _OwnNumbering(hidden_input(args, kwargs).shape[1]):
        return forward(*args, **kwargs)


def find_mixing(miniature: Miniature, policy: Policy) -> str | None:
    """A sentence that says where the model mixes positions outside attention, or None if it does not."""
    with undisturbed():
        switch = {RouterLoss.switch: False} if setting(miniature.model, RouterLoss.switch) else {}
        inputs = take(miniature.inputs[-1], 0, 2) | switch
        stock, *models = (with_rules(miniature.copy(), policy).eval() for _ in range(3))
        expected = _watch(stock, policy)[0]
        running = [_watch(model, policy) for model in models]
        with torch.no_grad():
            wanted = first_output(run(stock, inputs))
        barrier = threading.Barrier(2)
        posted = dict[int, object]()
        ranks = [_as_rank(model, policy, _Threads(rank, 2, None, barrier, posted)) for rank, model in enumerate(models)]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda rank: rank(inputs), ranks))
    for result, (_, open_) in zip(results, running, strict=True):
        if isinstance(result, Exception) and not isinstance(result, threading.BrokenBarrierError):
            where = open_[-1] if open_ else "It"
            return f"{where} cannot run on some of them ({str(result).rstrip('.')}). Use tp or pp."
    if all(isinstance(result, Tensor) and is_close(result, wanted, CHECK_TOLERANCE) for result in results):
        return None
    for path, whole in expected.items():
        halves = [found[path] for found, _ in running if path in found]
        if len(halves) == 2 and not _are_halves(halves, whole):
            return f"{path} mixes them outside attention. Use tp or pp."
    return "It mixes them outside attention. Use tp or pp."


def _as_rank(model: PreTrainedModel, policy: Policy, group: _Threads) -> Callable[[Batch], Tensor | Exception]:
    structure = find_structure(model, policy)
    editor = Editor()
    mesh = offline_mesh(Layout(cp=2), group.rank, "cpu")
    mesh.cp = group
    context = split_positions(model, structure, RunState(mesh, by_context=True), editor)
    editor.wrap(model.get_submodule(structure.layers[0]), context.note_length)
    for module in filter(eager_attention_of, model.get_submodule(structure.stacks[0].path).modules()):
        editor.wrap(module, _without_own_numbering)

    def attempt(inputs: Batch) -> Tensor | Exception:
        try:
            with torch.no_grad():
                return first_output(run(model, inputs))
        except Exception as error:
            group.barrier.abort()
            return error

    return attempt


def _watch(model: nn.Module, policy: Policy) -> tuple[dict[str, Tensor], list[str]]:
    """What the layers' modules will return, in the order that they do, and those that are running."""
    results = dict[str, Tensor]()
    running = list[str]()

    def leave(path: str, module: nn.Module, args: object, output: object) -> None:
        running.pop()
        if (tensors := tensors_in(output)) and tensors[0].is_floating_point():
            results[path] = tensors[0].clone()

    for stack in find_structure(model, policy).stacks:
        for path, module in model.get_submodule(stack.path).named_modules(prefix=stack.path):
            module.register_forward_pre_hook(lambda *_, path=path: running.append(path))
            module.register_forward_hook(partial(leave, path))
    return results, running


def _are_halves(halves: list[Tensor], whole: Tensor) -> bool:
    """Whether `halves` join to `whole`. It is also true where that cannot be told, as for flattened rows."""
    cut = [dim for dim, sizes in enumerate(zip(halves[0].shape, whole.shape, strict=False)) if len(set(sizes)) > 1]
    if len(cut) != 1 or cut == [0] or 2 * halves[0].shape[cut[0]] < whole.shape[cut[0]]:
        return True
    return is_close(torch.cat(halves, cut[0]).narrow(cut[0], 0, whole.shape[cut[0]]), whole, CHECK_TOLERANCE)
