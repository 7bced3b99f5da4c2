"""Plan, then apply: the whole rewrite runs on a skeleton first, so that a refusal leaves the model untouched."""

from __future__ import annotations

import logging
from typing import Any

from shardwright.comm.mesh import connect, offline_mesh, process_count, process_rank
from shardwright.config import Layout, Options
from shardwright.errors import OptionError, PolicyError
from shardwright.families.derive import derive_policy
from shardwright.families.registry import flatten, registered
from shardwright.policy import Policy
from shardwright.rewrite.plan import Plan, make_plan, replacement_table
from shardwright.rewrite.skeleton import skeleton_of
from shardwright.training.transforms import Rewritten, refuse_second_rewrite, rewrite

logger = logging.getLogger(__name__)


def with_defaults(layout: Layout | None, options: Options | None) -> tuple[Layout, Options]:
    """The layout and the options, checked for having been passed in the right places."""
    for value, kind in ((layout, Layout), (options, Options)):
        if value is not None and not isinstance(value, kind):
            raise OptionError(f"{kind.__name__.lower()} must be a shardwright.{kind.__name__}, not {value!r}.")
    return layout or Layout(), options or Options()


def policy_for(model: Any, policy: Policy | None) -> Policy:
    """The user's policy, or the registered one, or one derived from the model's config."""
    refuse_second_rewrite(model)
    if policy is None:
        return registered(model.config.model_type) or derive_policy(skeleton_of(model))
    if (flat := flatten(policy)).model_type != model.config.model_type:
        raise PolicyError(
            f"The policy is for {flat.model_type!r}, but {type(model).__name__} is of type {model.config.model_type!r}."
            f" To use its roles, pass Policy(model_type={model.config.model_type!r}, extends=...)."
        )
    return flat


def dry_run(model: Any, policy: Policy, layout: Layout, options: Options, processes: int | None, alone: bool) -> Plan:
    """The plan, from rewriting a skeleton of `model`."""
    done = rewrite(skeleton_of(model), policy, layout, options, offline_mesh(layout), processes, alone)
    return make_plan(done.model, done.design, done.editor, done.notes)


def plan_and_rewrite(model: Any, policy: Policy | None, layout: Layout, options: Options, alone: bool) -> Rewritten:
    """Check the rewrite, join the other ranks, and make it."""
    policy = policy_for(model, policy)
    plan = dry_run(model, policy, layout, options, None if alone else process_count(), alone)
    mesh = offline_mesh(layout) if alone else connect(layout, model.device)
    rewritten = rewrite(model, policy, layout, options, mesh, None, alone)
    if process_rank() == 0:
        logger.info("Rewrote %s:\n%s", plan.model, replacement_table(plan))
    return rewritten
