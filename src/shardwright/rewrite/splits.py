"""How tensor parallelism cuts each parameter: attention by head, MLPs by hidden unit, the vocabulary by token."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwright.config import Layout
from shardwright.errors import OptionError, PolicyError
from shardwright.policy import Attention
from shardwright.rewrite.anatomy import Anatomy, Block, Projection, join
from shardwright.rewrite.editor import parameter_paths
from shardwright.rewrite.placement import Ranges, Split, even_ranges


@dataclass
class Splits:
    """The cuts of one model.

    Attributes:
        parameters: The cut of each parameter that has one, by path.
        partial: The paths of parameters whose holders each get only a term of the gradient.
        heads: For each attention block, each rank's query heads and key/value heads.
        tokens: Each rank's tokens, or None if the vocabulary stays whole.
    """

    parameters: dict[str, Split] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    heads: dict[str, list[tuple[range, range]]] = field(default_factory=dict)
    tokens: list[range] | None = None


def split_heads(queries: int, keys: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and key/value heads. With fewer of the latter than ranks, several ranks hold one."""
    group = queries // keys
    if keys >= ranks:
        return [(_scaled(own, group), own) for own in even_ranges(keys, ranks)]
    return [
        (range(key * group + own.start, key * group + own.stop), range(key, key + 1))
        for key, holders in enumerate(even_ranges(ranks, keys))
        for own in even_ranges(group, len(holders))
    ]


