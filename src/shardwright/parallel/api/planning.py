"""Plan, then apply: the whole rewrite runs on a skeleton first, so that a refusal leaves the model untouched."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from shardwright.common.processes import process_count, process_rank
from shardwright.errors import ModelError, OptionError, PolicyError
from shardwright.parallel.comm.mesh import Mesh, connect, offline_mesh
from shardwright.parallel.derive.policy import Derivation
from shardwright.parallel.families.registry import flatten, is_shipped, registered
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.miniature.miniature import Miniature, make_miniature, needs_of
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import make_design
from shardwright.parallel.rewrite.hook_sites import refuse_misplaced_hooks
from shardwright.parallel.rewrite.plan import Plan, make_plan, replacement_table
from shardwright.parallel.rewrite.skeleton import is_compiled_method, skeleton_of
from shardwright.parallel.rewrite.structure import find_structure
from shardwright.parallel.step.passes import Rewritten, refuse_second_rewrite, rewrite
from shardwright.parallel.verify.comparing import with_rules
from shardwright.parallel.verify.context_check import find_mixing
from shardwright.parallel.verify.edited import GivenModel
from shardwright.parallel.verify.self_check import SelfCheck

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


def with_defaults(layout: Layout | None, options: Options | None) -> tuple[Layout, Options]:
    """Fill in the defaults, and refuse a layout or options that were passed in the wrong place."""
    for value, kind in ((layout, Layout), (options, Options)):
        if value is not None and not isinstance(value, kind):
            raise OptionError(f"{kind.__name__.lower()} must be a shardwright.{kind.__name__}, not {value!r}.")
    return layout or Layout(), options or Options()


class Planner:
    """A planner finds the policy for one model, under one layout or several that need the same of a miniature."""

    def __init__(self, model: PreTrainedModel | PeftModel, policy: Policy | None, layout: Layout) -> None:
        refuse_second_rewrite(model)
        self._model = model
        self._needs = needs_of(layout)
        self._given = registered(model.config.model_type) if policy is None else flatten(policy)
        if self._given and self._given.model_type != model.config.model_type and policy is not None:
            raise PolicyError(
                f"The policy is for {self._given.model_type!r}, but {type(model).__name__} is of type "
                f"{model.config.model_type!r}. To use its roles, pass "
                f"Policy(model_type={model.config.model_type!r}, extends=...)."
            )
        self._live = GivenModel(model)
        if self._given and is_shipped(self._given) and self._live.is_proved_whole:
            try:
                find_structure(model, self._given)
            except PolicyError:  # It is no longer of that family.
                self._given = None

    @cached_property
    def miniature(self) -> Miniature | ModelError:
        """A shrunken copy of the model, or why there is none. A large model's has none of its edits."""
        live = self._live
        if live.is_proved_whole and isinstance(live.whole_copy, Miniature):
            return live.whole_copy
        try:
            return make_miniature(self._unedited, self._needs, live.stock)
        except ModelError as error:
            return error.with_traceback(None)

    @property
    def _unedited(self) -> PreTrainedModel:
        return self._live.stock if self._live.edits and self._live.stock is not None else self._model

    @cached_property
    def _derivation(self) -> Derivation:
        miniature = self.miniature if isinstance(self.miniature, Miniature) else None
        has_edits = self._live.is_proved_whole and miniature is self._live.whole_copy
        return Derivation(self._model if has_edits else self._unedited, miniature)

    def policy(self, layout: Layout) -> Policy:
        """The user's policy, or the registered one, or a derived one."""
        return self._live.without_fusion_of_edits(self._given or self._derivation.policy(layout))

    def require_separate_positions(self) -> None:
        """Refuse `cp` for a model that mixes positions outside attention."""
        if self._mixing:
            raise PolicyError(f"cp cannot split the positions of {type(self._model).__name__}. {self._mixing}")

    @cached_property
    def _mixing(self) -> str | None:
        if isinstance(self.miniature, ModelError):
            return f"{self.miniature} So it is not known whether it mixes them outside attention."
        return find_mixing(self.miniature, self.policy(Layout()))

    def plan(self, layout: Layout, options: Options, processes: int | None, alone: bool = False) -> Plan:
        """The plan, from rewriting a skeleton of the model."""
        if layout.pp > 1 and _has_compiled_stack(self._model):
            raise PolicyError(
                f"{type(self._model).__name__} is compiled as a whole, and torch.compile cannot follow the stages of "
                "pp. Leave that out, and pass Options(compile=True), which compiles each layer."
            )
        with self._naming_edits():
            policy = self.policy(layout)
            done = rewrite(skeleton_of(self._model), policy, layout, options, offline_mesh(layout), processes, alone)
            if layout.cp > 1:
                self.require_separate_positions()
        if not alone:
            refuse_misplaced_hooks(self._model, done.design)
        if self._live.matters_to(layout):
            done.notes.append(f"{self._live.describe_edits()} A copy is checked under this layout before training.")
        elif not self._is_tested and isinstance(self.miniature, ModelError):
            if options.self_check:
                raise self._unchecked(self.miniature)
            done.notes.append(f"{self.miniature} So this plan is not proved. Check it with `shardwright verify`.")
        return make_plan(done.model, done.design, done.editor, done.notes)

    @property
    def _is_tested(self) -> bool:
        """Whether the test suite compares this policy, on these classes, with the stock model."""
        return self._given is not None and is_shipped(self._given) and not self._live.has_users_classes

    def check(self, layout: Layout, options: Options, mesh: Mesh) -> SelfCheck | None:
        """Refuse the layout unless the tests, or a step of a copy, show that it gives the stock numbers. Collective."""
        is_edited = self._live.matters_to(layout)
        if self._is_tested and not is_edited:
            return None
        policy = self.policy(layout)
        failure = None
        with self._naming_edits():
            try:
                if is_edited:
                    design = make_design(with_rules(skeleton_of(self._model), policy), policy, layout, options, None)
                    check = SelfCheck(*self._live.real_layers(policy, design), options, mesh)
                elif isinstance(self.miniature, ModelError):
                    raise self.miniature
                else:
                    check = SelfCheck(self.miniature, policy, layout, options, mesh)
            except ModelError as error:
                failure = error
            if failure := next(filter(None, mesh.world.all_gather_object(failure)), None):  # Hosts differ in memory.
                raise self._unchecked(failure)
            check.training()
        if is_edited and not self._live.is_proved_whole:  # Those layers are large, and have no cache of their own.
            unedited = None if self._is_tested else self.miniature
            return SelfCheck(unedited, policy, layout, options, mesh) if isinstance(unedited, Miniature) else None
        return check

    def _unchecked(self, reason: ModelError) -> PolicyError:
        return PolicyError(
            f"{reason} So it is not known that {type(self._model).__name__} would get the right gradients. To train "
            "it unchecked, pass Options(self_check=False), and compare a step with one process's."
        )

    @contextlib.contextmanager
    def _naming_edits(self) -> Iterator[None]:
        try:
            yield
        except PolicyError as error:
            if self._live.edits:
                raise PolicyError(f"{self._live.describe_edits()} {error}") from error.__cause__
            raise


def _has_compiled_stack(model: PreTrainedModel) -> bool:
    return any(
        each._compiled_call_impl or is_compiled_method(each, "forward", vars(each).get("forward"))
        for each in (model, model.base_model)
    )


def plan_and_rewrite(
    model: PreTrainedModel | PeftModel, policy: Policy | None, layout: Layout, options: Options, alone: bool
) -> Rewritten:
    """Check the rewrite, join the other ranks, and make it."""
    planner = Planner(model, policy, layout)
    plan = planner.plan(layout, options, None if alone else process_count(), alone)
    mesh = offline_mesh(layout, device="cpu") if alone else connect(layout, model.device)
    check = planner.check(layout, options, mesh) if options.self_check else None
    rewritten = rewrite(model, planner.policy(layout), layout, options, mesh, None, alone)
    rewritten.before_generating = check.generation if check and mesh.world.size > mesh.dp.size else None
    if process_rank() == 0 and (plan.replacements or plan.notes):
        logger.info("Rewrote %s:\n%s", plan.model, replacement_table(plan))
    return rewritten
