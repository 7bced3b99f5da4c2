"""Plan, then apply: the whole rewrite runs on a skeleton first, so that a refusal leaves the model untouched."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from shardwright.common.processes import process_count, process_rank
from shardwright.errors import ModelError, OptionError, PolicyError
from shardwright.parallel.comm.mesh import connect, offline_mesh
from shardwright.parallel.derive.policy import Derivation
from shardwright.parallel.families.registry import flatten, is_shipped, registered
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.miniature.miniature import Miniature, make_miniature, needs_of
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.plan import Plan, make_plan, replacement_table
from shardwright.parallel.rewrite.skeleton import skeleton_of
from shardwright.parallel.step.passes import Rewritten, refuse_second_rewrite, rewrite
from shardwright.parallel.verify.context_check import find_mixing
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

    @property
    def is_tested(self) -> bool:
        """Whether the policy is one that the test suite compares with the stock model."""
        return self._given is not None and is_shipped(self._given)

    @cached_property
    def miniature(self) -> Miniature | ModelError:
        """A shrunken copy of the model, or why there is none."""
        try:
            return make_miniature(self._model, self._needs)
        except ModelError as error:
            return error.with_traceback(None)

    @cached_property
    def _derivation(self) -> Derivation:
        return Derivation(self._model, self.miniature if isinstance(self.miniature, Miniature) else None)

    def policy(self, layout: Layout) -> Policy:
        """The user's policy, or the registered one, or a derived one."""
        return self._given or self._derivation.policy(layout)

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
        policy = self.policy(layout)
        mesh = offline_mesh(layout)
        done = rewrite(skeleton_of(self._model), policy, layout, options, mesh, processes, alone)
        if layout.cp > 1:
            self.require_separate_positions()
        if self._given is None and isinstance(self.miniature, ModelError):
            done.notes.append(f"{self.miniature} So its policy is not proved: check it with `shardwright verify`.")
        return make_plan(done.model, done.design, done.editor, done.notes)


def plan_and_rewrite(
    model: PreTrainedModel | PeftModel, policy: Policy | None, layout: Layout, options: Options, alone: bool
) -> Rewritten:
    """Check the rewrite, join the other ranks, and make it."""
    planner = Planner(model, policy, layout)
    check = None
    plan = planner.plan(layout, options, None if alone else process_count(), alone)
    policy = planner.policy(layout)
    mesh = offline_mesh(layout, device="cpu") if alone else connect(layout, model.device)
    if options.self_check and not planner.is_tested:
        try:
            if isinstance(planner.miniature, ModelError):
                raise planner.miniature
            check = SelfCheck(planner.miniature, policy, layout, options, mesh)
        except ModelError as error:
            if process_rank() == 0:
                logger.warning("%s So this layout is not checked. Run `shardwright verify` on the model.", error)
        else:
            check.training()
    rewritten = rewrite(model, policy, layout, options, mesh, None, alone)
    rewritten.before_generating = check.generation if check and mesh.world.size > mesh.dp.size else None
    if process_rank() == 0:
        logger.info("Rewrote %s:\n%s", plan.model, replacement_table(plan))
    return rewritten
