"""The policy of a model that has none, for one layout. What the layout does not need cannot refuse the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shardwright.errors import PolicyError
from shardwright.parallel.derive import blocks, losses, stacks
from shardwright.parallel.derive.from_config import planned_roles, policy_from_config
from shardwright.parallel.derive.norms import derive_norms
from shardwright.parallel.derive.regions import is_expert
from shardwright.parallel.derive.rehearsal import rehearse
from shardwright.parallel.derive.trace import Trace
from shardwright.parallel.layers.balance import setting
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.layers.criterion import has_own_loss
from shardwright.parallel.layout import Layout, microbatch_count, world_size
from shardwright.parallel.miniature.dummy_inputs import run, take, with_labels
from shardwright.parallel.miniature.miniature import Miniature, undisturbed, without_adapters
from shardwright.parallel.policy import Attention, Mlp, Policy, RouterLoss, Stack
from shardwright.parallel.rewrite.structure import find_structure, is_within
from shardwright.parallel.trees import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TRACED_ROWS = 3
_PLAIN_STYLES = {"colwise", "rowwise", "embedding_rowwise", "replicate", "replicated", "replicated_with_grad_allreduce"}


class Derivation:
    """What can be found out about `model`, which is not changed, from its miniature if it has one."""

    def __init__(self, model: PreTrainedModel, miniature: Miniature | None) -> None:
        self._real = without_adapters(model)
        self._miniature = miniature
        self._couples_rows = False
        self._has_strange_loss = False
        self._pipeline: Policy | str | None = None
        with undisturbed():
            self._policy = self._observe(miniature) if miniature else policy_from_config(self._real)

    def policy(self, layout: Layout) -> Policy:
        """The policy for `layout`, or a refusal that says why there is none."""
        if layout.dp > 1 or microbatch_count(layout) > 1:
            self._require_separate_rows()
        if world_size(layout) > 1 or microbatch_count(layout) > 1:
            self._require_a_loss()
        if layout.tp > 1:
            self._require_most_weights_split(layout)
        if layout.pp == 1:
            return self._policy
        if self._pipeline is None:
            with undisturbed():
                self._pipeline = self._find_pipeline()
        if isinstance(self._pipeline, str):
            raise self._refusal(f"pp={layout.pp}", self._pipeline, "Use dp or tp")
        return self._pipeline

    def _refusal(self, what: str, reason: str, advice: str) -> PolicyError:
        return PolicyError(
            f"{type(self._real).__name__} (model type {self._real.config.model_type!r}) has no policy for {what}, and "
            f"none can be derived: {reason}. {advice}, or pass a policy of your own with policy= or register_policy."
        )

    def _observe(self, miniature: Miniature) -> Policy:
        real = self._real
        small = miniature.copy()
        for module in small.modules():
            if isinstance(module, BATCH_NORMS):  # They couple rows in a way that is known, and dealt with.
                module.eval()
        self._small = small
        self._couples_rows = losses.couples_rows(small, miniature.inputs[-1])
        self._traces = traces = [Trace(small, take(inputs, 0, _TRACED_ROWS)) for inputs in miniature.inputs]
        lists = [path for path in stacks.layer_lists(small) if path in stacks.layer_lists(real)]
        self._main = stacks.main_lists(real, small, traces)
        roles = blocks.derive_blocks(real, small, lists, traces)
        experts = [role for role in blocks.derive_experts(real, small, traces[-1]) if _is_in(role.path, lists)]
        self._with_roles = [path for path in lists if any(_is_in(role.path, [path]) for role in (*roles, *experts))]
        vocabulary = losses.find_vocabulary(small, traces[-1])
        labelled = [batch for inputs in miniature.inputs if (batch := with_labels(small, inputs))]
        loss = losses.derive_loss(small, labelled, vocabulary) if labelled and not has_own_loss(small) else None
        self._has_strange_loss = bool(labelled) and loss is None and not has_own_loss(small)
        if loss and not loss.router and setting(small, RouterLoss.switch):
            self._has_strange_loss = run(small, labelled[0]).get("aux_loss") is not None
        self._batches = labelled if len(labelled) == len(miniature.inputs) else miniature.inputs
        policy = Policy(
            model_type=real.config.model_type,
            attention=[role for role in roles if isinstance(role, Attention)],
            mlp=[role for role in roles if isinstance(role, Mlp)],
            experts=experts,
            norms=derive_norms(small, traces),
            vocabulary=vocabulary,
            losses=[loss] if loss else [],
        )
        return self._with_stacks(policy, self._main)

    def _with_stacks(self, policy: Policy, main: Sequence[str]) -> Policy:
        found, replicated = stacks.describe_stacks(self._real, self._small, main, self._traces)
        towers = [Stack(f"^{path}", memory=None, tower=True) for path in self._with_roles if path not in main]
        return dataclasses.replace(policy, stacks=[*found, *towers], replicated=replicated)

    def _require_separate_rows(self) -> None:
        if self._couples_rows:
            reason = "a row's results depend on the other rows of its batch"
            raise self._refusal("a batch that is split over ranks or microbatches", reason, "Use tp alone")

    def _require_a_loss(self) -> None:
        """The user's own class may well be meant for `loss_fn`."""
        if self._has_strange_loss and type(self._real).forward.__module__.startswith("transformers."):
            reason = "its loss on parts of a batch does not add up to that on the whole"
            raise self._refusal("several ranks or microbatches", reason, "Train it on one device")

    def _require_most_weights_split(self, layout: Layout) -> None:
        structure = find_structure(self._real, self._policy)
        split = {projection.path for block in structure.blocks for projection in (*block.columns, block.row)}
        sizes = {
            name: parameter.numel()
            for stack in structure.stacks or structure.towers
            for name, parameter in self._real.get_submodule(stack.path).named_parameters(prefix=stack.path)
            if not is_expert(name)
        }
        split_size = sum(size for name, size in sizes.items() if name.rpartition(".")[0] in split)
        share = split_size / (sum(sizes.values()) or 1)
        # What a plan of plain columns and rows asks for is enough, however little it is.
        plan = getattr(self._real.config, "base_model_tp_plan", None) or {}
        planned = {role.path for role in planned_roles(self._real)} if set(plan.values()) <= _PLAIN_STYLES else set()
        blocks_found = {f"^{block.path}" for block in structure.blocks}
        if share < 0.5 and not (planned and self._plans_first_layer(plan) and planned <= blocks_found):
            reason = f"only {share:.0%} of its layers' weights are in attention blocks and MLPs that can be split"
            raise self._refusal(f"tp={layout.tp}", reason, "Use dp or pp")

    def _plans_first_layer(self, plan: dict[str, str]) -> bool:
        modules = dict(self._real.base_model.named_modules())
        return all(path.replace("*", "0") in modules for path, style in plan.items() if style in ("colwise", "rowwise"))

    def _find_pipeline(self) -> Policy | str:
        """The first arrangement of the modules outside the layers that gives the stock numbers, or why none does."""
        if all(stack.tower for stack in self._policy.stacks):
            return "it has no list of layers that each run once, in turn"
        if self._miniature is None or len(find_structure(self._small, self._policy).layers) < 2:
            return self._policy
        switch = {RouterLoss.switch: False} if setting(self._small, RouterLoss.switch) else {}
        batches: list[Batch] = [take(batch, 0, _TRACED_ROWS) | switch for batch in self._batches]
        reasons = []
        for policy in dict.fromkeys(self._arrangements()):
            if (reason := rehearse(self._small, policy, batches)) is None:
                return policy
            reasons.append(reason)
        return reasons[0]

    def _arrangements(self) -> Iterator[Policy]:
        """Each replicates more than the last. In the end only the largest stack is cut into stages."""
        largest = max(reversed(self._main), key=lambda path: stacks.size_of(self._real.get_submodule(path)))
        for main in (self._main, [largest]):
            policy = self._with_stacks(self._policy, main)
            stems = [unit for stack in policy.stacks for unit in stack.stem]
            tokens = policy.vocabulary.embedding if policy.vocabulary else ()
            others = [unit for unit in stems if not any(is_within(path, unit) for path in tokens)]
            for more in ([], others, stems):
                yield dataclasses.replace(policy, replicated=[*policy.replicated, *more])


def _is_in(pattern: str, lists: Sequence[str]) -> bool:
    return any(is_within(pattern[1:], path) for path in lists)
