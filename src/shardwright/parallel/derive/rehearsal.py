"""Running a miniature's pipeline stages one after another in this process, beside the stock model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.parallel.comm.mesh import offline_mesh
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.layout import Layout, Options
from shardwright.parallel.miniature.comparison import CHECK_TOLERANCE, relative_errors, stock_loss
from shardwright.parallel.miniature.dummy_inputs import made_up_loss, run
from shardwright.parallel.pipeline.relay import Relay
from shardwright.parallel.pipeline.router import Router
from shardwright.parallel.pipeline.runner import Pipeline, Work
from shardwright.parallel.pipeline.stubs import MetaStubs
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import Design, make_design
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.skeleton import skeleton_of
from shardwright.parallel.rewrite.structure import find_structure
from shardwright.parallel.trees import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def rehearse(
    model: PreTrainedModel, policy: Policy, batches: Sequence[Batch], layout: Layout | None = None
) -> str | None:
    """Why a pipeline would not give the stock numbers, or None. With no `layout`, every layer is a stage."""
    editor = Editor()
    try:
        expected = [_numbers(model, partial(_loss, model, batch)) for batch in batches]
        structure = find_structure(model, policy)
        layout = layout or Layout(pp=len(structure.layers), layers_per_stage=[1] * len(structure.layers))
        design = make_design(model, policy, layout, Options(), None)
        state = RunState(offline_mesh(layout, device="cpu"))
        state.every_layer = any(
            getattr(model.config, stack.role.every_layer or "", False) for stack in structure.stacks
        )
        stubs = MetaStubs(skeleton_of(model), design.structure, state.mesh.device)
        pipeline = Pipeline(model, design, state, Router(model, design, Relay(design, state), editor), stubs)
        for batch, stock in zip(batches, expected, strict=True):
            work = Work([0], lambda _, batch=batch: _loss(model, batch), partial(_as_stage, model, design))  # type: ignore[misc]
            found = _numbers(model, partial(pipeline.rehearse, work))
            if found["loss"] is None or not found["loss"].isfinite():
                return "its later layers need more of the earlier stages than the hidden states"
            name, error = next(iter(relative_errors(found, stock).items()))
            if error > CHECK_TOLERANCE:
                return f"its layers share more than the hidden states, so that {name} would get another gradient"
    except Exception as error:
        said = str(error).strip().partition("\n")[0].rstrip(".")
        return said if isinstance(error, ShardwrightError) else f"a stage cannot run ({type(error).__name__}: {said})"
    finally:
        editor.undo()
    return None


def _loss(model: PreTrainedModel, batch: Batch) -> Tensor:
    outputs = run(model, batch)
    has_loss = isinstance(outputs, dict) and outputs.get("loss") is not None
    return stock_loss(outputs) if has_loss else torch.div(*made_up_loss(outputs, batch))


def _numbers(model: PreTrainedModel, loss: Callable[[], Tensor]) -> dict[str, Tensor | None]:
    names, parameters = zip(*((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True)
    gradients = torch.autograd.grad(value := loss(), parameters, allow_unused=True, materialize_grads=True)
    return {"loss": value.detach(), **dict(zip(names, gradients, strict=True))}


def _as_stage(
    model: PreTrainedModel, design: Design, microbatch: int, stage: int, function: Callable[[], Tensor]
) -> Tensor:
    """Run `function` with the other stages' parameters empty, as they are on a rank."""
    rank = design.stages.ranks[stage]
    absent = [model.get_parameter(p.name) for p in design.placements if rank not in p.pp_ranks]
    values = [parameter.data for parameter in absent]
    for parameter in absent:
        parameter.data = parameter.new_empty(0)
    try:
        return function()
    finally:
        for parameter, value in zip(absent, values, strict=True):
            parameter.data = value
