"""One training step under a layout, beside the same step of the stock model."""

from __future__ import annotations

import copy
import importlib
import runpy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from shardwright.comm.mesh import join_processes, process_rank, world_group
from shardwright.config import Layout, Options, world_size
from shardwright.errors import JobError, PolicyError, ShardwrightError
from shardwright.jobs import specimens
from shardwright.jobs.comparison import TOLERANCE, relative_errors, stock_loss
from shardwright.jobs.launch import launch
from shardwright.policy import Policy
from shardwright.rewrite.anatomy import find_anatomy
from shardwright.rewrite.placement import even_ranges
from shardwright.rewrite.skeleton import build_skeleton, class_named, read_config
from shardwright.training import api, batches
from shardwright.training.model import ParallelModel
from shardwright.training.planning import policy_for

_LOSSY_TOLERANCE = 0.3  # Rounding to 8 or 16 bits stays under this; a missing sum over ranks does not.
_FP16_TRIES = 24  # The loss scale starts high, and halves until a step fits.


@dataclass(frozen=True)
class Check:
    """What to verify. `model_class` and `policy` are names, so that each rank can look them up."""

    model: str
    layout: Layout
    options: Options
    model_class: str | None = None
    policy: str | None = None
    shrink: bool = False
    tolerance: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class Report:
    """The two losses, and the relative error of each gradient, the worst first."""

    loss: float
    stock_loss: float
    loss_error: float
    errors: dict[str, float]
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether every error is within the tolerance."""
        return max(self.loss_error, *self.errors.values()) <= self.tolerance


def run_check(check: Check) -> Report:
    """Refuse what cannot run, start the ranks, and compare."""
    api.plan(_skeleton(check), check.layout, check.options, policy=_load_policy(check.policy))
    return launch(_on_each_rank, (check,), world_size(check.layout))


def _load_policy(reference: str | None) -> Policy | None:
    if reference is None:
        return None
    source, _, name = reference.rpartition(":")
    try:
        found = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except (OSError, ImportError, ValueError) as error:
        raise PolicyError(
            f"Cannot load the policy {reference!r} ({error}). Give FILE.py:NAME or MODULE:NAME."
        ) from error
    if not isinstance(found.get(name), Policy):
        names = ", ".join(key for key, value in found.items() if isinstance(value, Policy))
        raise PolicyError(f"{source} has no policy named {name!r}. It has: {names or 'none'}.")
    return found[name]


def _skeleton(check: Check) -> Any:
    config = specimens.without_randomness(read_config(check.model))
    if getattr(config, "pad_token_id", 0) is None:  # Sequence classifiers refuse a batch without one.
        config.pad_token_id = 0
    return build_skeleton(
        specimens.shrunken(config, check.layout) if check.shrink else config, class_named(check.model_class)
    )


def _on_each_rank(check: Check) -> Report:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, skeleton, policy = join_processes(), _skeleton(check), _load_policy(check.policy)
    torch.backends.cudnn.allow_tf32 = False  # On by default for convolutions, and good to three digits only.
    torch.manual_seed(check.seed)
    kind, loss = type(skeleton), find_anatomy(skeleton, policy_for(skeleton, policy)).loss
    stock, new = None, []
    if check.shrink:
        stock = kind(copy.deepcopy(skeleton.config))
        for parameter in stock.parameters():
            if parameter.ndim == 1:  # A zero bias would hide one that is added once on each rank.
                parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
        parallel = api.parallelize(copy.deepcopy(stock), check.layout, check.options, policy=policy)
    else:
        parallel = ParallelModel.from_pretrained(
            check.model, check.layout, check.options, kind, policy=policy, config=skeleton.config
        )
        if process_rank() == 0:
            stock, loading = kind.from_pretrained(
                check.model, config=skeleton.config, dtype=torch.float32, output_loading_info=True
            )
            new = list(loading["missing_keys"])
    rows = 2 * parallel.dp_size
    batch = world_group().share_object(specimens.made_up_batch(stock, loss, rows) if process_rank() == 0 else None)
    loss_fn = None if loss else specimens.made_up_loss
    _train_without_dropout(parallel.module)
    try:
        for _ in range(_FP16_TRIES if check.options.precision == "fp16" else 1):
            share = batches.take_rows(batch, rows, even_ranges(rows, parallel.dp_size)[parallel.dp_rank])
            found = parallel.forward_backward(share, loss_fn)
            if not parallel.skipped:
                break
    except ShardwrightError:
        raise
    except Exception as error:
        raise JobError(f"The rewritten model does not run: {type(error).__name__}: {error}") from error
    ours = api.restore(parallel)
    report = None
    if stock is not None and process_rank() == 0:
        stock.to(device).load_state_dict({name: ours.state_dict()[name] for name in new}, strict=False)
        report = _compare(check, ours, found, stock, batches.on_device(batch, device), loss_fn)
    return world_group().share_object(report)


def _train_without_dropout(model: nn.Module) -> None:
    for module in model.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def _compare(check: Check, ours: nn.Module, found: torch.Tensor, stock: Any, batch: Any, loss_fn: Any) -> Report:
    _train_without_dropout(stock)
    outputs = stock(**batch)
    expected = torch.div(*loss_fn(outputs, batch)) if loss_fn else stock_loss(outputs)
    expected.backward()
    exact = check.options.precision == "fp32" and not check.layout.fp8_communication
    default = TOLERANCE if exact else _LOSSY_TOLERANCE
    return Report(
        float(found),
        float(expected.detach()),
        relative_errors({"loss": found}, {"loss": expected.detach()})["loss"],
        relative_errors(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, stock))),
        default if check.tolerance is None else check.tolerance,
    )
