"""The routers' load-balancing loss on the whole global batch.

It is a product of two means over all tokens of all layers, so parts of a batch do not add up to it. But one factor,
how often each expert is chosen, has no gradient. Once that has been counted everywhere, each router can add its own
term of the gradient in its backward pass, on whichever rank and stage it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.errors import DataError
from shardwright.parallel.comm.collectives import own_positions
from shardwright.parallel.layers.calls import Forward, argument_names
from shardwright.parallel.layers.state import RunState
from shardwright.parallel.policy import RouterLoss
from shardwright.parallel.trees import tensors_in, with_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def setting(model: PreTrainedModel, name: str) -> Any:
    """An attribute of the model, or else a field of its config or its language model's. None if there is none."""
    owners = (model, model.config, model.config.get_text_config())
    return next((value for owner in owners if (value := getattr(owner, name, None)) is not None), None)


class RouterBalance:
    """The load-balancing loss of one model's routers. The model's own form of this loss is switched off meanwhile."""

    def __init__(self, model: PreTrainedModel, role: RouterLoss, state: RunState) -> None:
        self._model = model
        self.role = role
        self._state = state
        self._active = False
        self._counting = False
        self._mask: Tensor | None = None
        self._sums: list[Tensor] = []
        self.logits: dict[int, Tensor] | None = None  # Each router's, in a plain call.
        self.slope: Tensor | None = None  # What is differentiated, by each expert's summed probability.

    @property
    def weight(self) -> float:
        """The factor of the routers' loss in the model's loss."""
        return setting(self._model, self.role.weight)

    def is_on(self, inputs: Mapping[str, object]) -> bool:
        """Whether the model would compute this loss for `inputs`."""
        asked = inputs.get(self.role.switch)
        return bool(setting(self._model, self.role.switch) if asked is None else asked)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Enclose all the passes of one step."""
        self._active = True
        self._sums = []
        self.slope = None
        try:
            yield
        finally:
            self._active = False
            self._mask = None
            self.logits = None

    @contextlib.contextmanager
    def microbatch(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Enclose a forward pass. A layer that is recomputed runs outside it, and is not counted twice."""
        mask = inputs.get("attention_mask")
        state = self._state
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise DataError("The routers' loss needs an attention_mask of [rows, positions], or none.")
        if mask is None:
            given = next(inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None)
            mask = torch.ones(given.shape[:2], device=given.device)
        mask = own_positions(mask, state.mesh.cp) if state.by_context else mask
        mask = own_positions(mask, state.mesh.tp) if state.by_position else mask
        self._mask = mask.flatten().float() * (not state.filler)
        self._counting = self.slope is None
        try:
            yield
        finally:
            self._counting = False

    @torch.compiler.disable
    def watch(self, index: int, forward: Forward, /, *args: object, **kwargs: object) -> object:
        """Wrap a router."""
        output = forward(*args, **kwargs)
        if not self._active:
            return output
        logits = output[self.role.output] if isinstance(output, tuple) else output
        if self.logits is not None:
            self.logits[index] = logits
        if self._counting:
            self._count(logits.detach().flatten(0, -2))
        if not logits.requires_grad:
            return output
        tensors = tensors_in(output)
        passed = iter(_AddGradient.apply(self, self._mask, logits, *(t for t in tensors if t.requires_grad)))
        return with_tensors(output, (next(passed) if t.requires_grad else t for t in tensors))

    def _count(self, logits: Tensor) -> None:
        assert self._mask is not None
        chances = logits.softmax(-1)
        mask = self._mask[:, None]
        chosen = chances.topk(setting(self._model, self.role.top_k)).indices
        picks = torch.zeros_like(chances, dtype=torch.float32).scatter_(1, chosen, 1.0)
        self._sums.append(torch.stack([(each * mask).sum(0) for each in (picks, chances, torch.ones_like(picks))]))

    def settle(self, axis: str = "world") -> Tensor:
        """The routers' loss over all that the ranks along `axis` have counted. Collective."""
        state = self._state
        mesh = self._state.mesh
        own = torch.stack(self._sums).double().sum(0).cpu() if self._sums else None
        counted = [each for each in mesh[axis].all_gather_object(own) if each is not None]
        copies = (1 if state.by_position else mesh.tp.size) * (1 if state.by_context else mesh.cp.size)
        picks, chances, tokens = torch.stack(counted).sum(0) / (copies if axis == "world" else 1)
        slope = len(picks) * picks / tokens.clamp(min=1).square()
        self._unit_slope = slope.to(mesh.device, torch.float32)
        self.differentiate(0.0)
        return (slope @ chances).to(mesh.device, torch.float32)

    def differentiate(self, factor: float | Tensor) -> None:
        """Make backward passes from now on add this loss's gradient, times `factor`."""
        self.slope = self._unit_slope * factor

    def call_across_stages(self, model: Forward, /, *args: object, **inputs: object) -> object:
        """A plain call under a pipeline, where the model would see only this stage's routers."""
        named = dict(zip(argument_names(self._model), args, strict=False)) | inputs
        with self.step(), self.microbatch(named):
            self.logits = {}
            outputs = model(*args, **{**inputs, self.role.switch: False, "return_dict": True})
            own = {index: each.cpu() for index, each in self.logits.items()}
            loss = self.settle("pp")
        found = {index: each for part in self._state.mesh.pp.all_gather_object(own) for index, each in part.items()}
        fields = {"aux_loss": loss, "router_logits": tuple(found[index].to(loss.device) for index in sorted(found))}
        if outputs.get("loss") is not None:
            fields["loss"] = outputs["loss"] + self.weight * loss
        return type(outputs)(**{**outputs, **fields})


class _AddGradient(torch.autograd.Function):
    """A router's results pass through this. Whichever is used, the logits get the routers' loss's gradient."""

    @staticmethod
    def forward(ctx: Any, balance: RouterBalance, mask: Tensor, logits: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.balance = balance
        ctx.mask = mask
        ctx.save_for_backward(logits)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (logits,) = ctx.saved_tensors
        slope = ctx.balance.slope
        chances = logits.flatten(0, -2).float().softmax(-1)
        gradient = ctx.mask[:, None] * chances * (slope - (chances * slope).sum(-1, keepdim=True))
        return None, None, gradient.view(logits.shape).to(logits.dtype), *gradients
