"""One step of a sharded model beside the stock model's, with nothing gathered: each rank judges its own parts."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.common.ranges import even_ranges
from shardwright.parallel.checkpoint.shards import Shards, local
from shardwright.parallel.miniature.comparison import scales_of, stock_loss
from shardwright.parallel.miniature.dummy_inputs import made_up_loss, run, take, with_labels
from shardwright.parallel.miniature.miniature import remove_randomness
from shardwright.parallel.policy import Loss, Policy
from shardwright.parallel.rewrite.editor import Editor, parameter_paths, set_by_path
from shardwright.parallel.rewrite.rules import apply_rules, converted_parameter
from shardwright.parallel.step import batches
from shardwright.parallel.step.executor import Executor
from shardwright.parallel.step.objective import LossFunction
from shardwright.parallel.trees import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FP16_TRIES = 24  # The loss scale starts high, and halves until a step fits.


@dataclass(frozen=True)
class Trial:
    """A made-up global batch, with a made-up loss if the model has none that its policy describes."""

    batch: Batch
    loss_fn: LossFunction | None

    @classmethod
    def of(cls, stock: PreTrainedModel, inputs: Batch, loss: Loss | None) -> Trial:
        """Make a trial with labels for `loss`. The routers' term is on, as it may be in any later batch."""
        labelled = with_labels(stock, inputs, loss) if loss else None
        if loss is None or labelled is None:
            return cls(inputs, made_up_loss)
        return cls(labelled | ({loss.router.switch: True} if loss.router else {}), None)

    def stock_step(self, stock: PreTrainedModel) -> Tensor:
        """The stock model's loss. Its gradients are left in it."""
        batch = batches.on_device(self.batch, stock.device)
        outputs = run(stock, batch)
        loss = torch.div(*self.loss_fn(outputs, batch)) if self.loss_fn else stock_loss(outputs)
        stock.zero_grad()
        loss.backward()
        return loss.detach()

    def step(self, executor: Executor) -> Tensor:
        """Run a sharded model's step, where each data-parallel rank takes its rows. Collective."""
        own = even_ranges(batches.count_rows(self.batch), executor.mesh.dp.size)[executor.mesh.dp.rank]
        executor.gradients.clear()
        for _ in range(_FP16_TRIES if executor.scale else 1):
            loss, finite = executor.train(take(self.batch, own.start, own.stop), self.loss_fn)
            if finite:
                break
        return loss


def gradient_errors(shards: Shards, expected: Mapping[str, Tensor | None]) -> dict[str, float]:
    """The relative L2 error of each gradient, the worst first. Every replica counts. Collective."""
    squares: dict[tuple[str, object], float] = {}
    for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
        theirs = expected[placement.name]
        for box in shards.boxes(placement):
            if parameter.grad is None or theirs is None:
                squares[placement.name, box] = 0.0 if parameter.grad is theirs else math.inf
            else:
                difference = local(parameter.grad)[box.local].double() - theirs[box.whole].to(parameter.device)
                squares[placement.name, box] = float(difference.square().sum().nan_to_num(math.inf, math.inf))
    worst: dict[tuple[str, object], float] = {}
    for own in shards.mesh.world.all_gather_object(squares):
        worst.update({key: max(square, worst.get(key, 0.0)) for key, square in own.items()})
    totals = dict.fromkeys(expected, 0.0)
    scales = scales_of(expected)
    for (name, _), square in worst.items():
        totals[name] += square
    errors = {name: math.sqrt(total) / scales.get(name, 1.0) for name, total in totals.items()}
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def with_rules(stock: PreTrainedModel, policy: Policy) -> PreTrainedModel:
    """The oracle has the policy's rules too, as they are meant to change the numbers."""
    pending = apply_rules(stock, policy.rules, Editor())
    aliases = {paths[0]: paths for paths in parameter_paths(stock).values()}
    for name, rules in pending.items():
        converted = converted_parameter(stock.get_parameter(name), name, rules)
        for path in aliases[name]:
            set_by_path(stock, path, converted)
    return remove_randomness(stock)


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """TF32 is good to three digits only, and convolutions on a GPU use it by default."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    # torch has older switches too. Reading one fails while it differs from the newer ones, and setting it sets both.
    with contextlib.ExitStack() as stack:
        for switch, precision in zip(switches, before, strict=True):
            stack.callback(setattr, switch, "fp32_precision", precision)
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in switches:
            if switch.fp32_precision not in ("ieee", "none"):
                switch.fp32_precision = "ieee"
        yield
