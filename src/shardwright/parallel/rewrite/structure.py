"""A policy's roles, found in one model and checked against it. Paths are whole from here on."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardwright.errors import PolicyError
from shardwright.parallel.policy import Attention, Experts, Loss, Mlp, Policy, RmsNorm, Stack
from shardwright.parallel.rewrite.rules import matching_class


@dataclass(frozen=True)
class Projection:
    """A linear at `path`. With an adapter around it, the linear itself is at `base`."""

    path: str
    base: str
    inputs: int
    outputs: int
    transposed: bool


@dataclass(frozen=True)
class Block:
    """An attention block or an MLP. `parent` holds its column projections.

    `units` counts its query heads and its key/value heads, or twice its hidden units.
    """

    role: Attention | Mlp
    path: str
    parent: str
    columns: tuple[Projection, ...]
    row: Projection
    layer: int
    units: tuple[int, int]


@dataclass(frozen=True)
class Mixture:
    """The `count` experts at `path`. With an adapter around them, the module itself is at `base`."""

    role: Experts
    path: str
    base: str
    layer: int
    count: int


@dataclass(frozen=True)
class Layers:
    """A stack. `home` is the transformers model that runs it, and `indices` count over all stacks.

    `kinds` has, for each layer, the index of the first that is built like it.
    """

    role: Stack
    path: str
    home: str
    indices: range
    stem: tuple[str, ...]
    tail: tuple[str, ...]
    positions: int
    kinds: tuple[int, ...]

    def layer_path(self, index: int) -> str:
        return join(self.path, str(index - self.indices.start))


@dataclass(frozen=True)
class ModelStructure:
    """Where everything that a policy names is. The towers' layers are counted after those of the other stacks."""

    stacks: tuple[Layers, ...]
    towers: tuple[Layers, ...]
    blocks: tuple[Block, ...]
    mixtures: tuple[Mixture, ...]
    routers: tuple[str, ...]
    replicated: tuple[str, ...]
    embeddings: tuple[str, ...]
    head: str | None
    norms: tuple[tuple[str, RmsNorm], ...]
    loss: Loss | None

    @property
    def layers(self) -> list[str]:
        """The paths of all layers but the towers', in the order that they run."""
        return [stack.layer_path(index) for stack in self.stacks for index in stack.indices]

    def stack_of(self, index: int) -> Layers:
        return next(stack for stack in (*self.stacks, *self.towers) if index in stack.indices)


def join(*parts: str) -> str:
    """A dotted path. The model itself has the empty one."""
    return ".".join(filter(None, parts))


def ancestors(path: str) -> list[str]:
    """The paths above `path`, the nearest first."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def is_within(path: str, above: str) -> bool:
    """Whether `path` is `above`, or something in it."""
    return not above or f"{path}.".startswith(f"{above}.")


def moved(path: str, moves: Mapping[str, str]) -> str:
    """`path`, after some modules have gone to other paths."""
    module = next((above for above in (path, *ancestors(path)) if above in moves), None)
    return path if module is None else moves[module] + path.removeprefix(module)


def without_numbers(path: str) -> str:
    """`path` with a `*` for each index in a list."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def outside(model: nn.Module, paths: Collection[str]) -> Iterator[str]:
    """The outermost modules with parameters that neither are nor contain one of `paths`."""
    above = {ancestor for path in paths for ancestor in ancestors(path)}
    pending = sorted(above)
    for parent in pending:
        for name, child in model.get_submodule(parent).named_children():
            if (path := join(parent, name)) in paths or path in above:
                continue
            if isinstance(child, nn.ModuleList | nn.ModuleDict):  # It is never called, but its children are.
                pending.append(path)
            elif next(child.parameters(), None) is not None:
                yield path


def build_of(module: nn.Module) -> Hashable:
    """What modules that are built alike have in common: their classes and shapes."""
    shapes = tuple((name, parameter.shape) for name, parameter in module.named_parameters())
    return tuple(map(type, module.modules())), shapes


