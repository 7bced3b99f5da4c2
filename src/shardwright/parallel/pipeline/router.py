"""Stage surgery. Every stage runs the model's own `forward`; a route decides what each module does when called."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from shardwright.parallel.layers.calls import CallArgs, Forward
from shardwright.parallel.rewrite.design import Design
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.structure import Layers

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel


class Route(Protocol):
    """One way through a model whose parameters are sharded over stages."""

    def unit(self, path: str, stages: frozenset[int], forward: Forward, call: CallArgs) -> object:
        """A module outside the layers, which belongs to `stages`, is called."""

    def layer(self, index: int, forward: Forward, call: CallArgs) -> object:
        """A layer is called."""

    def stack(self, stack: Layers, forward: Forward, call: CallArgs) -> object:
        """The model that runs a stack is called."""


class Router:
    """A router sends the calls of one model's modules to the current route."""

    def __init__(self, model: PreTrainedModel, design: Design, default: Route, editor: Editor) -> None:
        self._route = default
        self._units = design.stages.units
        units: dict[nn.Module, list[str]] = {}  # One module may have several paths, on different stages.
        for path in design.stages.units:
            units.setdefault(model.get_submodule(path), []).append(path)
        for module, paths in units.items():
            editor.wrap(module, self._unit, paths[0], frozenset(design.stages.units[path] for path in paths))
        for index, path in enumerate(design.structure.layers):
            editor.note(type(model.get_submodule(path)).__name__, "pipeline-parallel")
            editor.wrap(model.get_submodule(path), self._layer, index)
        for stack in design.structure.stacks:
            editor.wrap(model.get_submodule(stack.home), self._stack, stack)

    @contextlib.contextmanager
    def along(self, route: Route) -> Iterator[None]:
        """Take `route` inside."""
        default = self._route
        self._route = route
        try:
            yield
        finally:
            self._route = default

    def on_stage_of(self, path: str, function: Forward, *args: object) -> Any:
        """CallArgs `function` as if it were the module at `path`."""
        if path not in self._units:
            return function(*args)
        return self._unit(path, frozenset([self._units[path]]), function, *args)

    def _unit(self, path: str, stages: frozenset[int], forward: Forward, /, *args: object, **kwargs: object) -> object:
        return self._route.unit(path, stages, forward, (args, kwargs))

    def _layer(self, index: int, forward: Forward, /, *args: object, **kwargs: object) -> object:
        return self._route.layer(index, forward, (args, kwargs))

    def _stack(self, stack: Layers, forward: Forward, /, *args: object, **kwargs: object) -> object:
        return self._route.stack(stack, forward, (args, kwargs))
