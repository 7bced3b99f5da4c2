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
    "float32": ("fp32", None),
    "float16": ("fp16", None),
    "bfloat16": ("bf16", None),
    "int16": ("fp32", None),
    "int8": (None, "int8"),
    "int8_float32": ("fp32", "int8"),
    "int8_float16": ("fp16", "int8"),
    "int8_bfloat16": ("bf16", "int8"),
}
_SPEED_ONLY = ("flash_attention", "max_queued_batches")


def runtime_options(device: str, device_index: int | Sequence[int], compute_type: str) -> RuntimeOptions:
    """Checked against this machine, so that a mistake is refused before a model is fetched."""
    require_choice("device", device, ("auto", "cpu", "cuda"))
    require_choice("compute_type", compute_type, ("auto", *_COMPUTE_TYPES))
    on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
    indices = list(dict.fromkeys(device_index)) if isinstance(device_index, Sequence) else [device_index]
    if len(indices) != 1 and not on_cpu:
        raise OptionError(f"device_index={device_index!r} is not supported. Make one WhisperModel for each GPU.")
    fastest = "int8" if on_cpu else "default"
    dtype, quantize = _COMPUTE_TYPES[fastest if compute_type == "auto" else compute_type]
    if not on_cpu:  # There int8 weights are unpacked again for each token, which is slower than fp16.
        quantize = None
    if on_cpu and dtype == "fp16":  # Programs catch faster-whisper's ValueError here, to fall back on int8.
        raise OptionError(f"compute_type={compute_type!r} needs a GPU. On a CPU, use 'int8' or 'float32'.")
    options = RuntimeOptions(device="cpu" if on_cpu else f"cuda:{indices[0]}", dtype=dtype, quantize=quantize, tp=1)
    settle(options)
    return options


def refuse_ctranslate2_keywords(keywords: Mapping[str, object]) -> None:
    """Refuse all keywords but those that only tune CTranslate2's speed, and those that are switched off."""
    for name, value in keywords.items():
        if name not in _SPEED_ONLY and (value or name not in ("files", "tensor_parallel")):
            raise OptionError(f"{name} is not supported by WhisperModel here. Leave it out.")
