"""Moving a stock model's large products to our kernel, with no change to its classes or its `forward`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.speech.devices import choose_kernels
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import Weight, quantize_int8
from shardwright.speech.options import RuntimeOptions

_LARGE = 256 * 256  # A smaller matrix takes little of the time, and is often one whose rounding matters most.
_HEARS = re.compile(r"encoder\.|audio")  # In the name of a layer that meets a whole window's frames at once.
_ABOUT_A_TENSOR = frozenset({"__get__", "size", "dim", "numel", "is_floating_point"})


class PackedWeight(Tensor):
    """Stands in for the `weight` of a linear layer or a convolution of width one, with its shape, type and device.

    The layer's own product runs on the kernel. A model that does anything else with the weight gets its values.
    """

    kernels: Kernels
    prepared: Any
    layer: nn.Linear | nn.Conv1d

    @functools.cached_property
    def dense(self) -> Tensor:
        """Its values as a plain tensor."""
        return self.kernels.restore(self.prepared).dense(self.dtype).view(self.shape)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.linear, F.conv1d) and len(args) > 2 and isinstance(weight := args[1], cls):
            x, _, bias, *settings = args
            if bias is weight.layer.bias and func is F.linear:
                return weight.kernels.linear(x, weight.prepared)
            if bias is weight.layer.bias and settings == [(1,), (0,), (1,), 1]:  # Stride, padding, dilation, groups.
                return weight.kernels.linear(x.mT, weight.prepared).mT.contiguous()
        if func.__name__ in _ABOUT_A_TENSOR:
            with torch._C.DisableTorchFunctionSubclass():
                if not isinstance(answer := func(*args, **kwargs), Tensor):
                    return answer
        return func(*_unpacked(args), **{name: _unpacked(value) for name, value in kwargs.items()})


def _unpacked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unpacked(each) for each in value] if isinstance(value, list) else tuple(map(_unpacked, value))
    return value.dense if isinstance(value, PackedWeight) else value


def pack_model(model: nn.Module, options: RuntimeOptions, stepwise: bool) -> None:
    """Put `model` on the device and in the types of settled `options`. `stepwise`: it writes one token at a time."""
    device = torch.device(str(options.device))
    kernels = choose_kernels(options, device)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv1d) and _is_large_product(layer):
            _pack(layer, kernels, device, bool(options.quantize), stepwise and not _HEARS.search(f"{name}."))
    for parameter in model.parameters():
        # Memory of its own, or it would keep the whole checkpoint mapped.
        dtype = kernels.activations if parameter.is_floating_point() else parameter.dtype
        parameter.data = parameter.data.to(device, dtype, copy=True)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            # Rotary frequencies stay in fp32 in any model.
            is_saved = buffer.is_floating_point() and name in module.state_dict()
            setattr(module, name, buffer.to(device, kernels.activations if is_saved else buffer.dtype, copy=True))


def _is_large_product(layer: nn.Linear | nn.Conv1d) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")  # One that is computed is no parameter.
    if weight is None or weight.numel() < _LARGE or not weight.is_floating_point():
        return False
    return isinstance(layer, nn.Linear) or (*layer.kernel_size, *layer.stride, layer.groups) == (1, 1, 1)


def _pack(
    layer: nn.Linear | nn.Conv1d, kernels: Kernels, device: torch.device, quantize: bool, per_token: bool
) -> None:
    matrix = layer.weight.data.flatten(1)
    weight = quantize_int8(matrix) if quantize else Weight(matrix.to(kernels.dtype, copy=True))
    bias = None if layer.bias is None else layer.bias.data.clone()
    weight = Weight(weight.data, bias, weight.scale).to(kernels.dtype, kernels.activations)
    packed = torch.zeros((), dtype=kernels.activations, device=device).expand_as(layer.weight).as_subclass(PackedWeight)
    packed.kernels = kernels
    packed.prepared = kernels.prepare(weight.map(lambda tensor: tensor.to(device)), per_token)
    packed.layer = layer
    del layer.weight
    layer.weight = packed
