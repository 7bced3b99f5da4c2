"""From a model's name, its folder or a live model to what a `Runtime` is built from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwright.engine.runtime import weights
from shardwright.engine.runtime.files import ModelFiles
from shardwright.engine.runtime.manifest import MANIFEST, Export
from shardwright.engine.runtime.options import RuntimeOptions
from shardwright.engine.runtime.placement import settle
from shardwright.engine.runtime.shape import Part, Shape
from shardwright.errors import ModelError
from shardwright.kernels.weight import Weight


@dataclasses.dataclass(frozen=True)
class Source:
    """A model whose weights are yet to be read. `read` can hold a whole checkpoint, so drop this once it is used.

    Attributes:
        options: The options in force, with none left open.
        files: Where its configs and tokenizer are. None for a live model.
        batch_size: The number of windows that an export was made for, else None.
    """

    shape: Shape
    read: Callable[[Part], Weight]
    options: RuntimeOptions
    files: ModelFiles | None = None
    batch_size: int | None = None

    @property
    def folder(self) -> Path | None:
        """The folder that was named or fetched. None for a live model."""
        return self.files and self.files.folder


def open_saved(source: str | Path, options: RuntimeOptions) -> Source:
    """Open a hub name, a `save_pretrained` folder or an export, without importing `transformers`."""
    settled = settle(options)  # A mistake is refused before anything is fetched.
    folder, _ = weights.find_folder(source)
    if (folder / MANIFEST).exists():
        export = Export(folder)
        return Source(export.shape, export.weight, export.settle(options), ModelFiles(folder), export.batch_size)
    shape = Shape.from_config(weights.read_config(folder), str(source))
    read = weights.checkpoint_reader(folder)
    shape = dataclasses.replace(shape, tied=weights.is_tied(read))
    return Source(shape, lambda part: weights.convert(part, read, settled, str(source)), settled, ModelFiles(folder))


def open_live(model: Any, options: RuntimeOptions) -> Source:
    """Open a live `WhisperForConditionalGeneration`, which is left as it is."""
    source = type(model).__name__
    if not hasattr(model, "state_dict") or not hasattr(model, "config"):
        raise ModelError(f"The engine needs a WhisperForConditionalGeneration, not a {source}.")
    settled = settle(options)
    shape = Shape.from_config(model.config.to_dict(), source)
    read = weights.model_reader(model)
    shape = dataclasses.replace(shape, tied=weights.is_tied(read))
    return Source(shape, lambda part: weights.convert(part, read, settled, source), settled)
