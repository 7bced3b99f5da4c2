"""One training step under a layout, beside the same step of the stock model."""

from __future__ import annotations

import dataclasses
import importlib
import runpy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import transformers

from shardwright.common.processes import join_processes, process_rank, world_group
from shardwright.errors import JobError, ModelError, PolicyError, ShardwrightError
from shardwright.parallel.api import functions
from shardwright.parallel.api.model import ParallelModel
from shardwright.parallel.comm.launch import launch
from shardwright.parallel.layout import Layout, Options, world_size
from shardwright.parallel.miniature.comparison import TOLERANCE, relative_errors
from shardwright.parallel.miniature.dummy_inputs import DoesNotRun, dummy_inputs
from shardwright.parallel.miniature.miniature import make_miniature, needs_of, remove_randomness, without_randomness
from shardwright.parallel.policy import Loss, Policy
from shardwright.parallel.rewrite.skeleton import build_skeleton, class_named, read_config
from shardwright.parallel.verify.comparing import Trial, exact_products, with_rules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LOSSY_TOLERANCE = 0.3  # Rounding to 8 or 16 bits stays under this; a missing sum over ranks does not.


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
        return max(self.loss_error, *self.errors.values()) <= self.tolerance


def run_check(check: Check) -> Report:
    """Refuse what cannot run, start the ranks, and compare."""
    functions.plan(_skeleton(check), check.layout, check.options, policy=_load_policy(check.policy))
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


def _skeleton(check: Check) -> PreTrainedModel:
    config = without_randomness(read_config(check.model))
    if getattr(config, "pad_token_id", 0) is None:  # Sequence classifiers refuse a batch without one.
        config.pad_token_id = 0
    return build_skeleton(config, class_named(check.model_class))


def _on_each_rank(check: Check) -> Report:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = join_processes()
    skeleton = _skeleton(check)
    policy = _load_policy(check.policy)
    torch.manual_seed(check.seed)
    # This is the check, and it reports a mismatch rather than refusing it.
    layout = check.layout
    options = dataclasses.replace(check.options, self_check=False)
    stock = None
    new = []
    if check.shrink:
        needs = needs_of(layout)
        needs = dataclasses.replace(needs, layers=2**30) if layout.layers_per_stage else needs
        miniature = make_miniature(skeleton, needs)
        stock = miniature.copy(check.seed)
        parallel = functions.parallelize(miniature.copy(check.seed), layout, options, policy=policy)
    else:
        kind = type(skeleton)
        config = skeleton.config
        parallel = ParallelModel.from_pretrained(check.model, layout, options, kind, policy=policy, config=config)
        remove_randomness(parallel.module).train()
        if process_rank() == 0:
            stock, loading = kind.from_pretrained(
                check.model, config=config, dtype=torch.float32, output_loading_info=True
            )
            new = list(loading["missing_keys"])
            remove_randomness(stock).train()
    rewritten = parallel._executor.rewritten
    made = None
    with parallel._executor.shards.together("make up a batch"):
        if process_rank() == 0:
            made = _make_trial(stock, rewritten.design.structure.loss, 2 * parallel.dp_size)
    trial = world_group().broadcast_object(made)
    remove_randomness(parallel.module)
    with exact_products():
        try:
            found = trial.step(parallel._executor)
        except ShardwrightError:
            raise
        except Exception as error:
            raise JobError(f"The rewritten model does not run: {type(error).__name__}: {error}") from error
        ours = functions.restore(parallel)
        report = None
        if stock is not None and process_rank() == 0:
            stock = with_rules(stock.to(device), rewritten.policy)
            stock.load_state_dict({name: ours.state_dict()[name] for name in new}, strict=False)
            report = _report(check, ours, found, stock, trial.stock_step(stock))
    return world_group().broadcast_object(report)


def _make_trial(stock: PreTrainedModel, loss: Loss | None, rows: int) -> Trial:
    try:
        return Trial.of(stock, dummy_inputs(stock, rows)[-1], loss)
    except DoesNotRun as reason:
        raise ModelError(f"verify cannot make up a batch that {type(stock).__name__} runs ({reason}).") from None


def _report(
    check: Check, ours: PreTrainedModel, found: torch.Tensor, stock: PreTrainedModel, expected: torch.Tensor
) -> Report:
    exact = check.options.precision == "fp32" and not check.layout.fp8_communication
    default = TOLERANCE if exact else _LOSSY_TOLERANCE
    return Report(
        float(found),
        float(expected),
        relative_errors({"loss": found}, {"loss": expected})["loss"],
        relative_errors(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, stock))),
        default if check.tolerance is None else check.tolerance,
    )
