"""faster-whisper's devices and compute types as the runtime's options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from shardwright.common.validation import require_choice
from shardwright.errors import OptionError
from shardwright.speech.devices import settle
from shardwright.speech.whisper.model import RuntimeOptions

_COMPUTE_TYPES = {  # Each one's dtype and quantisation.
    "default": (None, None),
    "auto": (None, "int8"),
    "float32": ("fp32", None),
    "float": ("fp32", None),
    "float16": ("fp16", None),
    "bfloat16": ("bf16", None),
    "int16": ("fp32", None),
    "int8": (None, "int8"),
    "int8_float32": ("fp32", "int8"),
    "int8_float16": ("fp16", "int8"),
    "int8_bfloat16": ("bf16", "int8"),
}
_SPEED_ONLY = ("flash_attention", "max_queued_batches")


def runtime_options(
    device: str, device_index: int | Sequence[int], compute_type: str | Mapping[str, str], saved_as_int8: bool = False
) -> RuntimeOptions:
    """The options, checked against this machine. `compute_type` may give one for each kind of device."""
    device = device.lower() if isinstance(device, str) else device
    require_choice("device", device, ("auto", "cpu", "cuda"))
    on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
    if isinstance(compute_type, Mapping):
        compute_type = compute_type.get("cpu" if on_cpu else "cuda", "default")
    require_choice("compute_type", compute_type, tuple(_COMPUTE_TYPES))
    dtype, quantize = _COMPUTE_TYPES["int8" if compute_type == "default" and saved_as_int8 else compute_type]
    if not on_cpu:  # There int8 weights are unpacked again for each token, which is slower than fp16.
        quantize = None
    if on_cpu and dtype == "fp16":  # Programs catch faster-whisper's ValueError here, to fall back on int8.
        raise OptionError(f"compute_type={compute_type!r} needs a GPU. On a CPU, use 'int8' or 'float32'.")
    index = next(iter(device_index), 0) if isinstance(device_index, Sequence) else device_index
    options = RuntimeOptions(device="cpu" if on_cpu else f"cuda:{index}", dtype=dtype, quantize=quantize, tp=1)
    settle(options)
    return options


def compute_type_of(options: RuntimeOptions) -> str:
    """CTranslate2's name for settled `options`. It is "default" for an export in a form that has none."""
    held = (options.dtype, options.quantize)
    return next((name for name, meant in _COMPUTE_TYPES.items() if meant == held), "default")


def refuse_ctranslate2_keywords(keywords: Mapping[str, object]) -> None:
    """Refuse all keywords but those that only tune CTranslate2's speed, and those that are switched off."""
    for name, value in keywords.items():
        if name not in _SPEED_ONLY and (value or name != "tensor_parallel"):
            raise OptionError(f"{name} is not supported by WhisperModel here. Leave it out.")
