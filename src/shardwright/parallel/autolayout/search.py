"""The layouts that fit, the fastest first."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from shardwright.common.validation import require_choice, require_count
from shardwright.errors import OptionError, ShardwrightError
from shardwright.parallel.api.functions import model_to_plan
from shardwright.parallel.api.planning import Planner, with_defaults
from shardwright.parallel.autolayout import hardware as machines
from shardwright.parallel.autolayout.estimates import Estimate, Workload, estimate
from shardwright.parallel.autolayout.report import advice
from shardwright.parallel.autolayout.stages import Sums
from shardwright.parallel.autolayout.usage import trace
from shardwright.parallel.layout import Layout, Options, microbatch_count
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import refuse_coupled_rows
from shardwright.parallel.rewrite.frozen import keeping_frozen_type
from shardwright.parallel.rewrite.splits import find_splits, widest_tp
from shardwright.parallel.rewrite.structure import find_structure

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

MARGIN = 1.15  # A layout fits if its estimate does with this much more.
_EQUAL = 1.03  # Times that are this close count as the same.
_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
_MOST_PROCESSES = 2**16
_MOST_CP = 16
_MOST_PP = 32
ANY_COUNT = (None, *(2**power for power in range(1, 17)))  # Of microbatches.


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The machines and the batch. See `choose_layout`.

    Attributes:
        microbatches: The counts to choose among. Of several, none is taken past one for each row.
        padded: Whether rows of text differ in length, so that attention needs a mask.
    """

    processes: int
    memory: int | str
    batch_size: int
    sequence_length: int | None = None
    device: str | None = None
    processes_per_host: int = 8
    microbatches: Sequence[int | None] = (None,)
    padded: bool = False

    def __post_init__(self) -> None:
        for name in ("processes", "batch_size", "processes_per_host"):
            require_count(name, getattr(self, name))
        if self.sequence_length is not None:
            require_count("sequence_length", self.sequence_length)
        if self.processes > _MOST_PROCESSES:
            raise OptionError(f"processes can be at most {_MOST_PROCESSES:,}, not {self.processes:,}.")
        require_choice("device", self.device or "cpu", list(machines.HARDWARE))
        machines.bytes_of(self.memory)


def choose_layout(
    model: PreTrainedModel | PeftModel,
    *,
    processes: int,
    memory: int | str,
    batch_size: int,
    sequence_length: int | None = None,
    options: Options | None = None,
    microbatches: int | Literal["auto"] | None = None,
    device: str | None = None,
    processes_per_host: int = 8,
    policy: Policy | None = None,
    model_class: type | None = None,
) -> tuple[Layout, Options]:
    """The layout and options that fit and should be fastest. If none fits, the error says what would.

    Args:
        model: A model, a config, a folder or a hub name. Pass a PEFT or a partly frozen model as it will train.
        processes: Over all hosts.
        memory: What each has: bytes, or a size such as "80GB".
        batch_size: The rows of one `forward_backward`, over all ranks.
        sequence_length: The tokens in a row. By default, the policy's usual length.
        options: Those to keep, such as a precision. Only `recompute` is chosen, and only if it is 0.
        microbatches: The layout's. They change what a `loss_fn` sees, so they are chosen only for "auto".
        device: "cuda" or "cpu". By default "cuda", unless this machine has no GPU and a core for each process.
        processes_per_host: `tp` stays within them.
        policy: A policy to use in place of the registered one.
        model_class: The class to build from a config or a name, if not the one that was saved.
    """
    budget = Budget(
        processes=processes,
        memory=memory,
        batch_size=batch_size,
        sequence_length=sequence_length,
        device=device,
        processes_per_host=processes_per_host,
        microbatches=ANY_COUNT if microbatches == "auto" else [microbatches],
    )
    best = LayoutSearch(model_to_plan(model, model_class), budget, with_defaults(None, options)[1], policy).best(1)[0]
    return best.layout, best.options


