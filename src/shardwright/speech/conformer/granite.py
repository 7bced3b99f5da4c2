"""The encoder of Granite Speech's CTC model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardwright.speech.conformer.block import Block, read_block
from shardwright.speech.conformer.features import HOP, GraniteFeatures
from shardwright.speech.conformer.weights import Reader, stacked
from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.reference import REACH_MULTIPLE
from shardwright.speech.kernels.weight import Weight


class GraniteEncoder:
    """Turns waveforms into a state for each `stride` samples.

    Attributes:
        head: The projection onto the vocabulary. Halfway up, the encoder reads its own guesses through it.
    """

    DEFAULTS: ClassVar = {
        "vocab_size": 16384,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "num_mel_bins": 80,
        "max_position_embeddings": 512,
        "context_size": 128,
        "conv_kernel_size": 7,
        "conv_expansion_factor": 2,
        "subsample_layers": [0, 1],
        "attention_bias": True,
    }
    FIXED: ClassVar = {"hidden_act": "silu"}

    def __init__(self, reader: Reader, config: dict[str, Any]) -> None:
        self.width = width = config["hidden_size"]
        self.features = GraniteFeatures(config["num_mel_bins"], reader.device)
        self._kernels = reader.kernels
        self._context = config["context_size"]
        self._halving = set(config["subsample_layers"])
        self.stride: int = 2 * HOP * 2 ** len(self._halving)
        self._input = reader.matrix(reader.layer("encoder.input_linear", width, 4 * config["num_mel_bins"]), exact=True)
        layers = range(config["num_hidden_layers"])
        self._blocks = [_read_block(reader, f"encoder.layers.{index}", config) for index in layers]
        self.head = reader.matrix(reader.layer("encoder.out", config["vocab_size"], width))
        self._feedback = reader.matrix(reader.layer("encoder.out_mid", width, config["vocab_size"]))

    def __call__(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, Packing]:
        """The states of all the waveforms, end to end."""
        kernels = self._kernels
        frames = [self.features(waveform) for waveform in waveforms]
        packing = Packing(tuple(map(len, frames)), frames[0].device)
        spans = self._spans(packing)
        x = kernels.linear(torch.cat(frames).to(kernels.activations), self._input)
        for index, block in enumerate(self._blocks):
            x, convolved = block.begin(x, packing, spans)
            if index in self._halving:
                x = torch.cat([(even + odd) / 2 for even, odd in _pairs(x, packing)])
                convolved = torch.cat([even for even, _ in _pairs(convolved, packing)])
                packing = Packing(tuple(length // 2 for length in packing.lengths), packing.device)
                spans = self._spans(packing)
            x = block.end(x, convolved)
            if index + 1 == len(self._blocks) // 2:
                guesses = kernels.linear(x, self.head)
                x = kernels.linear(torch.softmax(guesses, 1, out=guesses), self._feedback, add=x)
        return x, packing

    def _spans(self, packing: Packing) -> Packing:
        """Attention keeps within blocks of a fixed length."""
        size = self._context
        lengths = (min(size, length - start) for length in packing.lengths for start in range(0, length, size))
        return Packing(tuple(lengths), packing.device)


def _pairs(x: Tensor, packing: Packing) -> list[tuple[Tensor, Tensor]]:
    """The even and the odd rows of each sequence. A last row with no partner is left out."""
    return [(own[:-1:2], own[1::2]) for own in x.split(list(packing.lengths))]


def _read_block(reader: Reader, key: str, config: dict[str, Any]) -> Block:
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    head_width = config.get("head_dim") or width // heads
    qkv = [reader.layer(f"{key}.self_attn.{name}_proj", heads * head_width, width, bias=False) for name in "qkv"]
    out = reader.layer(f"{key}.self_attn.o_proj", width, heads * head_width)
    most = config["max_position_embeddings"]
    embeddings = reader.tensor(f"{key}.self_attn.rel_pos_emb.weight", 2 * most + 1, head_width)
    reach = config["context_size"] + -config["context_size"] % REACH_MULTIPLE
    table = embeddings[torch.arange(reach, -reach, -1).clamp(-most, most) + most].repeat(heads, 1)
    inner = width * config["conv_expansion_factor"]
    convolution = (
        reader.layer(f"{key}.conv.pointwise_lin1", 2 * inner, width),
        reader.normed_filter(f"{key}.conv", inner, config["conv_kernel_size"], bias=False),
        reader.layer(f"{key}.conv.pointwise_lin2", width, inner),
    )
    return read_block(reader, key, config, (stacked(*qkv), Weight(table, torch.zeros(len(table))), out), convolution)
