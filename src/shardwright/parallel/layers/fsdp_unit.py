"""An FSDP unit: the module that FSDP wraps, whose parameters are gathered together."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from shardwright.parallel.layers.calls import Forward
from shardwright.parallel.trees import tensors_in


class FsdpUnit(nn.Module):
    """A unit stands outside the model and owns some of its modules.

    FSDP changes the class of what it wraps and hooks every call. Through a unit the model's modules stay as they
    are, and a layer that the running stage passes over is not gathered.

    FSDP sums the gradients that a rank has, so all ranks must have the same ones. The parameters that it is told to
    `watch` get zeros if a rank's rows do not use them, and `used` names those that were.
    """

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)
        self.gathered = False  # The caller has gathered the parameters, and FSDP is to stay out.
        self.used: set[str] = set()
        self._watched: dict[str, tuple[nn.Module, str]] = {}

    def watch(self, model: nn.Module, paths: Iterable[str]) -> None:
        """Name the parameters that only some rows may use."""
        self._watched = {path: (model.get_submodule(path.rpartition(".")[0]), path.split(".")[-1]) for path in paths}

    def forward(self, function: Forward, /, *args: object, **kwargs: object) -> object:
        output = function(*args, **kwargs)
        if self._watched and torch.is_grad_enabled():
            self._fill_in_backward(output)
        return output

    def run(self, function: Forward, /, *args: object, **kwargs: object) -> object:
        """Call `function` with the held parameters whole."""
        return function(*args, **kwargs) if self.gathered else self(function, *args, **kwargs)

    def _fill_in_backward(self, output: object) -> None:
        whole = {path: p for path, place in self._watched.items() if (p := getattr(*place)).requires_grad}
        for path, parameter in whole.items():
            if not vars(parameter).get("is_watched"):
                parameter.is_watched = True
                parameter.register_post_accumulate_grad_hook(partial(self._note, path))
        for tensor in (tensor for tensor in tensors_in(output) if tensor.requires_grad):
            tensor.register_hook(partial(_fill, list(whole.values())))

    def _note(self, path: str, _: Tensor) -> None:
        self.used.add(path)


def _fill(parameters: list[Tensor], _: Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = parameter.new_zeros(parameter.shape)
