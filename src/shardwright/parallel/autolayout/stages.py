"""A model's trace and its parameters' bytes, summed over each pipeline stage."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwright.parallel.autolayout.usage import ModelUsage, Usage
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import bytes_per_weight
from shardwright.parallel.rewrite.editor import parameter_paths
from shardwright.parallel.rewrite.fusion import recomputed_layers
from shardwright.parallel.rewrite.memory import FLOAT
from shardwright.parallel.rewrite.partition import Stages, find_stages
from shardwright.parallel.rewrite.splits import find_splits
from shardwright.parallel.rewrite.structure import ancestors, find_structure

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class ParameterBytes:
    """The bytes of some parameters on the first `tp` and `ep` rank, which has the most.

    Attributes:
        weights: As they are stored, `halved` with none wider than bf16, and `wide` all in fp32.
        widened: In the step's type, those that are stored in a narrower one. `largest` is the largest of them.
    """

    weights: float = 0
    gradients: float = 0
    halved: float = 0
    wide: float = 0
    widened: float = 0
    largest: float = 0

    def __add__(self, other: ParameterBytes) -> ParameterBytes:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return ParameterBytes(**sums | {"largest": max(self.largest, other.largest)})


@dataclass(frozen=True)
class StageSums:
    """The usage and the parameters of one pipeline stage.

    Attributes:
        number: Its place in the pipeline, and `layers` how many it has.
        kept: The usage of the layers that keep their activations, and `again` of those that recompute them.
        ends: That of the modules outside the layers.
        widest: That of the layer that keeps the most.
        passes: The forward passes' worth of work in a step: 3 if all trains.
        dense: The layers' parameters, less the `experts`. `root` has all the others.
        share: The part of a block that the first `tp` rank has.
        embedding: The bytes of the embedding's gradient, and `head` of the head's, if the stage has them.
        tokens: The head's rows.
        table: The bytes of the copy of the head that the loss makes, if the step's type is not the head's.
    """

    number: int
    layers: int
    kept: Usage
    again: Usage
    ends: Usage
    widest: Usage
    passes: float
    dense: ParameterBytes
    experts: ParameterBytes
    root: ParameterBytes
    share: float
    embedding: float
    head: float
    tokens: int
    table: float


@dataclass(frozen=True)
class _LayerBytes:
    dense: list[ParameterBytes]
    experts: list[ParameterBytes]
    others: list[tuple[list[str], ParameterBytes, tuple[int, ...]]]
    share: float


class Sums:
    """The stage sums of one model and policy. For a cut that does not fit, its methods raise what `plan` would."""

    def __init__(self, model: PreTrainedModel, policy: Policy, options: Options, trace: ModelUsage) -> None:
        self._model = model
        self._options = options
        self._trace = trace
        self._structure = find_structure(model, policy)
        self._paths = parameter_paths(model)
        self._sizes = bytes_per_weight(model, self._structure, options)
        self._step_size = FLOAT if options.precision == "fp32" else 2
        self._cut = functools.cache(self._find_cut)
        self._stages = functools.cache(self._find_stages)
        self._usage = functools.cache(self._sum_usage)
        self.of = functools.cache(self._sum)

    def _find_stages(self, pp: int) -> Stages:
        return find_stages(self._model, self._structure, Layout(pp=pp))

    def _find_cut(self, tp: int, ep: int) -> _LayerBytes:
        model = self._model
        structure = self._structure
        splits = find_splits(model, structure, Layout(tp=tp, dp=ep, ep=ep), self._options.vocab_multiple).parameters
        layers = {path: index for index, path in enumerate(structure.layers)}
        dense = [ParameterBytes()] * len(layers)
        experts = [ParameterBytes()] * len(layers)
        others = []
        own = 0
        whole = 0
        for parameter, paths in self._paths.items():
            shape = list(parameter.shape)
            if split := splits.get(paths[0]):
                shape[split.dim] = split.size(0)
            count = math.prod(shape)
            size = FLOAT * count
            each = self._sizes[paths[0]]
            widened = count * self._step_size * (each < self._step_size)
            held = ParameterBytes(
                count * each, size * parameter.requires_grad, count * min(each, 2), size, widened, widened
            )
            layer = next((layers[above] for above in ancestors(paths[0]) if above in layers), None)
            if layer is None:
                others.append((paths, held, tuple(shape)))
                continue
            (experts if split and split.axis == "experts" and ep > 1 else dense)[layer] += held
            if split:
                own += size * (ep if split.axis == "experts" else 1)
                whole += FLOAT * parameter.numel()
        return _LayerBytes(dense, experts, others, own / whole if whole and tp > 1 else 1.0)

    def _sum_usage(self, pp: int, recompute: float) -> list[tuple[Usage, Usage, Usage, Usage]]:
        trace = self._trace
        recomputed = recomputed_layers(self._structure, recompute)
        found = []
        for number, run in enumerate(self._stages(pp).layers):
            kept = sum((trace.layers[index] for index in run if index not in recomputed), Usage())
            again = sum((trace.layers[index] for index in run if index in recomputed), Usage())
            ends = sum((trace.before[index] for index in run), trace.after if number == pp - 1 else Usage())
            widest = max((trace.layers[index] for index in run), key=lambda u: u.split + u.between, default=Usage())
            found.append((kept, again, ends, widest))
        return found

    def _sum(self, tp: int, pp: int, ep: int, recompute: float) -> list[StageSums]:
        """Of the stages that are alike, only the first is listed: it has the most microbatches in flight."""
        structure = self._structure
        stages = self._stages(pp)
        cut = self._cut(tp, ep)
        roots: dict[int, ParameterBytes] = defaultdict(ParameterBytes)
        tables: dict[tuple[int, str], tuple[float, int, float]] = defaultdict(lambda: (0, 0, 0))
        for paths, held, shape in cut.others:
            homes = [next((stages.units[at] for at in ancestors(path) if at in stages.units), None) for path in paths]
            for number in range(pp) if None in homes else set(homes):
                roots[number or 0] += held
            for path, home in zip(paths, homes, strict=True):
                if len(shape) == 2 and (module := ancestors(path)[0]) in (*structure.embeddings, structure.head):
                    in_step = held.wide / FLOAT * self._step_size
                    table = (held.gradients, shape[0], in_step * (in_step != held.weights))
                    tables[home or 0, "head" if module == structure.head else "embedding"] = table
        found: dict[str, StageSums] = {}
        for number, (run, usage) in enumerate(zip(stages.layers, self._usage(pp, recompute), strict=True)):
            dense, experts = (sum(each[run.start : run.stop], ParameterBytes()) for each in (cut.dense, cut.experts))
            trained = (dense + experts).gradients / ((dense + experts).wide or 1)
            differentiated = sum(self._trace.layers[index].split > 0 for index in run) / (len(run) or 1)
            passes = 1 + max(differentiated, trained) + trained
            rest = (passes, dense, experts, roots[number], cut.share, tables[number, "embedding"][0])
            kept, again, ends, widest = usage
            sums = StageSums(number, len(run), kept, again, ends, widest, *rest, *tables[number, "head"])
            found.setdefault(repr((usage, rest, sums.tokens)), sums)
        return list(found.values())
