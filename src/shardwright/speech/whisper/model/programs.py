"""The encoder and the decode step as `torch.export` programs, on the reference kernels.

They take the weights as an argument, so an export stores those once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight
from shardwright.speech.whisper.model.network import Caches, Decoder, Encoder
from shardwright.speech.whisper.model.ranks import Ranks
from shardwright.speech.whisper.model.shape import Shape

Tensors = Mapping[str, Tensor]


class _Program(torch.nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.kernels = Kernels(dtype)

    def _weights(self, tensors: Tensors, side: str) -> dict[str, Weight]:
        fields: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if key.startswith(side):
                name, field = key.removeprefix(side).rsplit(".", 1)
                fields[name][field] = tensor
        return {name: Weight(**parts).to(self.kernels.dtype) for name, parts in fields.items()}

    def _decoder(self, tensors: Tensors) -> Decoder:
        return Decoder(self.shape, self._weights(tensors, "decoder."), self.kernels, Ranks())

    def cache_size(self, windows: int, slots: int) -> tuple[int, ...]:
        """The size of the self cache or the cross cache, over all layers."""
        heads = self.shape.decoder_heads
        return (self.shape.decoder_layers, windows, 2, heads, slots, self.shape.width // heads)


class EncoderProgram(_Program):
    """Turns features into the encoder's output and the cross cache."""

    def forward(self, weights: Tensors, features: Tensor) -> tuple[Tensor, Tensor]:
        encoded = Encoder(self.shape, self._weights(weights, "encoder."), self.kernels, Ranks())(features)
        cross = encoded.new_empty(self.cache_size(len(features), self.shape.audio_positions))
        self._decoder(weights).fill(encoded, [cross[layer] for layer in range(len(cross))])
        return encoded, cross


class StepProgram(_Program):
    """Turns one token a row into the next logits. It writes that token's slot of `cache` in place."""

    def forward(self, weights: Tensors, tokens: Tensor, positions: Tensor, cache: Tensor, cross: Tensor) -> Tensor:
        decoder = self._decoder(weights)
        layers = range(len(cache))
        active = torch.ones_like(tokens, dtype=torch.bool)
        caches = Caches([cache[i] for i in layers], [cross[i] for i in layers], positions, None, active)
        return decoder.logits(decoder(tokens[:, None], caches))[:, 0]


def trace(program: torch.nn.Module, weights: Tensors, **inputs: Tensor) -> tuple[Any, dict[str, Any]]:
    """`program` exported for the sizes of `inputs`, and a description of its inputs and outputs."""
    exported = torch.export.export(program, (dict(weights), *inputs.values()), strict=False)
    exported.example_inputs = None  # They would be pickled into the file, weights and all.
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # They hold this machine's paths.

    def describe(tensor: Tensor) -> dict[str, Any]:
        return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}

    outputs = [describe(node.meta["val"]) for node in exported.graph.output_node().args[0]]
    return exported, {"inputs": {name: describe(tensor) for name, tensor in inputs.items()}, "outputs": outputs}
