"""Settling the options that were left open, and choosing the kernels for a device."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import logging
import math
import os
from collections.abc import Iterable, Sequence

import torch

from shardwright.common.cpu import has_bf16
from shardwright.common.cuda import warn_of_slow_bf16
from shardwright.common.limits import usable_memory
from shardwright.errors import ModelError, OptionError
from shardwright.speech.kernels.eager import EagerKernels
from shardwright.speech.kernels.native.check import checked_kernels
from shardwright.speech.kernels.native.library import Unavailable
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.kernels.weight import DTYPES
from shardwright.speech.options import RuntimeOptions

logger = logging.getLogger(__name__)

_LEAST_OTHER_BYTES = 200_000_000  # Python, torch and one window take more than this.


def settle(options: RuntimeOptions) -> RuntimeOptions:
    """`options` with a value for every choice that applies, checked against this machine."""
    device = _device("device", options.device)
    encoder_device = device if options.encoder_device is None else _device("encoder_device", options.encoder_device)
    tp = options.tp or int(os.environ.get("WORLD_SIZE", "1"))
    if tp > 1 and encoder_device != device:
        raise OptionError(
            f"encoder_device='{encoder_device}' conflicts with tp={tp}: each rank has one device. "
            "Leave encoder_device out, or use tp=1."
        )
    on_cpu = "cpu" in (device.type, encoder_device.type)
    if on_cpu and options.compile and options.dtype == "fp16":
        raise OptionError("dtype='fp16' conflicts with compile on a CPU. Use dtype='bf16' or 'fp32', or no compile.")
    cpu_dtype = "bf16" if has_bf16() else "fp32"
    quantize = options.quantize
    if quantize == "auto":
        quantize = "int8" if device.type == encoder_device.type == "cpu" and options.dtype is None else None
    scope = {None: None, "int8": "all", "int4": "decoder"}[quantize]
    return dataclasses.replace(
        options,
        device=device,
        encoder_device=encoder_device,
        dtype=options.dtype or (cpu_dtype if on_cpu else "fp16"),
        quantize=quantize,
        quantize_scope=options.quantize_scope or scope,
        group_size=options.group_size or (32 if options.quantize == "int4" else None),
        tp=tp,
    )


def require_memory(weight_bytes: int, options: RuntimeOptions) -> None:
    """Refuse weights that take more of the host's memory than the process may use.

    A process that passes its container's limit is killed with no message, so a sure case is refused first.
    """
    needed = weight_bytes + _LEAST_OTHER_BYTES
    if needed > (limit := usable_memory()):
        advice = "a smaller model" if options.quantize else "a smaller model or int8 weights"
        raise ModelError(
            f"This model needs over {needed / 1e9:.2f} GB of memory, and the process may use {limit / 1e9:.2f} GB. "
            f"Use {advice}, or give it more."
        )


def require_room_for(shapes: Iterable[Sequence[int]], options: RuntimeOptions) -> None:
    """`require_memory` for weights of these shapes, if they stay on the host."""
    if torch.device(str(options.device)).type == "cpu":
        each = 1 if options.quantize else DTYPES[str(options.dtype)].itemsize
        require_memory(each * sum(map(math.prod, shapes)), options)


def choose_kernels(options: RuntimeOptions, device: torch.device) -> Kernels:
    """The fastest kernels that `options` allow on `device`."""
    dtype = DTYPES[str(options.dtype)]
    if device.type == "cuda":
        return _gpu_kernels(options, dtype, device)
    if options.compile is not False and dtype != torch.float16:
        try:
            int8_attention = (options.quantize, options.quantize_scope) == ("int8", "all")
            return checked_kernels(dtype, int8_attention)
        except Unavailable as reason:
            _say_why_slower(str(reason))
    return EagerKernels(dtype)


def _gpu_kernels(options: RuntimeOptions, dtype: torch.dtype, device: torch.device) -> Kernels:
    """Triton's kernels have not been proved on a GPU, so they run only when asked for."""
    if dtype == torch.bfloat16:
        warn_of_slow_bf16(device, "dtype")
    if not options.compile:
        if options.quantize:
            _say_why_slower("on a GPU, torch's operators unpack the quantised weights again for each token")
    elif not importlib.util.find_spec("triton"):
        _say_why_slower("Triton is not installed")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        _say_why_slower("Triton uses tensor cores only on GPUs from Ampere on")
    else:
        from shardwright.speech.kernels.gpu.backend import TritonKernels

        return TritonKernels(dtype)
    return Kernels(dtype)


@functools.cache  # Once in a process, however many models it loads.
def _say_why_slower(reason: str) -> None:
    logger.warning("Running without compiled kernels, which is slower: %s.", reason)


def _device(option: str, name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name is None else name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise OptionError(f"{option} must be cpu, cuda or a GPU such as cuda:1, not {name!r}.")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if count else 0))
    if index >= count:
        working = f"cuda:{count - 1}" if count else "cpu"
        raise OptionError(f"{option}='cuda:{index}' needs a GPU that is not there: torch sees {count}. Use {working}.")
    return torch.device("cuda", index)
