"""Opening a model, by its name, its folder or as a live object, for a `Runtime` to read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.errors import ModelError, OptionError
from shardwright.speech.devices import settle
from shardwright.speech.kernels.weight import Weight
from shardwright.speech.options import RuntimeOptions
from shardwright.speech.whisper.model import weights
from shardwright.speech.whisper.model.conversion import ConvertedFiles, ConvertedWeights
from shardwright.speech.whisper.model.export_reader import Export
from shardwright.speech.whisper.model.lora import Adapter, MergedWeights
from shardwright.speech.whisper.model.shape import Shape, WeightSpec
from shardwright.store import hub
from shardwright.store.model_folder import (
    ADAPTER_CONFIG,
    CHECKPOINT_FILES,
    CONFIG,
    MANIFEST,
    ModelFiles,
    checkpoint_tensors,
    first_with,
    is_conversion,
    is_training_checkpoint,
    require_checkpoint,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclasses.dataclass(frozen=True)
class Source:
    """A model whose weights are yet to be read. `read` can hold a whole checkpoint, so drop this once it is used.

    Attributes:
        options: The options in force, with none left open.
        files: Where its configs and tokenizer are. None for a live model.
        batch_size: The number of windows that an export was made for, else None.
    """

    shape: Shape
    read: Callable[[WeightSpec], Weight]
    options: RuntimeOptions
    files: ModelFiles | None = None
    batch_size: int | None = None

    @property
    def folder(self) -> Path | None:
        """The folder that was named or fetched. None for a live model."""
        return None if self.files is None else self.files.folder


def open_saved(source: str | Path, options: RuntimeOptions) -> Source:
    """Open a model, a checkpoint, an adapter, an export or a conversion, by hub name or folder."""
    settled = settle(options)  # A mistake is refused before anything is fetched.
    folder = hub.find_folder(source, options.revision, options.subfolder)
    name = f"{source}/{options.subfolder}" if options.subfolder else str(source)
    if (folder / MANIFEST).exists():
        export = Export(folder)
        settled = export.settle(options)
        export.verify()
        return Source(export.shape, export.weight, settled, ModelFiles(folder), export.batch_size)
    if is_conversion(folder) and not (folder / ADAPTER_CONFIG).exists():
        converted = ConvertedWeights(folder)
        described = ConvertedFiles.of(folder, converted)
        return _converting(Shape.from_config(described.config(), name), converted, settled, name, described)
    if is_training_checkpoint(folder):
        # This import is late, as it brings in torch's distributed package.
        from shardwright.speech.whisper.model.checkpoints import open_checkpoint

        tensors, files = open_checkpoint(folder, name)
        return _converting(Shape.from_config(files.config(), name), tensors, settled, name, files)
    if (folder / ADAPTER_CONFIG).exists():
        # As in transformers, a folder's adapter adapts the model beside it. On the hub, that model is often the result
        # of merging it, so there it adapts the one that it names.
        is_local = hub.is_local(source) and not folder.parent.parent.name.startswith("models--")
        beside = is_local and (folder / CONFIG).exists() and first_with([folder], CHECKPOINT_FILES) is not None
        return _open_adapter(folder, name, settled, beside)
    require_checkpoint(folder, name)
    files = ModelFiles(folder)
    shape = Shape.from_config(files.config(), name)
    return _converting(shape, checkpoint_tensors(folder), settled, name, files)


def open_live(model: PreTrainedModel, options: RuntimeOptions) -> Source:
    """Open a live `WhisperForConditionalGeneration`, which is left as it is."""
    name = type(model).__name__
    if not hasattr(model, "state_dict") or not hasattr(model, "config"):
        raise ModelError(f"The engine needs a WhisperForConditionalGeneration, not a {name}.")
    if options.revision or options.subfolder:
        raise OptionError("revision and subfolder say where to find a model, and this one is loaded. Leave them out.")
    settled = settle(options)
    return _converting(Shape.from_config(model.config.to_dict(), name), weights.model_tensors(model), settled, name)


def _open_adapter(folder: Path, name: str, options: RuntimeOptions, beside: bool) -> Source:
    adapter = Adapter(folder, name, name if beside else None)
    try:
        base = folder if beside else hub.find_folder(adapter.base, adapter.revision)
        require_checkpoint(base, adapter.base)
    except (ModelError, OptionError) as error:
        raise ModelError(
            f"The adapter {name} needs its base model, which base_model_name_or_path in {ADAPTER_CONFIG} names. {error}"
        ) from error
    files = ModelFiles(folder, base)
    shape = Shape.from_config(files.config(), adapter.base)
    tensors = MergedWeights(checkpoint_tensors(base), adapter)
    if (tokens := tensors.vocab_size()) not in (None, shape.vocab_size):
        files = dataclasses.replace(files, vocab_size=tokens)
        shape = Shape.from_config(files.config(), adapter.base)
    return _converting(shape, tensors, options, f"{adapter.base} with the adapter {name}", files)


def _converting(
    shape: Shape, tensors: weights.Tensors, options: RuntimeOptions, name: str, files: ModelFiles | None = None
) -> Source:
    weights.refuse_unused_layers(tensors, shape, name)
    shape = dataclasses.replace(shape, tied=weights.is_tied(tensors))
    return Source(shape, lambda part: weights.convert(part, tensors, options, name), options, files)
