"""A loaded Whisper model, ready to encode and decode."""

from __future__ import annotations

import contextlib
import logging
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.engine.runtime import weights
from shardwright.engine.runtime.decoding import Decoding
from shardwright.engine.runtime.graphs import bucket_size
from shardwright.engine.runtime.loading import Source, open_live, open_saved
from shardwright.engine.runtime.network import Decoder, Encoder
from shardwright.engine.runtime.options import RuntimeOptions
from shardwright.engine.runtime.placement import choose_kernels
from shardwright.engine.runtime.ranks import Ranks
from shardwright.engine.runtime.shape import Part, parts
from shardwright.engine.runtime.workspace import Workspace
from shardwright.errors import DataError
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
        folder: The folder that was named or fetched. None for a live model.
        files: Where the model's configs and tokenizer are. None for a live model.
        batch_size: The number of windows that an export was made for, else None.
    """

    def __init__(self, source: Source) -> None:
        shape = source.shape
        options = source.options
        assert isinstance(options.device, torch.device) and isinstance(options.encoder_device, torch.device)
        self.shape, self.options = shape, options
        self.device, self.encoder_device = options.device, options.encoder_device
        self.folder = source.folder
        self.files = source.files
        self.batch_size = source.batch_size
        self.ranks = Ranks.join(options.tp or 1, self.device)
        kernels = {device: choose_kernels(options, device) for device in {self.encoder_device, self.device}}
        held: dict[str, dict[str, Any]] = {"encoder": {}, "decoder": {}}
        for part in parts(shape):
            side, name = part.name.split(".", 1)
            device = self.encoder_device if part.in_encoder else self.device
            held[side][name] = self._place(part, source.read(part), kernels[device], device)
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
        return cls(open_saved(source, options or RuntimeOptions()))

    @classmethod
    def from_model(cls, model: Any, options: RuntimeOptions | None = None) -> Runtime:
        """Copy the weights of a live `WhisperForConditionalGeneration`, which is left as it is."""
        return cls(open_live(model, options or RuntimeOptions()))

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
