"""A model that a trainer only calls, and that stays whole on every rank, as its code may do anything with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.hf_trainer.sharing import Sharing
from shardwright.parallel.hf_trainer.split_call import Splitter
from shardwright.parallel.layers.calls import Forward, argument_names, no_cache
from shardwright.parallel.rewrite.editor import Editor
from shardwright.parallel.step.executor import HALF_TYPES
from shardwright.parallel.trees import map_tensors

if TYPE_CHECKING:
    from shardwright.parallel.trees import Batch


class Teacher:
    """This wrapper places `model` and casts its products, as accelerate would, and shares out its calls under dp."""

    def __init__(self, model: torch.nn.Module, mesh: Mesh, sharing: Sharing, precision: str, editor: Editor) -> None:
        self._model: Any = model.to(mesh.device)
        self._device = mesh.device
        self._sharing = sharing
        self._dtype = HALF_TYPES.get(precision)
        self._splitter = Splitter(model, mesh, sharing) if isinstance(model, PreTrainedModel) else None
        editor.wrap(model, self._forward, argument_names(model))

    def _forward(self, names: list[str], forward: Forward, /, *args: object, **kwargs: object) -> object:
        self._sharing.begin_call()
        if self._splitter is None or not self._sharing.splits_calls or kwargs.get("use_cache"):
            return self._cast(forward, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs: Batch = {name: value for name, value in given.items() if value is not None}
        inputs = no_cache(self._model) | inputs
        return self._splitter.call(lambda part, cut: (self._cast(forward, **part), None), inputs)

    def _cast(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        if self._dtype is None:
            return forward(*args, **kwargs)
        with torch.autocast(self._device.type, self._dtype):
            outputs = forward(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, outputs)
