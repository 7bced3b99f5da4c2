"""A step whose loss the caller computes, from any number of calls of the model, as a trainer's `compute_loss` does.

Every rank runs all of the caller's code. A pipeline's stages run in turn, as they do for plain calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import OptionError
from shardwright.parallel.comm import failures
from shardwright.parallel.layers.balance import RouterBalance
from shardwright.parallel.step import batches
from shardwright.parallel.step.backward import Backward
from shardwright.parallel.step.caller import CallerParameters
from shardwright.parallel.step.executor import Executor
from shardwright.parallel.step.microbatches import own_digest, require_one_batch
from shardwright.parallel.trees import nodes_behind, tensors_in


class OpenStep:
    """A step whose loss the caller computes inside `running`. All its methods are collective."""

    def __init__(self, executor: Executor, training: bool, filler: bool) -> None:
        self._executor = executor
        self._training = training
        self._filler = filler
        self._state = executor.rewritten.state
        self._caller = CallerParameters(executor.rewritten)
        self._passes = contextlib.ExitStack()
        self._calls = 0
        self._balanced = False
        self._outputs: list[object] = []
        self._nodes_of_parts: list[range] = []  # autograd numbers its nodes as it makes them.

    @contextlib.contextmanager
    def running(self) -> Iterator[OpenStep]:
        """Enclose the calls and `backward`."""
        executor = self._executor
        with contextlib.ExitStack() as stack:
            if self._training:
                stack.enter_context(failures.shared(executor.mesh))
                executor.refuse_stock_checkpointing()
                self._backward = Backward(executor.gradients, self._caller, executor.scale)
                stack.enter_context(self._backward.undone_on_error())
            stack.enter_context(self._passes)
            self._passes.enter_context(executor.running({}, step=self._training))
            self._passes.enter_context(executor.sharding.step(backward=self._training))
            self._state.filler = self._filler
            self._state.chain = torch.zeros((), device=executor.mesh.device, requires_grad=self._training)
            yield self

    def call(
        self, function: Callable[..., Any], inputs: Mapping[str, object], is_part: bool = False
    ) -> tuple[Any, Tensor | None]:
        """`function(**inputs)`, which runs the model, and the routers' loss on the global batch if that is on.

        `is_part` tells that the loss will be computed on more rows than `inputs` have.
        """
        executor = self._executor
        mesh = self._executor.mesh
        balance = self._executor.rewritten.balance
        if mesh.world.size > mesh.dp.size:
            require_one_batch(mesh, mesh.world.all_gather_object(own_digest(mesh, [dict(inputs)])))
        inputs = batches.with_document_positions(batches.fresh(batches.on_device(inputs, mesh.device)))
        executor.note_inputs(inputs)
        self._caller.note_inputs(inputs)
        self._calls += 1
        differentiated = self._training and torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(differentiated))
            if balances := bool(balance and balance.is_on(inputs) and (differentiated or not self._training)):
                assert balance is not None
                self._start_counting(balance)
                stack.enter_context(balance.microbatch(inputs))
            if balance:
                inputs |= {balance.role.switch: False}
            first = torch._C._autograd._get_sequence_nr()
            outputs = executor.around(self._calls, mesh.pp.rank, lambda: function(**inputs))
            if is_part:
                self._nodes_of_parts.append(range(first, torch._C._autograd._get_sequence_nr()))
            router_loss = _Settled.apply(balance, self._state, self._state.chain) if balances else None
        self._outputs.append((outputs, router_loss))
        executor.rewritten.hooks.refuse_reading_across_stages()
        return outputs, router_loss

    def reads_inside_of_a_part(self, loss: Tensor) -> bool:
        """Whether `loss` depends on a call that `is_part` other than through its outputs."""
        nodes = nodes_behind(loss, {tensor.grad_fn for tensor in tensors_in(self._outputs)})
        return any(node._sequence_nr() in made for node in nodes for made in self._nodes_of_parts)

    def _start_counting(self, balance: RouterBalance) -> None:
        if self._balanced and self._training:
            raise OptionError(f"With {balance.role.switch}, a step can differentiate only one call of the model.")
        self._balanced = True
        self._passes.enter_context(balance.step())

    def backward(self, loss: Tensor) -> tuple[Tensor, bool]:
        """Add the gradients of the sum of the data-parallel ranks' `loss`. Returns it, and whether it was finite."""
        mesh = self._executor.mesh
        last = self._executor.rewritten.design.stages.ranks[-1]
        self._caller.note_loss(loss, self._outputs)
        self._outputs.clear()
        loss = loss / mesh.cp.size  # Each has all of it, and a term of its gradient.
        # Each stage has computed the loss. One of them counts, and the others must still pass its gradient back.
        assert self._state.chain is not None
        with self._executor.gradients.overlapping() if mesh.pp.size == 1 else contextlib.nullcontext():
            (loss * (self._backward.weight if mesh.pp.rank == last else 0.0) + self._state.chain).backward()
        self._passes.close()
        total = mesh.pp.broadcast(mesh["loss"].all_reduce(loss.detach().float().clone()), last)
        return total, self._backward.finish(total, 1.0, callers_loss=True)


class _Settled(torch.autograd.Function):
    """The routers' loss. Made after the model has run, it is differentiated before any router is."""

    @staticmethod
    def forward(ctx: Any, balance: RouterBalance, state: Any, anchor: Tensor) -> Tensor:
        ctx.balance = balance
        ctx.mesh = state.mesh
        return balance.settle()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.balance.differentiate(ctx.mesh.pp.all_reduce(ctx.mesh["loss"].all_reduce(gradient.clone())))
        return None, None, None
