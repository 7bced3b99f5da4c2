"""Whisper's encoder and decoder: the one definition, over a table of kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.common.merged_padding import Groups
from shardwright.speech.kernels.reference import Activation, Kernels, MergedKeys
from shardwright.speech.whisper.model.ranks import Ranks
from shardwright.speech.whisper.model.shape import Shape

Watch = Callable[[int, Tensor], None]
"""Sees each decoder layer's number and its cross-attention queries."""


@dataclass(frozen=True)
class Caches:
    """What a pass of the decoder reads and writes. `Kernels` gives each tensor's layout."""

    self_kv: Sequence[Tensor]
    cross_kv: Sequence[Tensor]
    starts: Tensor
    origins: Tensor | None
    active: Tensor
    merged: MergedKeys | None = None


@dataclass(frozen=True)
class _Stack:
    """The weights of the encoder or the decoder, as `kernels` prepared them."""

    shape: Shape
    weights: Mapping[str, Any]
    kernels: Kernels
    ranks: Ranks
    slice_size: int | None = None

    def _add(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        """`x` plus the projection of `y`, of which each rank has a share."""
        return self.ranks.all_reduce(
            self.kernels.linear(y, self.weights[name], add=x if self.ranks.rank == 0 else None)
        )

    def _project(self, x: Tensor, layer: int, block: str, name: str, activation: Activation = None) -> Tensor:
        weight = self.weights[f"{layer}.{block}_{name}"]
        norm = self.weights[f"{layer}.{block}_norm"]
        return self.kernels.linear(x, weight, norm=norm, activation=activation)

    def _mlp(self, x: Tensor, layer: int) -> Tensor:
        return self._add(x, self._project(x, layer, "mlp", "up", activation="gelu"), f"{layer}.mlp_down")


class Encoder(_Stack):
    """Turns log-mel windows into the states that the decoder attends to."""

    def __call__(self, features: Tensor, groups: Groups | None = None) -> Tensor:
        """Encode `[windows, mel_bins, frames]` as `[windows, n, width]`: a state for each position, or each group."""
        kernels = self.kernels
        heads = len(self.ranks.portion(self.shape.encoder_heads))
        if groups is None:
            x = self._convolve(features, self.weights["positions"].data)
            key_bias = None
        else:
            x, key_bias = self._merge(features, groups)
        for layer in range(self.shape.encoder_layers):
            attended = kernels.attention(self._project(x, layer, "self", "qkv"), heads, self.slice_size, key_bias)
            x = self._mlp(self._add(x, attended, f"{layer}.self_out"), layer)
        return kernels.norm(x, self.weights["norm"])

    def _convolve(self, features: Tensor, positions: Tensor | None = None) -> Tensor:
        kernels = self.kernels
        weights = self.weights
        x = features.transpose(1, 2).to(kernels.activations)
        x = kernels.linear(_neighbours(x, 1), weights["conv1"], activation="gelu")
        add = None if positions is None else positions.expand(len(x), -1, -1)
        return kernels.linear(_neighbours(x, 2), weights["conv2"], activation="gelu", add=add)

    def _merge(self, features: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
        """The mean of each group's inputs, and the bias of its key."""
        # In the padding the convolutions give one constant row, so the merged stretch is left out of their input.
        x = self._convolve(features[..., : 2 * (groups.head + groups.tail)])
        head, tail = x.split([groups.head, groups.tail], 1)
        table = self.weights["positions"].data
        sizes = groups.sizes(x.device)
        merged = sizes[groups.head : -groups.tail]
        sums = self._summed_positions[sizes.cumsum(0)[groups.head - 1 : -groups.tail] - 1]
        means = (sums.diff(dim=0) / merged[:, None]).to(x.dtype)
        parts = [head + table[: groups.head], head[:, -1:] + means, tail + table[-groups.tail :]]
        return torch.cat(parts, 1), sizes.float().log()

    @functools.cached_property
    def _summed_positions(self) -> Tensor:
        return self.weights["positions"].data.cumsum(0, dtype=torch.float32)


class Decoder(_Stack):
    """Turns tokens into logits. The same pass takes a whole prompt or one token."""

    @property
    def heads(self) -> range:
        """This rank's attention heads."""
        return self.ranks.portion(self.shape.decoder_heads)

    def fill(self, encoded: Tensor, cross: Sequence[Tensor]) -> None:
        """Project the encoder's output into each layer's cross cache."""
        for layer, cache in enumerate(cross):
            kv = self.kernels.linear(encoded, self.weights[f"{layer}.cross_kv"])
            self.kernels.fill_cross_cache(kv, cache, len(self.heads))

    def __call__(self, tokens: Tensor, caches: Caches, watch: Watch | None = None, until: int | None = None) -> Tensor:
        """Decode tokens `[rows, n]` to states `[rows, n, width]`, or stop once `watch` has seen the layer `until`."""
        kernels = self.kernels
        heads = len(self.heads)
        positions = self.shape.audio_positions
        x = self._embed(tokens, caches.starts)
        for layer, (self_kv, cross_kv) in enumerate(zip(caches.self_kv, caches.cross_kv, strict=True)):
            qkv = self._project(x, layer, "self", "qkv")
            x = self._add(x, kernels.self_attention(qkv, self_kv, caches.starts, caches.origins), f"{layer}.self_out")
            q = self._project(x, layer, "cross", "q")
            if watch is not None:
                watch(layer, q)
            if layer == until:
                break
            attended = kernels.cross_attention(q, cross_kv, heads, positions, caches.active, caches.merged)
            x = self._mlp(self._add(x, attended, f"{layer}.cross_out"), layer)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """Project states `[..., width]` to fp32 logits `[..., vocab_size]`, whole on every rank."""
        kernels = self.kernels
        norm = self.weights["norm"]
        head = self.weights["tokens" if self.shape.tied else "head"]
        size = None if kernels.tiled else self.slice_size
        if size is None and self.ranks.size == 1:
            return kernels.linear(x, head, norm=norm).float()
        share = self.ranks.portion(self.shape.vocab_size)
        logits = x.new_zeros(*x.shape[:-1], self.shape.vocab_size, dtype=torch.float32)
        ours = logits[..., share.start : share.stop]
        if size is None:
            ours.copy_(kernels.linear(x, head, norm=norm))
        else:
            for start in range(0, len(share), size):
                piece = kernels.prepare(kernels.restore(head).rows(slice(start, start + size)), per_token=True)
                ours[..., start : start + size] = kernels.linear(x, piece, norm=norm)
        return self.ranks.all_reduce(logits)

    def cross_scores(self, layer: int, q: Tensor, states: Tensor, heads: Sequence[int]) -> Tensor:
        """One window's scaled scores before the softmax and any bias, fp32 `[rows, len(heads), n, len(states)]`."""
        new = q.new_empty if self.ranks.size == 1 else q.new_zeros
        scores = new(len(q), len(heads), q.shape[1], len(states), dtype=torch.float32)
        if ours := {head - self.heads.start: index for index, head in enumerate(heads) if head in self.heads}:
            keys = self.kernels.linear(states.to(q), self._key_weight(layer, tuple(ours))).chunk(len(ours), 1)
            queries = q.chunk(len(self.heads), 2)
            for (head, index), key in zip(ours.items(), keys, strict=True):
                for row, own in zip(scores, queries[head].float() * key.shape[1] ** -0.5, strict=True):
                    torch.mm(own, key.float().T, out=row[index])
        return self.ranks.all_reduce(scores)

    def _key_weight(self, layer: int, heads: tuple[int, ...]) -> Any:
        """The rows of a layer's cross projection that give the keys of some of this rank's heads."""
        if (layer, heads) not in self._key_weights:
            whole = self.kernels.restore(self.weights[f"{layer}.cross_kv"])
            rows = torch.arange(whole.outputs // 2, device=whole.data.device).view(len(self.heads), -1)
            chosen = whole.rows(rows[list(heads)].flatten())
            self._key_weights[layer, heads] = self.kernels.prepare(chosen, per_token=False)
        return self._key_weights[layer, heads]

    @functools.cached_property
    def _key_weights(self) -> dict[tuple[int, tuple[int, ...]], Any]:
        return {}

    def _embed(self, tokens: Tensor, starts: Tensor) -> Tensor:
        table = self.weights["tokens"]
        positions = self.weights["positions"].data
        if self.ranks.size == 1:
            return self.kernels.embed(tokens, starts, table, positions)
        share = self.ranks.portion(self.shape.vocab_size)
        local = (tokens - share.start).clamp_(0, len(share) - 1)
        x = self.kernels.embed(local, starts, table, positions)
        return self.ranks.all_reduce(x * (local + share.start == tokens)[..., None])


def _neighbours(x: Tensor, stride: int) -> Tensor:
    """Each frame with the one before and the one after it: `[windows, frames / stride, 3 * channels]`."""
    channels = x.shape[2]
    return F.pad(x, (0, 0, 1, 1)).flatten(1).unfold(1, 3 * channels, stride * channels)
