"""Stand-ins for modules that do not run here. They return NaN of the right shapes, so that a leak cannot hide."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from shardwright.layers.calls import hidden_input, without_cache
from shardwright.trees import map_tensors


class Ghosts:
    """Finds the shapes by running `twin`, a copy of the model on the meta device with this rank's share of heads."""

    def __init__(self, twin: nn.Module, device: torch.device) -> None:
        self._twin, self._device = twin.eval(), device
        self._plain: set[str] = set()  # Layers seen to return nothing but hidden states.

    def unit(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """What the module at `path` would return."""
        args, kwargs = map_tensors(_to_meta, without_cache(args, kwargs))
        with torch.no_grad():
            return map_tensors(self._blank, self._twin.get_submodule(path)(*args, **kwargs))

    def layer(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """What the layer at `path` would return."""
        if path in self._plain:
            return self._blank(hidden_input(args, kwargs))
        output = self.unit(path, *args, **kwargs)
        if isinstance(output, Tensor):
            self._plain.add(path)
        return output

    def _blank(self, like: Tensor) -> Tensor:
        value = torch.nan if like.is_floating_point() else 0
        return _to_meta(like).new_full((), value, device=self._device).expand(like.shape)


def _to_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")
