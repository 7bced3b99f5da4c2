"""Parakeet's encoder, a FastConformer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardwright.speech.conformer.block import Block, read_block
from shardwright.speech.conformer.features import HOP, ParakeetFeatures
from shardwright.speech.conformer.weights import Reader, stacked
from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.weight import Weight

_PART = 480  # Frames of features.
_REACH = 384  # The frames of the longest window, and a few more.


class ParakeetEncoder:
    """Turns waveforms into a state for each `stride` samples."""

    DEFAULTS: ClassVar = {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "intermediate_size": 4096,
        "attention_bias": True,
        "convolution_bias": True,
        "conv_kernel_size": 9,
        "subsampling_conv_channels": 256,
        "num_mel_bins": 80,
        "scale_input": True,
    }
    FIXED: ClassVar = {
        "hidden_act": "silu",
        "subsampler_hidden_act": "relu",
        "subsampling_factor": 8,
        "subsampling_conv_kernel_size": 3,
        "subsampling_conv_stride": 2,
        "head_dim": None,
    }
    stride = 8 * HOP

    def __init__(self, reader: Reader, config: dict[str, Any]) -> None:
        self.width = width = config["hidden_size"]
        self.features = ParakeetFeatures(config["num_mel_bins"], reader.device)
        self._kernels = reader.kernels
        channels = config["subsampling_conv_channels"]
        key = "encoder.subsampling"
        self._filters = [_read_filter(reader, f"{key}.layers.{index}", channels) for index in (0, 2, 5)]
        self._mixers = [
            reader.matrix(reader.layer(f"{key}.layers.{index}", channels, channels), exact=True) for index in (3, 6)
        ]
        projection = reader.layer(f"{key}.linear", width, channels * (config["num_mel_bins"] // 8))
        by_bin = Weight(projection.data.unflatten(1, (channels, -1)).mT.flatten(1), projection.bias)
        self._projection = reader.matrix(by_bin, scale=math.sqrt(width) if config["scale_input"] else 1, exact=True)
        sinusoids = _sinusoids(width)
        layers = range(config["num_hidden_layers"])
        self._blocks = [_read_block(reader, f"encoder.layers.{index}", config, sinusoids) for index in layers]

    def __call__(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, Packing]:
        """The states of all the waveforms, end to end."""
        frames = [self._subsample(self.features(waveform)) for waveform in waveforms]
        packing = Packing(tuple(map(len, frames)), frames[0].device)
        x = self._kernels.linear(torch.cat(frames), self._projection)
        for block in self._blocks:
            x = block.end(*block.begin(x, packing, packing))
        return x, packing

    def _subsample(self, features: Tensor) -> Tensor:
        """In parts, whose activations are small. A part's first frame only gives the next one its context."""
        starts = range(_PART, len(features), _PART)
        later = [self._subsample_part(features[start - 8 : start + _PART])[1:] for start in starts]
        return torch.cat([self._subsample_part(features[:_PART]), *later])

    def _subsample_part(self, features: Tensor) -> Tensor:
        kernels = self._kernels
        x = kernels.subsample(features[..., None].to(kernels.activations), self._filters[1], self._filters[0])
        x = kernels.subsample(kernels.linear(x, self._mixers[0], activation="relu"), self._filters[2])
        return kernels.linear(x, self._mixers[1], activation="relu").flatten(1)


def _read_filter(reader: Reader, key: str, channels: int) -> Weight:
    layer = reader.layer(key, channels, 3, 3)
    return reader.vectors(Weight(layer.data.flatten(1).T, layer.bias))


def _sinusoids(width: int) -> Tensor:
    """The embedding of each distance from a query to a key, from `-_REACH` on."""
    angles = torch.arange(_REACH, -_REACH, -1.0)[:, None] * (1 / 10000 ** (torch.arange(0.0, width, 2) / width))
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def _read_block(reader: Reader, key: str, config: dict[str, Any], sinusoids: Tensor) -> Block:
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    bias = config["attention_bias"]
    q, k, v, out = (reader.layer(f"{key}.self_attn.{name}_proj", width, width, bias=bias) for name in "qkvo")
    # A query meets keys with one bias and distances with another. It takes the first, and they take the difference.
    for_keys, for_distances = (reader.tensor(f"{key}.self_attn.bias_{name}", heads, width // heads) for name in "uv")
    assert q.bias is not None
    qkv = stacked(Weight(q.data, q.bias + for_keys.flatten()), k, v)
    table = sinusoids @ reader.tensor(f"{key}.self_attn.relative_k_proj.weight", width, width).T
    table = table.unflatten(1, (heads, -1)).transpose(0, 1)
    distances = Weight(table.flatten(0, 1), (table @ (for_distances - for_keys)[..., None]).flatten())
    bias = config["convolution_bias"]
    convolution = (
        reader.layer(f"{key}.conv.pointwise_conv1", 2 * width, width, bias=bias),
        reader.normed_filter(f"{key}.conv", width, config["conv_kernel_size"], bias),
        reader.layer(f"{key}.conv.pointwise_conv2", width, width, bias=bias),
    )
    return read_block(reader, key, config, (qkv, distances, out), convolution)
