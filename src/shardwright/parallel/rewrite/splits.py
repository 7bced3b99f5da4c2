"""How parameters are cut: attention by head, MLPs by hidden unit, mixtures by expert, the vocabulary by token."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwright.common.ranges import even_ranges
from shardwright.errors import OptionError, PolicyError
from shardwright.parallel.layout import Layout
from shardwright.parallel.policy import Attention
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.placement import Ranges, Split
from shardwright.parallel.rewrite.structure import (
    Block,
    Mixture,
    ModelStructure,
    Projection,
    ancestors,
    is_within,
    join,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class Splits:
    """The cuts of one model.

    Attributes:
        parameters: The cut of each parameter that has one, by path.
        partial: The paths of parameters of which each rank gets only a term of the gradient.
        heads: For each block's row projection, each rank's query heads and key/value heads, or twice its units.
        across: For each module that takes all of a block's heads or units, each rank's share of its input.
        overlapping: The cuts of projections that pack a rank's own heads with ones that other ranks hold too.
        experts: For each mixture that is split, the experts of each rank along the axis `experts`.
        tokens: Each rank's tokens, or None if the vocabulary stays whole.
    """

    parameters: dict[str, Split] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    heads: dict[str, list[tuple[range, range]]] = field(default_factory=dict)
    across: dict[str, list[range]] = field(default_factory=dict)
    overlapping: dict[str, Split] = field(default_factory=dict)
    experts: dict[str, list[range]] = field(default_factory=dict)
    tokens: list[range] | None = None

    def covers(self, path: str) -> bool:
        """Whether a role has said what becomes of a parameter."""
        return path in self.parameters or path in self.partial


def split_heads(queries: int, keys: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and key/value heads. With fewer of the latter than ranks, several ranks hold one."""
    group = queries // keys
    if keys >= ranks:
        return [(_scaled(own, group), own) for own in even_ranges(keys, ranks)]
    return [
        (range(key * group + own.start, key * group + own.stop), range(key, key + 1))
        for key, replicas in enumerate(even_ranges(ranks, keys))
        for own in even_ranges(group, len(replicas))
    ]


