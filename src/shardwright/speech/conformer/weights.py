"""Reading a checkpoint into the forms that the kernels take, one layer at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ModelError
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight, checked_weight

_BATCH_NORM_EPSILON = 1e-5


class Reader:
    """Hands out a checkpoint's tensors, checks each against the config, and remembers which were used."""

    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, kernels: Kernels, device: torch.device, quantize: bool
    ) -> None:
        self.kernels = kernels
        self.device = device
        self._tensors = tensors
        self._name = name
        self._quantize = quantize
        self._unused = {key for key in tensors if not key.endswith("num_batches_tracked")}

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def tensor(self, key: str, *size: int) -> Tensor:
        """A tensor in fp32 on the host, without the dimensions of size 1 that a convolution's weight has."""
        return self._saved(key, size).float()

    def _saved(self, key: str, size: tuple[int, ...]) -> Tensor:
        if key not in self._tensors:
            raise ModelError(f"{self._name} has no weight {key!r}, which its config asks for.")
        self._unused.discard(key)
        return checked_weight(self._tensors[key], f"{key} in {self._name}", size, self.kernels.dtype)

    def layer(self, key: str, *size: int, bias: bool = True) -> Weight:
        """A layer's weight in the type that it was saved in, and its bias in fp32. Without `bias` that is zeros."""
        offsets = self.tensor(f"{key}.bias", size[0]) if bias else torch.zeros(size[0])
        return Weight(self._saved(f"{key}.weight", size), offsets)

    def vectors(self, weight: Weight) -> Weight:
        """A norm or a filter, ready for the kernels."""
        return weight.map(lambda tensor: tensor.to(self.device, self.kernels.activations).contiguous())

    def matrix(self, weight: Weight, *, scale: float = 1.0, exact: bool = False, per_token: bool = False) -> Any:
        """A linear layer times `scale`, ready for the kernels. It is quantised if the model is, unless `exact`."""
        if scale != 1:
            weight = weight.map(lambda tensor: scale * tensor.float())
        if self._quantize and not exact:
            return self.kernels.quantize(weight, per_token, self.device)
        placed = weight.to(self.kernels.dtype, self.kernels.activations).map(lambda tensor: tensor.to(self.device))
        return self.kernels.prepare(placed, per_token)

    def normed_filter(self, key: str, channels: int, taps: int, bias: bool) -> Weight:
        """A block's depthwise convolution, with the batch norm that follows it folded in."""
        filter = self.layer(f"{key}.depthwise_conv", channels, taps, bias=bias)
        norm = self.layer(f"{key}.norm", channels)
        assert filter.bias is not None
        assert norm.bias is not None
        mean = self.tensor(f"{key}.norm.running_mean", channels)
        gain = norm.data * (self.tensor(f"{key}.norm.running_var", channels) + _BATCH_NORM_EPSILON).rsqrt()
        return self.vectors(Weight(filter.data.T * gain, (filter.bias - mean) * gain + norm.bias))

    def refuse_unused(self) -> None:
        """Without some of its weights, it would be another model."""
        if self._unused:
            raise ModelError(
                f"{self._name} has {len(self._unused)} weights that its config has no place for, such as "
                f"{min(self._unused)}. Correct the config, or save the model without them."
            )


def stacked(*layers: Weight) -> Weight:
    """Layers on one input, as one layer."""
    return Weight(*map(torch.cat, zip(*(layer.tensors().values() for layer in layers), strict=True)))
