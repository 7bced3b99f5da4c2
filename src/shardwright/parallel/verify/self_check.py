"""Before a policy or an edit that we have not tested trains, a copy proves it under the layout, on the real ranks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardwright.errors import ModelError, PolicyError, ShardwrightError
from shardwright.parallel.comm.mesh import Mesh, offline_mesh
from shardwright.parallel.derive.rehearsal import rehearse
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.layers.calls import no_cache
from shardwright.parallel.layout import Layout, Options, axis_sizes, microbatch_count
from shardwright.parallel.miniature.comparison import CHECK_TOLERANCE, is_close, relative_error
from shardwright.parallel.miniature.dummy_inputs import first_output, run, take
from shardwright.parallel.miniature.miniature import Miniature, remove_randomness, undisturbed
from shardwright.parallel.policy import Policy
from shardwright.parallel.rewrite.design import make_design, usable_microbatches
from shardwright.parallel.rewrite.structure import find_structure, is_within, moved
from shardwright.parallel.step import batches
from shardwright.parallel.step.executor import Executor
from shardwright.parallel.step.passes import rewrite
from shardwright.parallel.trees import tensors_in
from shardwright.parallel.verify.comparing import Trial, exact_products, gradient_errors, with_rules

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Rounding can tip a near tie between experts, or a ReLU at zero, either way. A fault shows under every seed.
_SEEDS = range(4)


@dataclasses.dataclass(frozen=True, order=True)
class Mismatch:
    """The worst relative error, and what it is in."""

    error: float
    what: str = dataclasses.field(compare=False)


class SelfCheck:
    """A collective check of a policy. Making one raises `ModelError` if it cannot be tried on the miniature."""

    def __init__(self, miniature: Miniature, policy: Policy, layout: Layout, options: Options, mesh: Mesh) -> None:
        self._miniature = miniature
        self._policy = policy
        self._mesh = mesh
        self._name = type(miniature.model).__name__
        microbatches = usable_microbatches(layout, min(microbatch_count(layout), 2))
        self._layout = dataclasses.replace(layout, fp8_communication=False, microbatches=microbatches)
        self._options = dataclasses.replace(
            options, precision="fp32", compile=False, merge_padding=False, frozen_dtype=None
        )
        with undisturbed():
            try:
                stock = self._stock(0)
                structure = find_structure(stock, policy)
                if sum(layout.layers_per_stage or [0]) != len(structure.layers):
                    self._layout = dataclasses.replace(self._layout, layers_per_stage=None)
                make_design(stock, policy, self._layout, self._options, None)
                self._trials = [Trial.of(stock, inputs, structure.loss) for inputs in miniature.inputs]
                for trial in self._trials:
                    trial.stock_step(stock)
            except Exception as error:
                raise ModelError(f"The policy cannot be tried on a shrunken copy of {self._name} ({error}).") from None

    def training(self, tolerance: float = CHECK_TOLERANCE, seeds: Sequence[int] = _SEEDS) -> float:
        """Refuse the policy unless the loss, every gradient and a call are the stock model's. Returns the error."""
        with undisturbed(self._mesh.device), exact_products():
            self._require_that_it_runs()
            found = []
            for seed in seeds:
                found.append(self._compare(seed))
                if found[-1].error <= tolerance:
                    return found[-1].error
            module = self._first_module_that_differs()
        first = f"The first module that differs is {module}" if module else "The forward pass agrees"
        raise self._refusal(f"{first}: {found[0].what} is off by {found[0].error:.1e}")

    def generation(self) -> None:
        """Refuse `generate` unless its scores are the stock model's. Caches differ more than anything in training."""
        with undisturbed(self._mesh.device), exact_products():
            inputs = take(batches.on_device(self._miniature.inputs[0], self._mesh.device), 0, 1)
            inputs.pop("decoder_input_ids", None)
            settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
            inputs |= {**settings, "output_logits": True, "return_dict_in_generate": True, "synced_gpus": False}
            try:
                expected = self._stock(0).to(self._mesh.device).eval().generate(**inputs)["logits"]
            except Exception:  # There is nothing to compare with.
                return
            executor = self._sharded(0, self._layout, self._mesh)
            try:
                found = executor.call(executor.rewritten.model.eval().generate, (), inputs, search=True)["logits"]
            except Exception as error:
                raise self._refusal(f"generate fails ({type(error).__name__}: {error})") from error
            agree = is_close(torch.cat(tensors_in(found)), torch.cat(tensors_in(expected)), CHECK_TOLERANCE)
            if not all(self._mesh.world.all_gather_object(agree)):
                raise self._refusal("generate gives other scores. Restore the model to generate")

    def _refusal(self, reason: str) -> PolicyError:
        layout = self._layout
        return PolicyError(
            f"A shrunken copy of {self._name} does not give the stock model's numbers under this policy, at "
            f"{axis_sizes(layout)}. {reason}. Correct the policy, or choose a layout that does not split that part."
        )

    def _copy(self, seed: int) -> PreTrainedModel:
        model = self._miniature.copy(seed)
        norms = {path: module for path, module in model.named_modules() if isinstance(module, BATCH_NORMS)}
        layers = find_structure(model, self._policy).layers if norms and self._layout.pp > 1 else None
        for path, norm in norms.items():  # Only those train here that surely may in the real model.
            if self._layout.microbatches != 1 or (layers and not any(is_within(path, layer) for layer in layers)):
                norm.eval()
        return model

    def _stock(self, seed: int) -> PreTrainedModel:
        model = self._copy(seed)
        torch.manual_seed(seed)
        return with_rules(model, self._policy)

    def _sharded(self, seed: int, layout: Layout, mesh: Mesh) -> Executor:
        model = self._copy(seed)
        torch.manual_seed(seed)
        rewritten = rewrite(model, self._policy, layout, self._options, mesh, None, alone=False)
        remove_randomness(model)
        rewritten.layerdrop.clear()
        return Executor(rewritten, allocate=False)

    def _require_that_it_runs(self) -> None:
        """Each rank tries its share alone first: an error in a real step would leave the others waiting."""
        layout = self._layout
        failure = None
        if layout.pp > 1:
            stages = dataclasses.replace(layout, tp=1, dp=1, cp=1, ep=1, replicas=1, sequence_parallel=False)
            switch = {loss.router.switch: False for loss in self._policy.losses if loss.router}
            failure = rehearse(self._stock(0), self._policy, [trial.batch | switch for trial in self._trials], stages)
        if layout.tp > 1 and failure is None:
            alone = Layout(tp=layout.tp, sequence_parallel=layout.sequence_parallel)
            executor = self._sharded(0, alone, offline_mesh(alone, self._mesh.tp.rank, self._mesh.device))
            with _calls_in(executor.rewritten.model) as (running, _):
                try:
                    for trial in self._trials:
                        trial.step(executor)
                except Exception as error:
                    failure = f"{(running and running[-1]) or 'the step'} fails: {type(error).__name__}: {error}"
        if failure := next(filter(None, self._mesh.world.all_gather_object(failure)), None):
            raise self._refusal(f"It cannot run: {failure.rstrip('.')}")

    def _compare(self, seed: int) -> Mismatch:
        stock = self._stock(seed).to(self._mesh.device)
        executor = self._sharded(seed, self._layout, self._mesh)
        former = self._miniature.former
        found = []
        for trial in self._trials:
            expected = trial.stock_step(stock)
            try:
                loss = trial.step(executor)
            except ShardwrightError:
                raise
            except Exception as error:
                raise self._refusal(f"The step fails: {type(error).__name__}: {error}") from error
            errors = gradient_errors(executor.shards, {name: p.grad for name, p in stock.named_parameters()})
            found += [Mismatch(error, f"the gradient of {moved(name, former)}") for name, error in errors.items()]
            found.append(Mismatch(relative_error(loss, expected), "the loss"))
        if self._layout.pp > 1:  # Calls take another route than steps.
            inputs = batches.on_device(self._miniature.inputs[-1], self._mesh.device)
            ours = executor.call(executor.rewritten.model, (), inputs | no_cache(stock), search=False)
            found.append(
                Mismatch(relative_error(first_output(ours), first_output(run(stock, inputs))), "a call's result")
            )
        return max(self._mesh.world.all_gather_object(max(found)))

    def _first_module_that_differs(self) -> str | None:
        """Every rank runs two rows, and compares the results that it has whole, in the stock model's order."""
        stock = self._stock(0).to(self._mesh.device)
        executor = self._sharded(0, self._layout, self._mesh)
        trial = self._trials[-1]
        row = batches.on_device(take(trial.batch, 0, 2), self._mesh.device)
        with _calls_in(stock) as (_, expected), torch.no_grad():
            run(stock, row)
        with _calls_in(executor.rewritten.model) as (_, found):
            executor.evaluate(row, trial.loss_fn)
        design = executor.rewritten.design
        held = {placement.name for placement in executor.shards.held}
        places = []
        for place, (path, theirs) in enumerate(expected.items()):
            ours = found.get(path)
            parameters = [p for p in design.placements if is_within(p.name, path)]
            own = parameters and all(placement.name in held for placement in parameters)
            if own and ours is not None and ours.shape == theirs.shape and not is_close(ours, theirs, CHECK_TOLERANCE):
                places.append(place)
        first = min((place for each in self._mesh.world.all_gather_object(places) for place in each), default=None)
        return None if first is None else moved(list(expected)[first], self._miniature.former) or self._name


@contextlib.contextmanager
def _calls_in(model: nn.Module) -> Iterator[tuple[list[str], dict[str, Tensor]]]:
    """The modules that are running, and the first tensor that each has returned, unless that is a stand-in's blank."""
    running: list[str] = []
    results: dict[str, Tensor] = {}

    def leave(path: str, module: nn.Module, args: object, output: object) -> None:
        running.pop()
        first = next(iter(tensors_in(output)), None)
        if first is not None and first.is_floating_point() and not first.isnan().all():
            results.setdefault(path, first.detach().clone())

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: running.append(path)))
            hooks.enter_context(module.register_forward_hook(partial(leave, path)))
        yield running, results
