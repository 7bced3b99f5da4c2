"""A loaded Whisper model, ready to encode and decode."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.engine.runtime import weights
from shardwright.engine.runtime.decoding import Decoding
from shardwright.engine.runtime.graphs import bucket_size
from shardwright.engine.runtime.manifest import MANIFEST, Export
from shardwright.engine.runtime.network import Decoder, Encoder
from shardwright.engine.runtime.options import RuntimeOptions
from shardwright.engine.runtime.placement import choose_kernels, settle
from shardwright.engine.runtime.ranks import Ranks
from shardwright.engine.runtime.shape import Part, Shape, parts
from shardwright.engine.runtime.workspace import Workspace
from shardwright.errors import DataError, ModelError
from shardwright.kernels.inference import Kernels
from shardwright.kernels.weight import Weight

logger = logging.getLogger(__name__)


class Runtime:
    """Whisper's weights on their devices, with the kernels that run them.

    Attributes:
        shape: The model's sizes.
        options: The options in force, with none left open.
        device: The decoder's device, where the encoder's output and all logits are.
        encoder_device: Where features are best computed.
        folder: Where the model's `config.json`, `generation_config.json`, `preprocessor_config.json` and tokenizer
            files are. None for a live model.
        batch_size: The number of windows that an export was made for, else None.
    """

    def __init__(
        self, shape: Shape, read: Callable[[Part], Weight], options: RuntimeOptions, library: Path | None = None
    ) -> None:
        assert isinstance(options.device, torch.device) and isinstance(options.encoder_device, torch.device)
        self.shape, self.options = shape, options
        self.device, self.encoder_device = options.device, options.encoder_device
        self.folder: Path | None = None
        self.batch_size: int | None = None
        self.ranks = Ranks.join(options.tp or 1, self.device)
        kernels = {device: choose_kernels(options, device, library) for device in {self.encoder_device, self.device}}
        held: dict[str, dict[str, Any]] = {"encoder": {}, "decoder": {}}
        for part in parts(shape):
            side, name = part.name.split(".", 1)
            device = self.encoder_device if part.in_encoder else self.device
            held[side][name] = self._place(part, read(part), kernels[device], device)
        self.encoder = Encoder(
            shape, held["encoder"], kernels[self.encoder_device], self.ranks, options.attention_slice
        )
        self.decoder = Decoder(shape, held["decoder"], kernels[self.device], self.ranks, options.vocabulary_slice)
        self._idle: list[Workspace] = []
        self._graphed = options.cuda_graphs and self.device.type == "cuda"
        if self._graphed and self.ranks.size > 1:
            self._graphed = False
            logger.info("CUDA graphs are off under tensor parallelism.")

    def _place(self, part: Part, weight: Weight, kernels: Kernels, device: torch.device) -> Any:
        group_size = weights.group_size_of(part, self.options)
        weight = self.ranks.cut(part, weight, group_size).map(lambda tensor: tensor.to(device))
        if not part.is_matrix:
            return weight.to(kernels.activations)
        return kernels.prepare(weight.to(kernels.dtype, kernels.activations), part.per_token)

    @classmethod
    def load(cls, source: str | Path, options: RuntimeOptions | None = None) -> Runtime:
        """Load a hub name, a `save_pretrained` folder or an export, without importing `transformers`."""
        options = options or RuntimeOptions()
        settled = settle(options)  # A mistake is refused before anything is fetched.
        folder, from_hub = weights.find_folder(source)
        if (folder / MANIFEST).exists():
            export = Export(folder)
            settled = export.settle(options)
            runtime = cls(export.shape, export.weight, settled, export.library(settled, from_hub))
            runtime.batch_size = export.batch_size
        else:
            shape = Shape.from_config(weights.read_config(folder), str(source))
            read = weights.checkpoint_reader(folder)
            shape = dataclasses.replace(shape, tied=weights.is_tied(read))
            runtime = cls(shape, lambda part: weights.convert(part, read, settled, str(source)), settled)
        runtime.folder = folder
        return runtime

    @classmethod
    def from_model(cls, model: Any, options: RuntimeOptions | None = None) -> Runtime:
        """Copy the weights of a live `WhisperForConditionalGeneration`, which is left as it is."""
        source = type(model).__name__
        if not hasattr(model, "state_dict") or not hasattr(model, "config"):
            raise ModelError(f"The engine needs a WhisperForConditionalGeneration, not a {source}.")
        settled = settle(options or RuntimeOptions())
        shape, read = Shape.from_config(model.config.to_dict(), source), weights.model_reader(model)
        shape = dataclasses.replace(shape, tied=weights.is_tied(read))
        return cls(shape, lambda part: weights.convert(part, read, settled, source), settled)

    @torch.inference_mode()
    def encode(self, features: Tensor) -> Tensor:
        """Log-mel `[windows, mel_bins, frames]`, on any device, to `[windows, audio_positions, width]`."""
        size = (self.shape.mel_bins, 2 * self.shape.audio_positions)
        if features.dim() != 3 or features.shape[1:] != size or not len(features):
            raise DataError(
                f"Features must have the shape [windows, {size[0]}, {size[1]}], not {list(features.shape)}."
            )
        features = features.to(self.encoder_device, non_blocking=self.encoder_device.type == "cuda")
        # On a CPU one window already fills the cores, and its activations stay in cache.
        batches = features.split(1 if self.encoder_device.type == "cpu" else self.batch_size or len(features))
        encoded = [self.encoder(batch).to(self.device, self.decoder.kernels.activations) for batch in batches]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded)

    @torch.inference_mode()
    def start(self, encoded: Tensor) -> Decoding:
        """Fill the cross cache from `encode`'s result. The buffers are used again once the `Decoding` is dropped."""
        size = (self.shape.audio_positions, self.shape.width)
        if encoded.dim() != 3 or encoded.shape[1:] != size or not len(encoded):
            raise DataError(f"The encoder's output must be [windows, {size[0]}, {size[1]}], not {list(encoded.shape)}.")
        bucket = bucket_size(len(encoded)) if self._graphed else len(encoded)
        space = self._reuse(bucket) or Workspace(self.decoder, self.device, bucket, self._graphed)
        decoding = Decoding(space, encoded.to(self.device, self.decoder.kernels.activations), bucket)
        weakref.finalize(decoding, self._idle.append, space)
        return decoding

    def _reuse(self, windows: int) -> Workspace | None:
        """Take the idle buffers that hold `windows`. Smaller ones met on the way are freed."""
        with contextlib.suppress(IndexError):
            while True:
                if (space := self._idle.pop()).windows >= windows:
                    return space
        return None