def split_tokens(tokens: int, ranks: int, multiple: int) -> list[range]:
    """Each rank's tokens. All but the last rank's are a whole number of `multiple`, if there are enough for that."""
    multiple = multiple if tokens >= ranks * multiple else 1
    runs = [_scaled(run, multiple) for run in even_ranges(tokens // multiple, ranks)]
    return [*runs[:-1], range(runs[-1].start, tokens)]


def head_counts(model: nn.Module, block: Block) -> tuple[int, int, int]:
    """An attention block's query heads, its key/value heads, and their width."""
    assert isinstance(block.role, Attention)
    size = getattr(model.get_submodule(block.parent), block.role.head_size)
    return block.row.inputs // size, (sum(c.outputs for c in block.columns) - block.row.inputs) // (2 * size), size


def widest_tp(model: nn.Module, anatomy: Anatomy) -> int:
    """The most tensor-parallel ranks that each get something of every block."""
    blocks = anatomy.blocks
    return min((head_counts(model, b)[0] if isinstance(b.role, Attention) else b.row.inputs for b in blocks), default=1)


def find_splits(model: Any, anatomy: Anatomy, layout: Layout, multiple: int) -> Splits:
    """The cuts for `layout`. Refuses a model with a parameter that they would leave wrong."""
    splits = Splits()
    if layout.tp == 1:
        return splits
    if not anatomy.blocks:
        raise OptionError(f"tp={layout.tp} needs a policy that names attention blocks or MLPs.")
    if layout.tp > (widest := widest_tp(model, anatomy)):
        raise OptionError(f"tp={layout.tp} would leave a rank without a head: a layer of this model has {widest}.")
    for block in anatomy.blocks:
        if isinstance(block.role, Attention):
            _split_attention(model, block, block.role, layout.tp, splits)
        else:
            units = tuple((own,) for own in even_ranges(block.row.inputs, layout.tp))
            for column in block.columns:
                _split_projection(model, column, units, splits, by_output=True)
            _split_projection(model, block.row, units, splits, by_output=False)
    _split_vocabulary(model, anatomy, layout.tp, multiple, splits)
    if layout.sequence_parallel:
        _mark_partial_in_layers(model, anatomy, splits)
    return splits


def require_plain_linear(model: nn.Module, path: str) -> None:
    """Refuse a module that our linears cannot stand in for."""
    module = model.get_submodule(path)
    if not is_plain_linear(module):
        raise PolicyError(f"{path} is a {type(module).__name__} with its own forward or tensors, not a plain linear.")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether `module` only multiplies by its weight and adds its bias."""
    stock = type(module).forward in (nn.Linear.forward, Conv1D.forward) and "forward" not in vars(module)
    return stock and {name for name, _ in module.named_parameters()} <= {"weight", "bias"}


def _scaled(run: range, factor: int, offset: int = 0) -> range:
    return range(offset + run.start * factor, offset + run.stop * factor)


def _split_attention(model: nn.Module, block: Block, role: Attention, ranks: int, splits: Splits) -> None:
    queries, keys, size = head_counts(model, block)
    heads = splits.heads[block.path] = split_heads(queries, keys, ranks)
    if len(block.columns) < 3 and keys < ranks:
        raise OptionError(
            f"{block.columns[-1].path} packs {keys} key/value heads with other projections, so tp is at most {keys}."
        )
    # What each projection packs: 0 stands for the queries, and 1 for the keys or the values.
    contents = {1: [[0, 1, 1]], 2: [[0], [1, 1]], 3: [[0], [1], [1]]}[len(block.columns)]
    for column, kinds in zip(block.columns, contents, strict=True):
        widths = [(queries, keys)[kind] * size for kind in kinds]
        if sum(widths) != column.outputs:
            raise PolicyError(f"{column.path} has {column.outputs} outputs where its place in qkv needs {sum(widths)}.")
        ranges = tuple(
            tuple(_scaled(own[kind], size, sum(widths[:part])) for part, kind in enumerate(kinds)) for own in heads
        )
        _split_projection(model, column, ranges, splits, by_output=True)
    _split_projection(model, block.row, tuple((_scaled(own, size),) for own, _ in heads), splits, by_output=False)
    for name, _ in model.get_submodule(block.parent).named_parameters():
        path, child = join(block.parent, name), name.partition(".")[0]
        if child in role.head_tables:
            splits.parameters[path] = Split(1, tuple((own,) for own, _ in heads))
        elif child in role.shared:
            splits.partial.add(path)
        elif path not in splits.parameters and path not in splits.partial:
            raise PolicyError(f"The policy does not say how to split {path}. Name it in `head_tables` or `shared`.")


def _split_projection(
    model: nn.Module, projection: Projection, ranges: tuple[Ranges, ...], splits: Splits, by_output: bool
) -> None:
    require_plain_linear(model, projection.base)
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
        if path not in splits.parameters or len(set(ranges)) < len(ranges):
            splits.partial.add(path)


def _split_vocabulary(model: nn.Module, anatomy: Anatomy, ranks: int, multiple: int, splits: Splits) -> None:
    paths = [*anatomy.embeddings, *filter(None, [anatomy.head])]
    modules = [model.get_submodule(path) for path in paths]
    # With an adapter around one of them, they all stay whole.
    if not modules or not all(isinstance(module, nn.Embedding) or is_plain_linear(module) for module in modules):
        return
    weights = {model.get_parameter(f"{path}.weight") for path in paths}
    if len(sizes := {len(weight) for weight in weights}) > 1 or min(sizes) < ranks:
        return
    aliases = parameter_paths(model)
    if unknown := {alias for weight in weights for alias in aliases[weight]} - {f"{path}.weight" for path in paths}:
        raise PolicyError(f"{min(unknown)} is tied to the vocabulary, but the policy's Vocabulary does not name it.")
    splits.tokens = split_tokens(sizes.pop(), ranks, multiple)
    for path, module in zip(paths, modules, strict=True):
        for name, _ in module.named_parameters():
            splits.parameters[join(path, name)] = Split(0, tuple((own,) for own in splits.tokens))


def _mark_partial_in_layers(model: nn.Module, anatomy: Anatomy, splits: Splits) -> None:
    """Each rank sees only its own positions, so what it holds whole within a layer gets a term of the gradient."""
    for layer in anatomy.layers:
        for name, parameter in model.get_submodule(layer).named_parameters():
            if (path := join(layer, name)) in splits.parameters or path in splits.partial:
                continue
            if parameter.ndim > 1:
                raise PolicyError(f"sequence_parallel needs a role for {path}, which may mix positions.")
            splits.partial.add(path)