def find_structure(model: PreTrainedModel, policy: Policy) -> ModelStructure:
    """Match `policy` against `model`, and refuse what does not fit."""
    finder = _Finder(model)
    stacks: list[Layers] = []
    lists = nn.ModuleList if isinstance(model, PreTrainedModel) else nn.Module
    for stack in sorted(policy.stacks, key=lambda stack: stack.tower):
        for path in finder.matches(stack.path, lists):
            stacks.append(finder.layers(stack, path, stacks[-1].indices.stop if stacks else 0))
    if policy.stacks and not stacks:
        raise finder.misfit(f"it has no list of layers at {' or '.join(stack.path for stack in policy.stacks)}")
    layers = {stack.layer_path(index): index for stack in stacks for index in stack.indices}
    blocks = []
    roles: list[Attention | Mlp] = [*policy.attention, *policy.mlp]
    for role in roles:
        paths = finder.matches(role.path)
        if not paths and not role.optional:
            raise finder.misfit(f"it has no module at {role.path}, the policy's {type(role).__name__}")
        blocks += [finder.block(role, path, layers) for path in paths]
    mixtures = []
    for experts in policy.experts:
        paths = finder.matches(experts.path)
        if not paths and not experts.optional:
            raise finder.misfit(f"it has no module at {experts.path}, the policy's Experts")
        mixtures += [finder.mixture(experts, path, layers) for path in paths]
    vocabulary = policy.vocabulary
    embeddings = [path for pattern in vocabulary.embedding for path in finder.matches(pattern)] if vocabulary else []
    heads = finder.matches(vocabulary.head) if vocabulary and vocabulary.head else []
    norms = [
        (path, norm)
        for norm in policy.norms
        for path, module in model.named_modules()
        if _runs_as(module, norm.owner) and getattr(module, "weight", None) is not None  # Some are made without one.
    ]
    for path, norm in norms:
        finder.attribute(path, norm.eps)
    loss = next((loss for loss in reversed(policy.losses) if _runs_as(model, loss.owner)), None)
    if loss and not heads and any(term.kind == "tokens" for term in loss.terms):
        raise finder.misfit(f"its loss needs the vocabulary's head, but it has no {vocabulary and vocabulary.head}")
    routers = finder.matches(loss.router.path) if loss and loss.router else []
    if loss and loss.router and not routers:
        raise finder.misfit(f"it has no router at {loss.router.path}")
    return ModelStructure(
        stacks=tuple(stack for stack in stacks if not stack.role.tower),
        towers=tuple(stack for stack in stacks if stack.role.tower),
        blocks=tuple(blocks),
        mixtures=tuple(mixtures),
        routers=tuple(routers),
        replicated=tuple(path for pattern in policy.replicated for path in finder.matches(pattern)),
        embeddings=tuple(embeddings),
        head=next(iter(heads), None),
        norms=tuple(norms),
        loss=loss,
    )


def find_block(model: PreTrainedModel, role: Attention | Mlp, path: str) -> Block:
    """Match one role at `path`, outside any stack."""
    return _Finder(model, path).block(role, path, {path: 0})


def _runs_as(module: nn.Module, owner: type | str) -> bool:
    """Whether `module` is an `owner` that has kept that class's `forward`."""
    kind: Any = matching_class(module, owner)
    if kind is None:
        return False
    own = getattr(vars(module).get("forward"), "__self__", None) is module
    classes = type(module).__mro__
    return not own and not any("forward" in vars(subclass) for subclass in classes[: classes.index(kind)])


