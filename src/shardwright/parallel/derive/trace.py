"""One forward pass of a miniature: every module's calls in order, and what each tensor was computed from."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shardwright.parallel.layers.calls import argument_names
from shardwright.parallel.miniature.dummy_inputs import run
from shardwright.parallel.rewrite.splits import is_plain_linear
from shardwright.parallel.trees import Batch, map_tensors, tensors_in

# A tensor as autograd knows it: the node that made it, and which of that node's results it is.
Edge = tuple[Any, int]


def edge_of(tensor: object) -> Edge | None:
    """The edge of a tensor, or None if it has no gradient."""
    return (tensor.grad_fn, tensor.output_nr) if isinstance(tensor, Tensor) and tensor.grad_fn else None


@dataclass
class ModuleCall:
    """One call of a module. Values and edges are as they were then, whatever the model has written since.

    Attributes:
        start, end: Its place among all the beginnings and ends of calls.
        given: Its arguments by name, in the order that they were passed.
        inputs: The edge of each of them that has one.
        values: Copies of those that are tensors.
        returned: What it returned, and `output` a copy of that.
        result: The edge of the first tensor there, and `version` how often that had been written to.
    """

    start: int
    given: dict[str, Any]
    inputs: dict[str, Edge]
    values: dict[str, Tensor]
    end: int = 0
    returned: Any = None
    output: Any = None
    result: Edge | None = None
    version: int = 0

    @property
    def hidden(self) -> str | None:
        """The argument that is taken for the hidden states."""
        first = next(iter(self.given), None)
        if first in self.values and first is not None and "hidden_states" not in self.values:
            return first
        return "hidden_states" if "hidden_states" in self.values else next(iter(self.values), None)


@dataclass
class Sources:
    """Where a walk back through the graph ended, and the kinds of node on the way."""

    edges: set[Edge] = field(default_factory=set)
    parameters: set[str] = field(default_factory=set)
    operations: set[str] = field(default_factory=set)


class Trace:
    """One run of `model` on `batch`. `calls` has each module's calls, under all its paths."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.batch = batch
        self._clock = itertools.count()
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._calls: dict[nn.Module, list[ModuleCall]] = defaultdict(list)
        hooks = [module.register_forward_pre_hook(self._enter, with_kwargs=True) for module in model.modules()]
        hooks += [module.register_forward_hook(self._leave) for module in model.modules()]
        try:
            self.outputs = run(model, batch)
        finally:
            for hook in hooks:
                hook.remove()
        self.calls = {path: self._calls[module] for path, module in model.named_modules(remove_duplicate=False)}
        self.uses = self._count_uses()

    def _enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        names = itertools.chain(argument_names(module), map(str, itertools.count()))
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = {name: edge for name, value in given.items() if (edge := edge_of(value))}
        values = {name: value.detach().clone() for name, value in given.items() if isinstance(value, Tensor)}
        self._calls[module].append(ModuleCall(next(self._clock), given, inputs, values))

    def _leave(self, module: nn.Module, _: object, output: Any) -> Any:
        if is_plain_linear(module):  # Its result is a view, and writing to a view reroutes the graph around it.
            output = output.clone()
        call = next(call for call in reversed(self._calls[module]) if not call.end)
        call.end = next(self._clock)
        call.returned = output
        call.output = map_tensors(lambda tensor: tensor.detach().clone(), output)
        if tensors := tensors_in(output):
            call.result = edge_of(tensors[0])
            call.version = tensors[0]._version
        return output

    def _count_uses(self) -> Counter[str]:
        """How many operations read each parameter."""
        uses = Counter[str]()
        seen = {tensor.grad_fn for tensor in tensors_in(self.outputs) if tensor.grad_fn}
        pending = list(seen)
        while pending:
            for node, _ in pending.pop().next_functions:
                if (variable := getattr(node, "variable", None)) is not None:
                    uses[self._names.get(variable, "")] += 1
                elif node is not None and node not in seen:
                    seen.add(node)
                    pending.append(node)
        return uses

    def sources(self, starts: Iterable[Edge | None], stops: Collection[Edge]) -> Sources:
        """What the tensors at `starts` were computed from, going no further back than `stops`."""
        found = Sources()
        seen = set()
        pending = [start for start in starts if start]
        while pending:
            node, _ = edge = pending.pop()
            if edge in stops:
                found.edges.add(edge)
            elif (variable := getattr(node, "variable", None)) is not None:
                found.parameters.add(self._names.get(variable, ""))
            elif node is not None and node not in seen:
                seen.add(node)
                found.operations.add(node.name())
                pending += node.next_functions
        return found