def split_tokens(tokens: int, ranks: int, multiple: int) -> list[range]:
    """Each rank's tokens. All but the last rank's are a whole number of `multiple`, if there are enough for that."""
    multiple = multiple if tokens >= ranks * multiple else 1
    runs = [_scaled(run, multiple) for run in even_ranges(tokens // multiple, ranks)]
    return [*runs[:-1], range(runs[-1].start, tokens)]


def widest_tp(structure: ModelStructure) -> int:
    """The most tensor-parallel ranks that each get something of every block."""
    return min((block.units[0] for block in structure.blocks), default=1)


def find_splits(model: PreTrainedModel, structure: ModelStructure, layout: Layout, multiple: int) -> Splits:
    """The cuts for `layout`. Refuses a model with a parameter that they would leave wrong."""
    splits = Splits()
    if layout.ep > 1 and not structure.mixtures:
        raise OptionError(f"ep={layout.ep} splits a mixture of experts, but none was found in {type(model).__name__}.")
    if layout.ep * layout.tp > 1:
        for mixture in structure.mixtures:
            _split_experts(model, mixture, len(structure.layers), layout, splits)
    if layout.tp == 1:
        return splits
    if not structure.blocks:
        raise OptionError(f"tp={layout.tp} splits attention blocks and MLPs, but the policy names none.")
    if layout.tp > (widest := widest_tp(structure)):
        raise OptionError(f"tp={layout.tp} would leave a rank without an attention head: a layer has only {widest}.")
    for block in structure.blocks:
        split_block(model, block, layout.tp, splits)
    _split_vocabulary(model, structure, layout.tp, multiple, splits)
    if layout.sequence_parallel:
        _mark_partial_in_layers(model, structure, splits)
    return splits


def require_plain_linear(model: nn.Module, path: str) -> None:
    """Refuse a module that our linears cannot stand in for."""
    module = model.get_submodule(path)
    if not is_plain_linear(module):
        raise PolicyError(f"{path} is a {type(module).__name__} with its own forward or tensors, not a plain linear.")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether `module` only multiplies by its weight and adds its bias."""
    kind: Any = type(module)
    stock = _only_multiplies(kind) and "forward" not in vars(module)
    return stock and {name for name, _ in module.named_parameters()} <= {"weight", "bias"}


@functools.cache
def _only_multiplies(kind: Any) -> bool:
    """A few of transformers' linears spell the product out. One that reads any attribute of its own fails here."""
    if kind.forward in (nn.Linear.forward, Conv1D.forward):
        return True
    if not issubclass(kind, nn.Linear) or not kind.__module__.startswith("transformers."):
        return False
    probe = nn.Module()
    x = torch.linspace(-90, 70, 6, device="cpu").view(2, 3)
    probe.weight = x.cos()
    probe.bias = x[:, 0]
    try:
        return torch.allclose(kind.forward(probe, x), F.linear(x, x.cos(), x[:, 0]))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _scaled(run: range, factor: int, offset: int = 0) -> range:
    return range(offset + run.start * factor, offset + run.stop * factor)


def _split_experts(model: nn.Module, mixture: Mixture, layers: int, layout: Layout, splits: Splits) -> None:
    if mixture.base != mixture.path:
        if layout.ep > 1:
            raise PolicyError(f"{mixture.path} has an adapter, so ep cannot split it. Adapt other modules.")
        return
    if layout.ep > 1 and layout.zero and mixture.layer >= layers:
        raise PolicyError(f"{mixture.path} is in a vision or audio tower, where ep needs zero=0.")
    if mixture.count < layout.ep * layout.tp:
        raise OptionError(
            f"ep={layout.ep} x tp={layout.tp} would leave a rank without an expert: {mixture.path} has {mixture.count}."
        )
    owned = splits.experts[mixture.path] = [
        _scaled(own, 1, run.start)
        for run in even_ranges(mixture.count, layout.ep)
        for own in even_ranges(len(run), layout.tp)
    ]
    for name, _ in model.get_submodule(mixture.path).named_parameters():
        splits.parameters[join(mixture.path, name)] = Split(0, tuple((own,) for own in owned), "experts")


def _contents(block: Block) -> list[list[int]]:
    """What each column projection holds, in order: 0 stands for the queries, and 1 for the keys or the values."""
    role = block.role
    if not isinstance(role, Attention):
        return [[0] * (1 if role.interleaved else column.outputs // block.row.inputs) for column in block.columns]
    packed = {1: [[1]], 2: [[0], [1]]} if role.interleaved else {1: [[0, 1, 1]], 2: [[0], [1, 1]]}
    return [*packed.get(len(role.qkv), [[0], [1], [1]]), *([0] for _ in role.gates)]


def split_block(model: nn.Module, block: Block, ranks: int, splits: Splits) -> None:
    """Add the cuts of an attention block or an MLP."""
    role = block.role
    units = block.units
    heads = splits.heads[block.row.path] = split_heads(*units, ranks)
    if role.interleaved and isinstance(role, Attention) and len(role.qkv) == 1 and units[1] < ranks:
        raise OptionError(
            f"{block.columns[0].path} keeps each of {units[1]} key/value heads with its queries, so tp is at most that."
        )
    for column, kinds in zip(block.columns, _contents(block), strict=True):
        size, odd = divmod(column.outputs, sum(units[kind] for kind in kinds))
        sized = isinstance(role, Attention) and not role.heads and not role.interleaved and len(role.gates) == 0
        if odd or (sized and size * units[0] != block.row.inputs):
            raise PolicyError(f"{column.path} has {column.outputs} outputs, which do not fit its place in the block.")
        starts = [size * sum(units[kind] for kind in kinds[:place]) for place in range(len(kinds))]
        ranges = tuple(
            tuple(_scaled(own[kind], size, start) for kind, start in zip(kinds, starts, strict=True)) for own in heads
        )
        _split_projection(model, column, ranges, splits, by_output=True)
    size = block.row.inputs // units[0]
    _split_projection(model, block.row, tuple((_scaled(own, size),) for own, _ in heads), splits, by_output=False)
    for name in role.across:
        splits.across[join(block.parent, name)] = _share_of_input(model, block, name, heads)
    for name, parameter in model.get_submodule(block.parent).named_parameters():
        path = join(block.parent, name)
        if isinstance(role, Attention) and any(is_within(name, table) for table in role.head_tables):
            _split_table(model, path, parameter.shape, block, splits)
        elif any(is_within(name, shared) for shared in (*role.shared, *role.across)):
            splits.partial.add(path)
        elif isinstance(role, Attention) and not role.residual and not splits.covers(path):
            raise PolicyError(f"The policy does not say how to split {path}. Name it in `head_tables` or `shared`.")


def _share_of_input(model: nn.Module, block: Block, name: str, heads: list[tuple[range, range]]) -> list[range]:
    """Each rank's part of what a module across heads takes, which is as wide as its first parameter."""
    path = join(block.parent, name)
    width = next((len(parameter) for parameter in model.get_submodule(path).parameters()), block.row.inputs)
    kind = int(width not in (block.row.inputs, block.columns[0].outputs))
    if width % block.units[kind]:
        raise PolicyError(f"{path} is {width} wide, which is neither all the queries nor all the keys.")
    return [_scaled(own[kind], width // block.units[kind]) for own in heads]


def _split_table(model: nn.Module, path: str, shape: torch.Size, block: Block, splits: Splits) -> None:
    by_column = isinstance(model.get_submodule(ancestors(path)[0]), nn.Embedding)
    dims = [1] if by_column else range(len(shape))
    found = next(((dim, kind) for dim in dims for kind in (0, 1) if shape[dim] == block.units[kind]), None)
    if found is None:
        raise PolicyError(f"{path} has shape {list(shape)}, and no entry for each of {block.units[0]} heads.")
    ranges = tuple((own[found[1]],) for own in splits.heads[block.row.path])
    splits.parameters[path] = Split(found[0], ranges)
    if len(set(ranges)) < len(ranges):
        splits.partial.add(path)


def _split_projection(
    model: nn.Module, projection: Projection, ranges: tuple[Ranges, ...], splits: Splits, by_output: bool
) -> None:
    require_plain_linear(model, projection.base)
    repeated = len(set(ranges)) < len(ranges)
    # LoRA computes B(A(x)): the factor on the cut side is cut too, and each rank has a term of the other's gradient.
    cut_factor, whole_factor = ("lora_B", "lora_A") if by_output else ("lora_A", "lora_B")
    for name, _ in model.get_submodule(projection.path).named_parameters():
        path = join(projection.path, name)
        factor = name.partition(".")[0] if name.endswith(".weight") else None
        if path == join(projection.base, "weight"):
            splits.parameters[path] = Split(int(by_output == projection.transposed), ranges)
        elif factor == cut_factor or (by_output and path == join(projection.base, "bias")):
            splits.parameters[path] = Split(int(not by_output), ranges)
        elif factor != whole_factor and path != join(projection.base, "bias"):
            raise PolicyError(f"{path} cannot be split: under tp, an adapter must be plain LoRA, without a bias.")
        if path not in splits.parameters or repeated:
            splits.partial.add(path)
        elif splits.parameters[path].overlaps:
            splits.overlapping[path] = splits.parameters[path]


def _split_vocabulary(model: nn.Module, structure: ModelStructure, ranks: int, multiple: int, splits: Splits) -> None:
    paths = [*structure.embeddings, *filter(None, [structure.head])]
    modules = [model.get_submodule(path) for path in paths]
    # With an adapter around one of them, they all stay whole.
    if not modules or not all(isinstance(module, nn.Embedding) or is_plain_linear(module) for module in modules):
        return
    weights = {model.get_parameter(f"{path}.weight") for path in paths}
    if len(sizes := {len(weight) for weight in weights}) > 1 or min(sizes) < ranks:
        return
    aliases = parameter_paths(model)
    if unknown := {alias for weight in weights for alias in aliases[weight]} - {f"{path}.weight" for path in paths}:
        raise PolicyError(f"{min(unknown)} is tied to the embedding, but the policy's Vocabulary does not name it.")
    splits.tokens = split_tokens(sizes.pop(), ranks, multiple)
    for path, module in zip(paths, modules, strict=True):
        for name, _ in module.named_parameters():
            splits.parameters[join(path, name)] = Split(0, tuple((own,) for own in splits.tokens))


def _mark_partial_in_layers(model: nn.Module, structure: ModelStructure, splits: Splits) -> None:
    """Each rank sees only its own positions, so what it holds whole within a layer gets a term of the gradient."""
    for block in structure.blocks:
        if isinstance(block.role, Attention) and block.role.residual and block.layer < len(structure.layers):
            raise PolicyError(f"sequence_parallel cannot split {block.path}, which does more than attend.")
    by_token = [ancestors(mixture.path)[0] for mixture in structure.mixtures]  # Routers and their gates.
    for layer in structure.layers:
        for name, parameter in model.get_submodule(layer).named_parameters():
            if splits.covers(path := join(layer, name)):
                continue
            if parameter.ndim > 1 and not any(is_within(path, above) for above in by_token):
                raise PolicyError(f"sequence_parallel cannot split {path}, which the policy does not describe.")
            splits.partial.add(path)
