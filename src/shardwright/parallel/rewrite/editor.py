"""The few kinds of change that rules and passes make to a model's instances, with a log to undo them."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial

from torch import Tensor, nn


class Editor:
    """An editor changes a model and can change it back. Its log holds no tensors, so it keeps no memory alive."""

    def __init__(self) -> None:
        self.changes: Counter[tuple[str, str]] = Counter()
        self._undo: list[Callable[[], None]] = []
        self._sets: list[tuple[object, str, Callable[[], None]]] = []

    def note(self, old: str, new: str) -> None:
        """Count a change for the plan's table. Users read it, so it names no class of ours."""
        self.changes[old, new] += 1

    def set(self, owner: object, name: str, value: object) -> None:
        """Set a plain attribute of one instance."""
        if name in vars(owner) or isinstance(getattr(type(owner), name, None), property):
            self._undo.append(partial(setattr, owner, name, getattr(owner, name)))
        else:
            self._undo.append(partial(_forget, owner, name))
        self._sets.append((owner, name, self._undo[-1]))
        setattr(owner, name, value)

    @contextlib.contextmanager
    def lifted(self, names: Collection[str]) -> Iterator[None]:
        """Undo for a while what has been `set` under these names."""
        sets = [(owner, name, undo) for owner, name, undo in self._sets if name in names and name in vars(owner)]
        now = [(owner, name, vars(owner)[name]) for owner, name, _ in sets]
        for _, _, undo in reversed(sets):
            undo()
        try:
            yield
        finally:
            for owner, name, value in now:
                setattr(owner, name, value)

    def unset(self, owner: object, name: str) -> None:
        """Remove a plain attribute of one instance."""
        self._undo.append(partial(setattr, owner, name, vars(owner).pop(name)))

    def wrap(self, module: nn.Module, function: Callable[..., object], *leading: object) -> None:
        """Make `module` run `function(*leading, forward, ...)`, where `forward` is what it ran until now.

        Unlike a hook, this also holds for those who call `forward` directly, as PEFT does. Unlike a closure, it
        follows the module into a deep copy.
        """
        wrapped = partial(function, *leading, module.forward)
        # Trainer and `generate` choose what to pass by the signature.
        wrapped.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
        self.set(module, "forward", wrapped)

    def become(self, module: nn.Module, kind: type, **attributes: object) -> None:
        """Change the class of one module. Its parameters, ties and hooks stay."""
        self._undo.append(partial(setattr, module, "__class__", type(module)))
        module.__class__ = kind
        for name, value in attributes.items():
            self.set(module, name, value)

    def replace(self, parent: nn.Module, name: str, new: nn.Module) -> None:
        """Put `new` in place of a submodule, whose tensors it takes over."""
        old = parent.get_submodule(name)
        self.note(type(old).__name__, type(new).__name__)
        self._undo.append(partial(_exchange, parent, name, old))
        _exchange(parent, name, new)

    def on_undo(self, action: Callable[[], None]) -> None:
        """Log how to undo a change that was made otherwise."""
        self._undo.append(action)

    def follow(self, earlier: Editor) -> None:
        """Take over the log of an editor whose changes came before this one's."""
        self._undo.insert(0, earlier.undo)

    def undo(self) -> None:
        """Undo all changes, the last one first."""
        self._sets.clear()
        while self._undo:
            self._undo.pop()()


def set_by_path(model: nn.Module, path: str, value: object) -> None:
    """Set the parameter, buffer or submodule at a dotted `path`."""
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, value)


def parameter_paths(model: nn.Module) -> dict[Tensor, list[str]]:
    """All the paths of each parameter. The first is the name that a tied weight is saved under."""
    paths: dict[Tensor, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(path)
    return paths


def _forget(owner: object, name: str) -> None:
    vars(owner).pop(name, None)


def _exchange(parent: nn.Module, name: str, new: nn.Module) -> None:
    old = parent.get_submodule(name)
    kept = set(new.modules())
    for path, tensor in old.state_dict(keep_vars=True).items():
        set_by_path(new, path, tensor)
        if old.get_submodule(path.rpartition(".")[0]) not in kept:
            set_by_path(old, path, None)
    set_by_path(parent, name, new.train(old.training))
