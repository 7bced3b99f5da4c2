"""The caller's own parameters: those that a `loss_fn` uses, or that inputs were computed from.

Every rank has its own copy of one, and the backward pass leaves a scaled term in some of them. Each must end with the
gradient that one process would give it, or the copies drift apart.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.errors import DataError
from shardwright.parallel.layers.lockstep import ADVICE
from shardwright.parallel.rewrite.any_module import is_any_module
from shardwright.parallel.step.passes import Rewritten
from shardwright.parallel.trees import leaves_behind, map_tensors, tensors_in


class CallerParameters:
    """The caller's parameters in one step. Their earlier gradients are set aside as they are found."""

    def __init__(self, rewritten: Rewritten) -> None:
        self._rewritten = rewritten
        self._mesh = rewritten.state.mesh
        self.hooks = rewritten.hooks
        self._earlier: dict[Tensor, Tensor | None] = {}
        self._last_call: tuple[object, object] | None = None
        self._data: list[Tensor] = []  # Inputs that ask for a gradient of their own, which differs between ranks.
        self._in_loss: list[Tensor] = []
        self._stand_ins: dict[Tensor, Tensor] = {}

    @property
    def in_inputs(self) -> bool:
        """Whether the model's inputs need a gradient."""
        return len(self._earlier) > len(self._in_loss)

    def note_inputs(self, inputs: object) -> None:
        """Find the parameters that `inputs` were computed from."""
        for tensor in tensors_in(inputs):
            plain = [leaf for leaf in self._note(tensor, ()) if not isinstance(leaf, nn.Parameter)]
            if self._mesh.dp.size > 1 and any(leaf.shape != tensor.shape for leaf in plain):
                raise DataError(
                    "An input was computed from a plain tensor that needs a gradient. If all ranks train that tensor, "
                    "make it an nn.Parameter. If it is this rank's data, give it the input's shape."
                )
            self._data += plain

    def detached(self, batch: object) -> Any:
        """`batch`, cut off from what computed it: that graph can be differentiated once, and not per microbatch."""
        if not torch.is_grad_enabled():
            return batch

        def stand_in(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            self._stand_ins[leaf := tensor.detach().requires_grad_()] = tensor
            return leaf

        if isinstance(batch, list | tuple):
            return [self.detached(each) for each in batch]
        return map_tensors(stand_in, dict(batch)) if isinstance(batch, Mapping) else batch

    def note_detached(self) -> None:
        """Find the parameters that the detached tensors were computed from."""
        self.note_inputs(list(self._stand_ins.values()))

    def backward_through_inputs(self) -> None:
        """After the model's backward passes, carry the inputs' gradients on to what computed them."""
        if self._stand_ins:
            terms = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self._stand_ins]
            torch.autograd.backward(list(self._stand_ins.values()), terms)

    def note_loss(self, loss: object, outputs: object) -> None:
        """Find the parameters that `loss` was computed from, beside the model's `outputs`."""
        self._in_loss += self._note(loss, outputs)

    def call(self, loss_fn: Callable[..., Any], outputs: object, microbatch: object) -> Any:
        """Call `loss_fn`, and find the parameters that it uses."""
        result = loss_fn(outputs, microbatch)
        self.note_loss(result, outputs)
        if self._in_loss and self._mesh.pp.size > 1:
            self._last_call = map_tensors(Tensor.detach, outputs), microbatch
        return result

    def _note(self, results: object, known: object) -> list[Tensor]:
        made = {tensor.grad_fn for tensor in tensors_in(known)} | self.hooks.seen
        if is_any_module(self._rewritten.model):  # No check has seen what its code reads.
            made = set()
        found = [leaf for leaf in leaves_behind(results, made) if leaf not in self._earlier]
        found = [leaf for leaf in found if leaf not in self._stand_ins]
        if is_any_module(self._rewritten.model):
            found = [leaf for leaf in found if not vars(leaf).get("is_watched")]  # FSDP has gathered those.
        own = {p: name for name, p in self._rewritten.model.named_parameters()} if found else {}
        for leaf in found:
            if isinstance(leaf, DTensor):
                raise reads_parameters(own.get(leaf, "a parameter"), self._rewritten.model)
            if leaf not in own:
                self._earlier[leaf] = leaf.grad
                leaf.grad = None
            elif self._mesh.world.size > self._mesh.dp.size // self._mesh.ep.size:
                raise reads_parameters(own[leaf], self._rewritten.model)
        return [leaf for leaf in found if leaf not in own]

    def find_on_earlier_stages(self, loss_fn: Callable[..., object]) -> None:
        """Only the last stage calls `loss_fn`. If that uses any, the others call it too, to find their copies."""
        group = self._mesh.pp
        last = self._rewritten.design.stages.ranks[-1]
        sent = self._last_call and map_tensors(Tensor.cpu, self._last_call)
        if (given := group.broadcast_object(sent, last)) and group.rank != last:
            with torch.enable_grad():
                self.note_loss(loss_fn(*map_tensors(lambda tensor: tensor.to(self._mesh.device), given)), ())

    @torch.no_grad()
    def finish(self, factor: float, always_collective: bool) -> Tensor:
        """Sum the terms, and multiply them by `factor`. Returns the sum of their sizes, to see if all are finite."""
        mesh = self._mesh
        size = torch.zeros((), device=self._mesh.device)
        if not (always_collective or self._earlier):
            return size
        shared = [leaf for leaf in self._earlier if not any(leaf is each for each in self._data)]
        if len(set(mesh.world.all_gather_object(tuple(leaf.shape for leaf in shared)))) > 1:
            raise DataError("The loss uses parameters of its own on some ranks that it does not use on others.")
        for leaf in self._earlier:
            total = mesh.pp.all_reduce((torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).to(mesh.device))
            total = mesh["loss" if any(leaf is each for each in shared) else "cp"].all_reduce(total)
            leaf.grad = (total * factor).to(leaf.device)
            size += total.abs().sum()
        return mesh["loss"].all_reduce(size) if self._earlier else size

    def keep(self, new: bool, earlier: bool) -> None:
        """End the step, with this step's gradients, the earlier ones, both or neither."""
        for leaf, before in self._earlier.items():
            kept = [each for each, wanted in ((leaf.grad, new), (before, earlier)) if wanted and each is not None]
            leaf.grad = sum(kept[1:], kept[0]) if kept else None


def reads_parameters(name: str, model: nn.Module) -> DataError:
    """The refusal of a loss that uses the model's parameter `name`."""
    if is_any_module(model):
        return DataError(
            f"The module or its loss reads {name} outside the call of its layer, where it is sharded. {ADVICE}"
        )
    return DataError(
        f"The loss reads {name} itself, and ranks may hold only parts of it. Compute the loss from the model's "
        "outputs, and leave weight decay to the optimiser."
    )
