"""A loaded Whisper model, ready to encode and decode."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.engine.runtime import weights
from shardwright.engine.runtime.decoding import Decoding
from shardwright.engine.runtime.network import Decoder, Encoder
from shardwright.engine.runtime.options import RuntimeOptions
from shardwright.engine.runtime.placement import choose_kernels, settle
from shardwright.engine.runtime.ranks import Ranks
from shardwright.engine.runtime.shape import Part, Shape, parts
from shardwright.engine.runtime.workspace import Workspace
from shardwright.errors import DataError, ModelError
from shardwright.kernels.weight import Weight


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
        self, shape: Shape, read: Callable[[Part], Weight], options: RuntimeOptions, folder: Path | None = None
    ) -> None:
        assert isinstance(options.device, torch.device) and isinstance(options.encoder_device, torch.device)
        self.shape, self.options, self.folder = shape, options, folder
        self.device, self.encoder_device = options.device, options.encoder_device
        self.batch_size: int | None = None
        self.ranks = Ranks.join(options.tp or 1, self.device)
        devices = {"encoder": self.encoder_device, "decoder": self.device}
        kernels = {device: choose_kernels(options, device) for device in set(devices.values())}
        held: dict[str, dict[str, Any]] = {side: {} for side in devices}
        for part in parts(shape):
            side, name = part.name.split(".", 1)
            group_size = options.group_size if weights.is_quantized(part, options) else None
            weight = self.ranks.cut(part, read(part), group_size).map(
                lambda tensor, side=side: tensor.to(devices[side])
            )
            backend = kernels[devices[side]]
            if part.kind in ("linear", "convolution"):
                held[side][name] = backend.prepare(weight)
            else:
                held[side][name] = weight.map(lambda tensor, backend=backend: tensor.to(backend.activations))
        self.encoder = Encoder(
            shape, held["encoder"], kernels[self.encoder_device], self.ranks, options.attention_slice
        )
        self.decoder = Decoder(shape, held["decoder"], kernels[self.device], self.ranks, options.vocabulary_slice)
        self._idle: list[Workspace] = []

    @classmethod
    def load(cls, source: str | Path, options: RuntimeOptions | None = None) -> Runtime:
        """Load a hub name, a `save_pretrained` folder or an export, without importing `transformers`."""
        options = settle(options or RuntimeOptions())
        folder, _ = weights.find_folder(source)
        shape = Shape.from_config(weights.read_json(folder / "config.json"), str(source))
        read = weights.checkpoint_reader(folder)
        return cls(shape, lambda part: weights.convert(part, read, options, str(source)), options, folder)

    @classmethod
    def from_model(cls, model: Any, options: RuntimeOptions | None = None) -> Runtime:
        """Copy the weights of a live `WhisperForConditionalGeneration`, which is left as it is."""
        source = type(model).__name__
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
            raise ModelError(f"The engine needs a WhisperForConditionalGeneration, not a {source}.")
        settled = settle(options or RuntimeOptions())
        shape, read = Shape.from_config(model.config.to_dict(), source), weights.model_reader(model)
        head, table = read("proj_out.weight"), read("model.decoder.embed_tokens.weight")
        shape = dataclasses.replace(shape, tied=head is None or table is None or torch.equal(head, table))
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
        bucket = len(encoded)
        fitting = [space for space in self._idle if space.windows >= bucket]
        self._idle.clear()
        space = fitting[0] if fitting else Workspace(self.decoder, self.device, bucket, self.ranks.size == 1)
        decoding = Decoding(space, encoded.to(self.device, self.decoder.kernels.activations), bucket)
        weakref.finalize(decoding, self._idle.append, space)
        return decoding
