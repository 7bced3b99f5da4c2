"""The public functions that plan, apply and undo a rewrite."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

from shardwright.common.processes import process_count, world_group
from shardwright.errors import ModelError, OptionError, PolicyError
from shardwright.parallel.api.any_module import device_of, plan_module, rewrite_module
from shardwright.parallel.api.first_rank import follow_first_rank
from shardwright.parallel.api.model import ParallelModel, take_apart
from shardwright.parallel.api.planning import Planner, plan_and_rewrite, with_defaults
from shardwright.parallel.comm.mesh import join
from shardwright.parallel.layout import Layout, Options, world_size
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.rewrite.frozen import keeping_frozen_type
from shardwright.parallel.rewrite.plan import Plan
from shardwright.parallel.rewrite.quantised import with_plain_linears
from shardwright.parallel.rewrite.skeleton import build_skeleton, core_of, read_config
from shardwright.parallel.step.passes import MARK, refuse_second_rewrite

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

_Model = TypeVar("_Model", bound=nn.Module)


def plan(
    model: PreTrainedModel | PeftModel,
    layout: Layout | None = None,
    options: Options | None = None,
    *,
    policy: Policy | None = None,
    model_class: type | None = None,
    processes: int | None = None,
) -> Plan:
    """What `parallelize` would do, found without weights or other processes. Raises what it would refuse.

    Args:
        model: A model, a config, a folder or a hub name.
        layout: Where the parts go.
        options: How they compute.
        policy: A policy to use in place of the registered one.
        model_class: The class to build from a config or a name, if not the one that was saved.
        processes: The number of processes that the layout has to fit.
    """
    layout, options = with_defaults(layout, options)
    is_given = isinstance(model, nn.Module) and model_class is None
    model = core_of(model) if is_given else model_to_plan(model, model_class)
    with with_plain_linears(model) as editor:
        options = keeping_frozen_type(model, options)
        if is_any_module(model):
            found = plan_module(model, policy, layout, options, processes)
        else:
            found = Planner(model, policy, layout).plan(layout, options, processes)
    editor.undo()
    return found


def model_to_plan(model: PreTrainedModel | PeftModel, model_class: type | None) -> PreTrainedModel:
    """The transformers model itself, or a skeleton for a config, a folder or a hub name."""
    if isinstance(model, str | os.PathLike):
        model = read_config(model)
    if isinstance(model, PreTrainedConfig):
        model = build_skeleton(model, model_class)
    elif model_class is not None:
        raise OptionError("model_class is for a config or a name; a model already has its class.")
    return _transformers_model(model)


def _transformers_model(model: nn.Module) -> PreTrainedModel:
    if is_any_module(core := core_of(model)):
        raise ModelError(f"{type(core).__name__} is not a transformers model. It takes parallelize, with dp alone.")
    return core


def accelerate(model: _Model, options: Options | None = None, *, policy: Policy | None = None) -> _Model:
    """Rewrite `model` in place for one device, and return it. It keeps its state-dict keys, and trains in Trainer.

    With `options.fuse`, logits over the vocabulary are None in training mode with labels.
    """
    layout, options = with_defaults(None, options)
    if options.precision != "fp32":
        raise OptionError(
            f"accelerate leaves precision to its caller. In place of precision={options.precision!r}, use "
            "torch.autocast or Trainer's bf16 and fp16 arguments."
        )
    if options.frozen_dtype:
        raise OptionError("accelerate leaves the weights' type to its caller. For frozen_dtype, use parallelize.")
    if options.merge_padding:
        raise OptionError("merge_padding needs to see each batch. Use parallelize, and its forward_backward.")
    plan_and_rewrite(_transformers_model(model), policy, layout, options, alone=True)
    return model


def parallelize(
    model: nn.Module, layout: Layout | None = None, options: Options | None = None, *, policy: Policy | None = None
) -> ParallelModel:
    """Rewrite `model` in place, keeping only this rank's share of rank 0's weights. Every rank calls it.

    A module that is no transformers model takes `dp` alone.
    Weights are held in fp32, but for frozen matrices that are in bf16 or in 4 bits.

    It joins the process group that exists, or starts one from torchrun's environment. Ranks other than 0 may have the
    model on the meta device. If all have, it stays there: its shards can be inspected, but it does not run.
    """
    layout, options = with_defaults(layout, options)
    core = core_of(model)
    if world_size(layout) == process_count() > 1:
        refuse_second_rewrite(core)
        join(device_of(core))
        follow_first_rank(core, world_group())
    with with_plain_linears(core) as editor:
        options = keeping_frozen_type(core, options)
        if is_any_module(core):
            rewritten = rewrite_module(core, policy, layout, options)
        else:
            rewritten = plan_and_rewrite(core, policy, layout, options, alone=False)
    rewritten.editor.follow(editor)
    return ParallelModel(model, rewritten)


def restore(model: Any) -> Any:
    """The stock model again, with its current weights and gradients. For a parallel model, every rank calls it."""
    module = model.module if isinstance(model, ParallelModel) else model
    rewritten = vars(core_of(module)).get(MARK)
    if rewritten is None or rewritten.model is not core_of(module):
        raise PolicyError(f"{type(module).__name__} is not a model that was rewritten, so there is nothing to restore.")
    if rewritten.owner is not None:
        take_apart(rewritten.owner)
        rewritten.hooks.gradients.hand_over()
    rewritten.editor.undo()
    return module
