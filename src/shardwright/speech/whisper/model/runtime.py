"""A loaded Whisper model, ready to encode and decode."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright.common.cpu import use_threads
from shardwright.common.cuda import upload, varying_attention
from shardwright.common.merged_padding import Groups, sound_positions
from shardwright.errors import DataError
from shardwright.speech.devices import choose_kernels, require_memory
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight
from shardwright.speech.options import RuntimeOptions
from shardwright.speech.whisper.model import weights
from shardwright.speech.whisper.model.loading import Source, open_live, open_saved
from shardwright.speech.whisper.model.network import Decoder, Encoder
from shardwright.speech.whisper.model.padding import Encoded, grouping_for, merges_by_default
from shardwright.speech.whisper.model.ranks import Ranks
from shardwright.speech.whisper.model.shape import WeightSpec, parts
from shardwright.speech.whisper.model.slots import Slots

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

# On a CPU one window already fills the cores, and its activations stay in cache. On a GPU each size needs a plan.
_ENCODER_BATCHES = {"cpu": (1,), "cuda": (8, 2, 1)}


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
        grouping: How the padding is merged, if it is.
        unquantized: Loads the model again with its own weights, if it was "auto" that quantised them.
        graphed: Whether steps are replayed as CUDA graphs.
    """

    def __init__(self, source: Source) -> None:
        shape = source.shape
        options = source.options
        assert isinstance(options.device, torch.device)
        assert isinstance(options.encoder_device, torch.device)
        self.shape = shape
        self.options = options
        self.device = options.device
        self.encoder_device = options.encoder_device
        self.folder = source.folder
        self.files = source.files
        self.batch_size = source.batch_size
        self.unquantized: Callable[[], Runtime] | None = None
        use_threads()
        require_memory(weights.held_bytes(shape, options), options)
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
        merging = options.merge_padding
        if merging is None:
            merging = options.quantize is not None and merges_by_default(shape)
        self.grouping = grouping_for(shape) if merging else None
        self.graphed = options.cuda_graphs and self.device.type == "cuda"
        if self.graphed and self.ranks.size > 1:
            self.graphed = False
            logger.info("CUDA graphs are off under tensor parallelism.")

    def _place(self, part: WeightSpec, weight: Weight, kernels: Kernels, device: torch.device) -> Any:
        group_size = weights.group_size_of(part, self.options)
        weight = self.ranks.cut(part, weight, group_size).map(lambda tensor: tensor.to(device))
        if not part.is_matrix:
            return weight.to(kernels.activations)
        return kernels.prepare(weight.to(kernels.dtype, kernels.activations), part.per_token)

    @classmethod
    def load(cls, source: str | Path, options: RuntimeOptions | None = None) -> Runtime:
        """Load a hub name, a `save_pretrained` folder or an export, without importing `transformers`."""
        options = options or RuntimeOptions()
        runtime = cls(open_saved(source, options))
        if options.quantize == "auto" and runtime.options.quantize and runtime.batch_size is None:
            own = dataclasses.replace(options, quantize=None, quantize_scope=None)
            runtime.unquantized = functools.partial(cls.load, source, own)
        return runtime

    @classmethod
    def from_model(cls, model: PreTrainedModel, options: RuntimeOptions | None = None) -> Runtime:
        """Copy the weights of a live `WhisperForConditionalGeneration`, which is left as it is."""
        return cls(open_live(model, options or RuntimeOptions()))

    @torch.inference_mode()
    def encode(self, features: Tensor) -> list[Encoded]:
        """Run the encoder on log-mel windows `[windows, mel_bins, frames]`, which may be on any device."""
        self.check_features(features)
        features = upload(features, self.encoder_device)
        layouts: list[Groups | None] = [None] * len(features)
        if self.grouping is not None:
            layouts = [self.grouping.groups(sound, self.shape.audio_positions) for sound in sound_positions(features)]
        encoded: list[Encoded] = []
        for groups, alike in itertools.groupby(layouts):
            sizes = None if groups is None else groups.sizes(self.device)
            with contextlib.nullcontext() if groups is None else varying_attention(self.encoder_device):
                for count in self._encoder_batches(len(list(alike))):
                    batch = features[len(encoded) : len(encoded) + count]
                    states = self.encoder(batch, groups).to(self.device, self.decoder.kernels.activations)
                    encoded += [Encoded(window, sizes) for window in states]
        return encoded

    def _encoder_batches(self, windows: int) -> Iterator[int]:
        for size in _ENCODER_BATCHES[self.encoder_device.type]:
            if size <= (self.batch_size or size):
                yield from [size] * (windows // size)
                windows %= size

    def check_features(self, features: Tensor) -> None:
        """Refuse what `encode` cannot take."""
        size = (self.shape.mel_bins, 2 * self.shape.audio_positions)
        if features.dim() != 3 or features.shape[1:] != size or not len(features):
            raise DataError(
                f"Features must have the shape [windows, {size[0]}, {size[1]}], not {list(features.shape)}."
            )

    def slots(self, beams: int = 1) -> Slots:
        """New, empty KV caches for windows with `beams` rows of text each."""
        return Slots(self.decoder, self.device, beams, self.grouping is not None, self.graphed)
