"""Planning and rewriting a module that is no transformers model. It is never copied, as not every module can be."""

from __future__ import annotations

import logging

import torch
from torch import nn

from shardwright.common.processes import process_count, process_rank
from shardwright.parallel.comm.mesh import connect
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite import notes
from shardwright.parallel.rewrite.any_module import module_policy
from shardwright.parallel.rewrite.design import make_design
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.hook_sites import refuse_misplaced_hooks
from shardwright.parallel.rewrite.plan import Plan, make_plan
from shardwright.parallel.step.passes import Rewritten, refuse_second_rewrite, rewrite

logger = logging.getLogger(__name__)


def plan_module(
    model: nn.Module, policy: Policy | None, layout: Layout, options: Options, processes: int | None
) -> Plan:
    refuse_second_rewrite(model)
    design = make_design(model, module_policy(model, policy, layout, options), layout, options, processes)
    refuse_misplaced_hooks(model, design)
    return make_plan(model, design, Editor(), notes.about(model, design))


def rewrite_module(model: nn.Module, policy: Policy | None, layout: Layout, options: Options) -> Rewritten:
    """Check the rewrite, join the other ranks, and make it."""
    plan = plan_module(model, policy, layout, options, process_count())
    mesh = connect(layout, device_of(model))
    rewritten = rewrite(model, module_policy(model, policy, layout, options), layout, options, mesh, None, alone=False)
    for buffer in model.buffers():  # The weights go to fp32, and a batch norm's statistics must have their type.
        if buffer.dtype in (torch.bfloat16, torch.float16):
            buffer.data = buffer.data.float()
    if process_rank() == 0:
        logger.info("Rewrote %s. %s", plan.model, " ".join(plan.notes))
    return rewritten


def device_of(model: nn.Module) -> torch.device:
    """Where a model's first parameter is."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
