"""Settling the options that were left open, and choosing the kernels for a device."""

from __future__ import annotations

import dataclasses
import logging
import os

import torch

from shardwright.engine.runtime.options import DTYPES, RuntimeOptions
from shardwright.engine.runtime.ranks import launched_ranks
from shardwright.errors import OptionError
from shardwright.kernels.inference import Kernels
from shardwright.kernels.native.backend import NativeKernels
from shardwright.kernels.native.build import Unavailable, build

logger = logging.getLogger(__name__)


def settle(options: RuntimeOptions) -> RuntimeOptions:
    """`options` with a value for every choice that applies, checked against this machine."""
    device = _device("device", options.device)
    encoder_device = device if options.encoder_device is None else _device("encoder_device", options.encoder_device)
    tp = options.tp or launched_ranks()
    if tp > 1 and encoder_device != device:
        raise OptionError(
            f"encoder_device='{encoder_device}' conflicts with tp={tp}: each rank has one device. "
            "Leave encoder_device out, or use tp=1."
        )
    on_cpu = "cpu" in (device.type, encoder_device.type)
    scope = {None: None, "int8": "all", "int4": "decoder"}[options.quantize]
    return dataclasses.replace(
        options,
        device=device,
        encoder_device=encoder_device,
        dtype=options.dtype or ("bf16" if on_cpu else "fp16"),
        quantize_scope=options.quantize_scope or scope,
        group_size=options.group_size or (32 if options.quantize == "int4" else None),
        tp=tp,
    )


def choose_kernels(options: RuntimeOptions, device: torch.device) -> Kernels:
    """The fastest kernels that `options` allow on `device`."""
    dtype = DTYPES[str(options.dtype)]
    if options.compile and device.type == "cpu":
        try:
            return NativeKernels(dtype, build())
        except Unavailable as reason:
            logger.warning("Running without compiled kernels, which is slower: %s.", reason)
    return Kernels(dtype)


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