class LayoutSearch:
    """A search over the layouts of one model, which is not changed."""

    def __init__(
        self, model: PreTrainedModel | PeftModel, budget: Budget, options: Options, policy: Policy | None = None
    ) -> None:
        self._model = model
        self.budget = budget
        self._options = options
        self._stored = keeping_frozen_type(model, options)
        self._planner = Planner(model, policy, Layout())
        self.memory = machines.bytes_of(budget.memory)
        alone = self._planner.policy(Layout())
        self._structure = find_structure(model, alone)
        device = budget.device or machines.usual_device(budget.processes)
        traced = trace(model, alone, self._stored, budget.sequence_length, device, budget.padded)
        self.work = Workload(
            traced, budget.batch_size, machines.HARDWARE[device], budget.processes_per_host, self.memory
        )
        self._sums = functools.cache(self._sums_for)
        self._refusal = functools.cache(self._refusal_of)

    def best(self, count: int) -> list[Estimate]:
        """Up to `count` layouts that fit, each with other axis sizes. If none fits, the error says what would."""
        found = self._estimates(self.budget.processes, self.budget.microbatches)
        fitting = sorted(filter(self._fits, found), key=lambda each: each.seconds)
        chosen = list[Estimate]()
        while fitting and len(chosen) < count:
            first = min((each for each in fitting if each.seconds <= fitting[0].seconds * _EQUAL), key=_complexity)
            if self._is_accepted(first.layout):
                chosen.append(first)
                fitting = [each for each in fitting if _sizes(each.layout) != _sizes(first.layout)]
            else:
                fitting = [each for each in fitting if self._is_accepted(each.layout)]
        if not chosen:
            raise OptionError(self._why_nothing_fits(found))
        return chosen

    def estimate(self, layout: Layout, options: Options) -> Estimate:
        stages = self._sums(layout.pp > 1).of(layout.tp, layout.pp, layout.ep, options.recompute)
        return estimate(self.work, stages, layout, options)

    def _sums_for(self, pipeline: bool) -> Sums:
        policy = self._planner.policy(Layout(pp=1 + pipeline))
        return Sums(self._model, policy, self._stored, self.work.trace)

    def _fits(self, found: Estimate) -> bool:
        return found.memory * MARGIN <= self.memory

    def _estimates(self, processes: int, microbatches: Sequence[int | None]) -> list[Estimate]:
        chosen = [self._options.recompute] if self._options.recompute or not self._structure.stacks else _FRACTIONS
        each_options = [dataclasses.replace(self._options, recompute=fraction) for fraction in chosen]
        found = []
        refused = set()
        for layout in self._layouts(processes, microbatches):
            if (cuts := (layout.tp, layout.pp, layout.ep)) not in refused:
                try:
                    for options in each_options:
                        found.append(self.estimate(layout, options))
                        if self._fits(found[-1]):  # To recompute more would only be slower.
                            break
                except ShardwrightError:
                    refused.add(cuts)
        return found

    def _layouts(self, processes: int, microbatches: Sequence[int | None]) -> Iterator[Layout]:
        structure = self._structure
        per_host = self.budget.processes_per_host
        experts = min((mixture.count for mixture in structure.mixtures), default=1)
        heads = widest_tp(structure)
        splits_positions = len(structure.stacks) == 1 and not self._options.merge_padding
        for tp in _divisors(processes if processes <= per_host else math.gcd(processes, per_host), heads):
            for pp in _divisors(processes // tp, min(len(structure.layers), _MOST_PP)):
                for cp in _divisors(processes // (tp * pp), min(heads // tp, _MOST_CP) if splits_positions else 1):
                    dp = processes // (tp * pp * cp)
                    in_host = max(per_host // (tp * cp), 1)
                    sharing = [(0, 1), (2, 1), (3, 1)] if dp * cp > 1 else [(3, 1)]
                    if dp > in_host and dp % in_host == 0 and in_host * cp > 1:
                        sharing += [(2, dp // in_host), (3, dp // in_host)]
                    counts = self._counts(microbatches, pp, dp)
                    choices = (_divisors(dp, experts // tp), sharing, {False, tp > 1}, counts)
                    for ep, (zero, replicas), by_position, count in itertools.product(*choices):
                        split = Layout(tp=tp, pp=pp, dp=dp, cp=cp, ep=ep, replicas=replicas, zero=zero)
                        yield dataclasses.replace(split, sequence_parallel=by_position, microbatches=count)

    def _counts(self, microbatches: Sequence[int | None], pp: int, dp: int) -> Sequence[int | None]:
        if len(microbatches) == 1:
            return microbatches
        rows = math.ceil(self.budget.batch_size / dp)
        counts = dict.fromkeys(count and min(count, rows) for count in microbatches)
        return [count for count in counts if count is None or count > pp]

    def _is_accepted(self, layout: Layout) -> bool:
        several = microbatch_count(layout) > 1
        return not (
            (layout.tp > 1 and self._refusal(Layout(tp=layout.tp, sequence_parallel=layout.sequence_parallel)))
            or (layout.pp > 1 and self._refusal(Layout(pp=2)))
            or (layout.dp > 1 and self._refusal(Layout(dp=2)))
            or (layout.cp > 1 and self._refusal(Layout(cp=2)))
            or (several and self._refusal(Layout(microbatches=2)))
        )

    def _refusal_of(self, layout: Layout) -> ShardwrightError | None:
        """What `plan` says against one axis alone. The sums have found the cuts that do not fit."""
        try:
            policy = self._planner.policy(layout)
            refuse_coupled_rows(self._model, layout, layout.microbatches or 1)
            if layout.cp > 1:
                self._planner.require_separate_positions()
            if layout.sequence_parallel:
                find_splits(self._model, find_structure(self._model, policy), layout, self._options.vocab_multiple)
        except ShardwrightError as error:
            return error
        return None

    def _least(self, found: Sequence[Estimate]) -> Estimate | None:
        return next((each for each in sorted(found, key=lambda e: e.memory) if self._is_accepted(each.layout)), None)

    def _why_nothing_fits(self, found: Sequence[Estimate]) -> str:
        processes = self.budget.processes
        name = type(self._model).__name__
        if (least := self._least(found)) is None:
            return f"No layout shards {name} over {processes} processes. {self._refusal(Layout(dp=2)) or ''}".strip()

        def fits(processes: int, microbatches: Sequence[int | None]) -> bool:
            return bool(self._least(list(filter(self._fits, self._estimates(processes, microbatches)))))

        counts = [2**power for power in range(1, (self.budget.batch_size - 1).bit_length() + 1)]
        given = self.budget.microbatches
        finer = None
        if counts and fits(processes, counts[-1:]):
            finer = next((count for count in counts if fits(processes, [count])), None)
        more = (processes * 2**power for power in range(1, 9) if processes * 2**power <= _MOST_PROCESSES)
        enough = next((count for count in more if fits(count, given)), None)
        return advice(name, processes, self.memory, least, MARGIN, finer, enough)


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, max(most, 1)) + 1) if number % each == 0]


def _sizes(layout: Layout) -> tuple[int, ...]:
    return layout.tp, layout.pp, layout.dp, layout.cp, layout.ep


def _complexity(found: Estimate) -> tuple[int, float]:
    layout = found.layout
    axes = sum(size > 1 for size in (layout.tp, layout.pp, layout.cp, layout.ep, layout.replicas))
    settings = layout.sequence_parallel + (layout.microbatches is not None) + (found.options.recompute > 0)
    return 2 * axes + settings, found.seconds
