"""Which frozen matrices are stored in 4 bits, and which of their blocks each rank needs.

A rank holds every block that its part touches. So no cut changes a scale, and all layouts have the same weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardwright.parallel.layout import Options
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.placement import Ranges, Split
from shardwright.parallel.rewrite.splits import is_plain_linear
from shardwright.parallel.rewrite.structure import ModelStructure, ancestors
from shardwright.store.four_bit import Packing, Window

LOADED = "_shardwright_packing"  # The attribute of a linear that came in 4 bits, which holds its `Packing`.
_ADAPTERS = (".lora_", ".modules_to_save.", ".original_module.")


def find_packings(model: nn.Module, structure: ModelStructure, options: Options) -> dict[str, Packing]:
    """The packing of each parameter that has one: those that came in 4 bits, and those that nf4 applies to."""
    loaded = {f"{path}.weight": vars(each)[LOADED] for path, each in model.named_modules() if LOADED in vars(each)}
    # A miniature of the model has the same attributes, but weights of its own, which train.
    found = {path: packing for path, packing in loaded.items() if not model.get_parameter(path).requires_grad}
    if options.frozen_dtype != "nf4":
        return found
    spared = _spared_modules(model)
    experts = {mixture.path for mixture in structure.mixtures}
    for parameter, (path, *ties) in parameter_paths(model).items():
        module = model.get_submodule(ancestors(path)[0])
        if parameter.requires_grad or ties or module in spared or any(part in f".{path}" for part in _ADAPTERS):
            continue
        is_matrix = parameter.ndim == 3 if ancestors(path)[0] in experts else parameter.ndim == 2
        if is_matrix and (ancestors(path)[0] in experts or is_plain_linear(module)):
            found.setdefault(path, Packing(tuple(parameter.shape), isinstance(module, Conv1D)))
    return found


def _spared_modules(model: nn.Module) -> set[nn.Module]:
    """Those that transformers does not quantise: the head, and the ones that it keeps in fp32."""
    spared: list[Any] = []
    for each in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        wide = set(getattr(each, "_keep_in_fp32_modules", None) or ())
        spared += [module for path, module in each.named_modules() if path.rpartition(".")[2] in wide]
        spared.append(each.get_output_embeddings())
        last = [path for path, _ in each.named_parameters() if ".lora_" not in path][-1:]
        if each is model and last and last[0].endswith(".weight"):
            spared.append(each.get_submodule(ancestors(last[0])[0]))
    return {inner for module in spared if isinstance(module, nn.Module) for inner in module.modules()}


def packed_split(packing: Packing, cut: Split | None) -> Split | None:
    """The cut of the packed tensor that covers the parameter's `cut`."""
    if cut is None or len(packing.shape) == 3:  # Experts are packed one by one.
        return cut
    covers = [_covering(*_wanted(packing, cut, part)) for part in range(len(cut.ranges))]
    # A run ends wherever any rank's does, so that what ranks have in common is a run of each.
    ends = sorted({end for runs in covers for run in runs for end in (run.start, run.stop)})
    pieces = list(itertools.starmap(range, itertools.pairwise(ends)))
    ranges = tuple(tuple(piece for piece in pieces if any(piece.start in run for run in runs)) for runs in covers)
    return Split(int(_cuts_columns(packing, cut)), ranges, cut.axis)


def window_of(packing: Packing, cut: Split | None, part: int) -> Window | None:
    """Where a rank's part of the parameter is among the blocks that it holds. None if they are whole matrices."""
    if cut is None or len(packing.shape) == 3:
        return None
    wanted, unit = _wanted(packing, cut, part)
    held = _covering(wanted, unit)
    places = []
    for run in wanted:
        before = sum(len(range(each.start, min(each.stop, run.start // unit))) for each in held)
        start = before * unit + run.start % unit
        places.append(range(start, start + len(run)))
    if _cuts_columns(packing, cut):
        return Window(_joined(places), cut.size(part), [range(packing.rows)])
    return Window([range(packing.group * packing.width)], packing.width, _joined(places))


def _cuts_columns(packing: Packing, cut: Split) -> bool:
    return (cut.dim == 1) != packing.transposed


def _wanted(packing: Packing, cut: Split, part: int) -> tuple[Sequence[range], int]:
    """A rank's runs of rows and the rows in a group, or its runs of a group's values and the values in a block."""
    if not _cuts_columns(packing, cut):
        return cut.ranges[part], packing.group
    starts = range(0, packing.group * packing.width, packing.width)
    return [range(start + run.start, start + run.stop) for start in starts for run in cut.ranges[part]], packing.block


def _covering(runs: Sequence[range], unit: int) -> Ranges:
    """The units that `runs` touch, in order."""
    touched = sorted({index for run in runs for index in range(run.start // unit, -(-run.stop // unit))})
    return _joined([range(index, index + 1) for index in touched])


def _joined(runs: Sequence[range]) -> Ranges:
    """`runs`, with each joined to the one before if it goes on from there."""
    joined: list[range] = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return tuple(joined)