class _Finder:
    def __init__(self, model: PreTrainedModel, within: str = "") -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.get_submodule(within).named_modules(None, within, False))
        self._by_depth: dict[int, list[list[str]]] = defaultdict(list)
        for path in self.modules:
            self._by_depth[path.count(".") + 1].append(path.split("."))

    def misfit(self, reason: str) -> PolicyError:
        return PolicyError(f"The policy does not fit {type(self.model).__name__}: {reason}.")

    def matches(self, pattern: str, kind: type = nn.Module) -> list[str]:
        if pattern.startswith("^"):
            wanted = pattern[1:].split(".")
            alike = (parts for parts in self._by_depth[len(wanted)] if all(map(fnmatchcase, parts, wanted)))
            paths = map(".".join, alike) if "*" in pattern else [pattern[1:]]
            return [path for path in paths if isinstance(self.modules.get(path), kind)]
        wanted = pattern.split(".")
        return [
            path
            for path, module in self.modules.items()
            if len(parts := path.split(".")[-len(wanted) :]) == len(wanted)
            and all(map(fnmatchcase, parts, wanted))
            and isinstance(module, kind)
        ]

    def attribute(self, path: str, name: str) -> Any:
        try:
            return attrgetter(name)(self.modules[path])
        except AttributeError:
            raise self.misfit(f"{path or 'it'} has no attribute {name!r}") from None

    def layers(self, role: Stack, path: str, first: int) -> Layers:
        def nearest(name: str) -> str:
            places = [name[1:]] if name.startswith("^") else [join(above, name) for above in ancestors(path)]
            found = next((place for place in places if place in self.modules), None)
            if found is None:
                raise self.misfit(f"it has no module {name!r} beside or above {path}")
            return found

        layers = self.modules[path]
        if len(set(layers)) != len(layers) or not layers:
            raise self.misfit(f"{path} is empty, or has one layer in it several times")
        home = next((above for above in ancestors(path) if isinstance(self.modules[above], PreTrainedModel)), "")
        # Under tp, the gradient of what the stack attends to is summed at this argument.
        if role.reads and role.memory and role.memory not in inspect.signature(self.modules[home].forward).parameters:
            raise self.misfit(f"{home or 'it'} takes no argument {role.memory!r}, the `memory` of the stack {path}")
        if role.layerdrop:
            self.attribute(home, role.layerdrop)
        positions: Any = role.positions
        if isinstance(positions, str):
            positions = getattr(self.model.config, positions, None)
        if positions is None:
            raise self.misfit(f"its config has no {role.positions!r}")
        stem = tuple(map(nearest, role.stem))
        tail = tuple(map(nearest, role.tail))
        builds = list(map(build_of, layers))
        kinds = tuple(first + builds.index(build) for build in builds)
        return Layers(role, path, home, range(first, first + len(layers)), stem, tail, positions, kinds)

    def unadapted(self, path: str) -> str:
        while join(path, "base_layer") in self.modules:
            path = join(path, "base_layer")
        return path

    def projection(self, path: str) -> Projection:
        if path not in self.modules:
            raise self.misfit(f"it has no module {path}")
        base = self.unadapted(path)
        weight = getattr(self.modules[base], "weight", None)
        if weight is None or weight.ndim != 2:
            raise self.misfit(f"{path} is a {type(self.modules[base]).__name__}, not a linear")
        transposed = isinstance(self.modules[base], Conv1D)
        inputs, outputs = weight.shape if transposed else reversed(weight.shape)
        return Projection(path, base, inputs, outputs, transposed)

    def layer_of(self, path: str, layers: dict[str, int]) -> int:
        layer = next((layers[above] for above in (path, *ancestors(path)) if above in layers), None)
        if layer is None:
            raise self.misfit(f"{path} is in none of the policy's stacks")
        return layer

    def mixture(self, role: Experts, path: str, layers: dict[str, int]) -> Mixture:
        base = self.unadapted(path)
        count = self.attribute(base, role.count)
        for name, parameter in self.modules[base].named_parameters():
            if parameter.shape[:1] != (count,):
                raise self.misfit(f"{join(base, name)} does not have an entry for each of {count} experts")
        return Mixture(role, path, base, self.layer_of(path, layers), count)

    def block(self, role: Attention | Mlp, path: str, layers: dict[str, int]) -> Block:
        layer = self.layer_of(path, layers)
        if isinstance(role, Attention):
            names = [*role.qkv, *role.gates]
            out = role.out
        else:
            names = [name for name in role.up if join(path, name) in self.modules] or list(role.up)
            out = role.down
        columns = tuple(self.projection(join(path, name)) for name in names)
        row = self.projection(join(path, out))
        parent = ancestors(columns[0].path)[0]
        if isinstance(role, Attention):
            return Block(role, path, parent, columns, row, layer, self.heads(role, path, parent, columns, row))
        if any(column.outputs % row.inputs if role.packed else column.outputs != row.inputs for column in columns):
            raise self.misfit(f"the projections into {path} are not as wide as the input of {row.path}")
        return Block(role, path, parent, columns, row, layer, (row.inputs, row.inputs))

    def heads(
        self, role: Attention, path: str, parent: str, columns: tuple[Projection, ...], row: Projection
    ) -> tuple[int, int]:
        if role.heads:
            queries, keys = role.heads
            if len(role.qkv) > 3 or queries % keys or row.inputs % queries:
                raise self.misfit(f"the projections of {path} are not those of {queries} heads that share {keys} keys")
            return queries, keys
        size = self.attribute(parent, role.head_size)
        keys, odd = divmod(sum(column.outputs for column in columns[: len(role.qkv)]) - row.inputs, 2 * size)
        if len(role.qkv) > 3 or odd or keys < 1 or row.inputs % (keys * size):
            raise self.misfit(f"the projections of {path} are not queries, keys and values in heads of {size}")
        return row.inputs // size, keys
