"""Reading a `transformers` checkpoint or a live model into the runtime's weights, one at a time."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from shardwright.errors import ModelError, OptionError
from shardwright.speech.kernels.weight import DTYPES, Weight, checked_weight, quantize_int4, quantize_int8
from shardwright.speech.options import GROUP_SIZES, RuntimeOptions
from shardwright.speech.whisper.model.shape import Shape, WeightSpec, parts

HEAD = "proj_out.weight"
TABLE = "model.decoder.embed_tokens.weight"
_LAYER = re.compile(r"(?:model\.)?(?P<side>encoder|decoder)\.layers\.(?P<index>\d+)\.")

Tensors = Mapping[str, Tensor]
"""A model's tensors by name. Each may be read only when asked for, and may be shared with its source."""


def model_tensors(model: torch.nn.Module) -> Tensors:
    """The tensors of a live model."""
    state: Tensors = model.state_dict()
    if any(".lora_" in name for name in state):
        raise ModelError("The model has a LoRA adapter. Pass model.merge_and_unload() instead.")
    if any(type(tensor).__name__ == "DTensor" for tensor in state.values()):
        raise ModelError("The model is split over ranks. Pass shardwright.restore(model) instead.")
    return state


def find(tensors: Tensors, name: str) -> Tensor | None:
    """A tensor, whether or not the model was saved with its head."""
    short = name.removeprefix("model.")
    return next((tensors[key] for key in (f"model.{short}", short) if key in tensors), None)


def is_tied(tensors: Tensors) -> bool:
    """Whether the head is the embedding. The weights decide, as the config's flag is not always true to them."""
    head = find(tensors, HEAD)
    table = None if head is None else find(tensors, TABLE)
    return head is None or table is None or torch.equal(head, table)


def refuse_unused_layers(names: Iterable[str], shape: Shape, source: str) -> None:
    """Refuse weights of layers past those that the config counts: without them it is another model."""
    layers = {"encoder": shape.encoder_layers, "decoder": shape.decoder_layers}
    held = {(found["side"], int(found["index"])) for name in names if (found := _LAYER.match(name))}
    unused = {(side, index) for side, index in held if index >= layers[side]}
    if unused:
        counts = ", ".join(f"{side}_layers={layers[side]}" for side in sorted({side for side, _ in unused}))
        left_out = ", ".join(f"{side}.layers.{index}" for side, index in sorted(unused))
        raise ModelError(
            f"{source} has more layers than its config counts ({counts}), so {left_out} would not be used. "
            "Correct the config, or save the model without those layers."
        )


def convert(part: WeightSpec, tensors: Tensors, options: RuntimeOptions, source: str) -> Weight:
    """Make one weight from a checkpoint's tensors. `options` has no open choices."""

    def take(name: str, size: tuple[int, ...]) -> Tensor:
        tensor = find(tensors, name)
        if tensor is None:
            raise ModelError(f"{source} has no weight {name!r}. The engine needs a WhisperForConditionalGeneration.")
        return checked_weight(tensor, f"{name} in {source}", size, dtype)

    dtype = DTYPES[str(options.dtype)]
    matrices = [take(f"{name}.weight", part.size) for name in part.sources]
    matrix = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
    if part.kind == "convolution":  # A product with three neighbouring frames, laid end to end.
        matrix = matrix.transpose(1, 2).flatten(1)
    bias = None
    if part.has_bias:
        unbiased = matrix.new_zeros(part.size[0])
        biases = [unbiased if name.endswith("k_proj") else take(f"{name}.bias", part.size[:1]) for name in part.sources]
        bias = torch.cat(biases).float()
    if not is_quantized(part, options):
        stored = dtype if part.is_matrix else torch.float32
        return Weight(matrix.to(stored, memory_format=torch.contiguous_format, copy=True), bias)
    if (group_size := group_size_of(part, options)) is None:
        return dataclasses.replace(quantize_int8(matrix), bias=bias)
    require_whole_groups(part, group_size)
    return dataclasses.replace(quantize_int4(matrix, group_size), bias=bias)


def require_whole_groups(part: WeightSpec, group_size: int) -> None:
    """Refuse a group size that does not divide the inputs of `part`."""
    if part.size[1] % group_size:
        fitting = [size for size in GROUP_SIZES if part.size[1] % size == 0]
        raise OptionError(
            f"group_size={group_size} does not divide the {part.size[1]} inputs of {part.sources[0]}. "
            + (f"Use group_size={fitting[-1]}." if fitting else "Use quantize='int8'.")
        )


def is_quantized(part: WeightSpec, options: RuntimeOptions) -> bool:
    """Whether `options` pack `part`."""
    in_scope = options.quantize_scope == "all" or not part.in_encoder
    return options.quantize is not None and part.kind in ("linear", "vocabulary") and in_scope


def group_size_of(part: WeightSpec, options: RuntimeOptions) -> int | None:
    """The group size of `part` if it is int4. The vocabulary stays int8: in int4 it alone changes 1 token in 20."""
    return options.group_size if is_quantized(part, options) and part.kind == "linear" else None


def held_bytes(shape: Shape, options: RuntimeOptions) -> int:
    """About how much of the host's memory one rank's weights take."""
    total = 0.0
    for part in parts(shape):
        if str(options.encoder_device if part.in_encoder else options.device) != "cpu":
            continue
        each: float = DTYPES[str(options.dtype)].itemsize
        if is_quantized(part, options):
            each = 0.5 if group_size_of(part, options) else 1
        total += len(part.sources) * math.prod(part.size) * each
    return round(total / (options.tp or 1))
