"""Stand-ins for modules that do not run here. They return NaN of the right shapes, so that a leak cannot hide."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from shardwright.parallel.layers.calls import Forward, hidden_input, without_cache
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.rewrite.structure import ModelStructure
from shardwright.parallel.trees import map_tensors


class MetaStubs:
    """Stand-ins that get their shapes from `twin`, a copy on the meta device with this rank's share of heads."""

    def __init__(self, twin: nn.Module, structure: ModelStructure, device: torch.device) -> None:
        self._twin = twin.eval()
        self._device = device
        # Layers known to return nothing but hidden states, shaped as they came.
        self._plain = {stack.layer_path(i) for stack in structure.stacks if stack.role.plain for i in stack.indices}
        for mixture in structure.mixtures:  # Which tokens an expert gets depends on values.
            Editor().wrap(twin.get_submodule(mixture.path), _like_input)

    def unit(self, path: str, /, *args: object, **kwargs: object) -> object:
        """What the module at `path` would return. The model may write to it."""
        return map_tensors(lambda like: self._blank(like).clone(), self._run(path, args, kwargs))

    def layer(self, path: str, /, *args: object, **kwargs: object) -> object:
        """What the layer at `path` would return."""
        hidden = hidden_input(args, kwargs)
        if path in self._plain:
            return self._blank(hidden)
        output = self._run(path, args, kwargs)
        if isinstance(output, Tensor) and output.shape == hidden.shape:
            self._plain.add(path)
        return map_tensors(self._blank, output)

    def _run(self, path: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        args, kwargs = map_tensors(_to_meta, without_cache(args, kwargs))
        with torch.no_grad():
            return self._twin.get_submodule(path)(*args, **kwargs)

    def _blank(self, like: Tensor) -> Tensor:
        value = torch.nan if like.is_floating_point() else 0
        return _to_meta(like).new_full((), value, device=self._device).expand(like.shape)


def _like_input(_: Forward, /, *args: object, **kwargs: object) -> Tensor:
    return torch.empty_like(hidden_input(args, kwargs))


def _to_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")
