"""The conformer block that Parakeet and Granite share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardwright.common.malloc import release_freed_memory
from shardwright.speech.conformer.weights import Reader
from shardwright.speech.kernels.packing import Packing
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight


class Branch(NamedTuple):
    """The norm and the two products of one of a block's four residual branches."""

    norm: Weight
    up: Any
    down: Any

    @classmethod
    def read(cls, reader: Reader, norm: str, up: Weight, down: Weight, scale: float = 1.0) -> Branch:
        """Prepare it, with its output times `scale`."""
        return cls(reader.vectors(reader.layer(norm, up.inputs)), reader.matrix(up), reader.matrix(down, scale=scale))


@dataclass(frozen=True)
class Block:
    """A block in two parts, as Granite halves the frame rate between them."""

    kernels: Kernels
    heads: int
    first: Branch
    attention: Branch
    distances: Any
    convolution: Branch
    filter: Weight
    second: Branch
    norm: Weight

    def begin(self, x: Tensor, packing: Packing, spans: Packing) -> tuple[Tensor, Tensor]:
        """The stream after attention within `spans`, and what the convolution has to add to it."""
        kernels = self.kernels
        x = self._feed_forward(x, self.first)
        qkv = kernels.linear(x, self.attention.up, norm=self.attention.norm)
        attended = kernels.relative_attention(qkv, self.heads, spans, self.distances)
        x = kernels.linear(attended, self.attention.down, add=x)
        gates = kernels.linear(x, self.convolution.up, norm=self.convolution.norm)
        return x, kernels.gated_convolution(gates, self.filter, packing)

    def end(self, x: Tensor, convolved: Tensor) -> Tensor:
        """The block's output, from what `begin` gave."""
        x = self.kernels.linear(convolved, self.convolution.down, add=x)
        return self.kernels.norm(self._feed_forward(x, self.second), self.norm)

    def _feed_forward(self, x: Tensor, branch: Branch) -> Tensor:
        hidden = self.kernels.linear(x, branch.up, norm=branch.norm, activation="silu")
        return self.kernels.linear(hidden, branch.down, add=x)


def read_block(
    reader: Reader,
    key: str,
    config: dict[str, Any],
    attention: tuple[Weight, Weight, Weight],
    convolution: tuple[Weight, Weight, Weight],
) -> Block:
    """Read the parts that both families name alike.

    Args:
        reader: The checkpoint.
        key: The block's name in it.
        config: The encoder's.
        attention: The projection to queries, keys and values; the keys of the distances; the output's projection.
        convolution: The projection to values and gates; the filter; the output's projection.
    """
    width = config["hidden_size"]
    hidden = config["intermediate_size"]
    release_freed_memory()

    def feed_forward(name: str) -> Branch:
        up = reader.layer(f"{key}.{name}.linear1", hidden, width, bias=config["attention_bias"])
        down = reader.layer(f"{key}.{name}.linear2", width, hidden, bias=config["attention_bias"])
        return Branch.read(reader, f"{key}.norm_{name}", up, down, 0.5)

    return Block(
        kernels=reader.kernels,
        heads=config["num_attention_heads"],
        first=feed_forward("feed_forward1"),
        attention=Branch.read(reader, f"{key}.norm_self_att", attention[0], attention[2]),
        distances=reader.matrix(attention[1], exact=True),
        convolution=Branch.read(reader, f"{key}.norm_conv", convolution[0], convolution[2]),
        filter=convolution[1],
        second=feed_forward("feed_forward2"),
        norm=reader.vectors(reader.layer(f"{key}.norm_out", width)),
    )
