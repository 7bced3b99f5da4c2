"""What training and inference both need on a GPU: copies that do not wait, a choice of attention, and bf16."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A plain copy to a GPU would first wait for all the work that is queued there."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A buffer of our own, even for a pinned tensor: its owner may write to it before the copy has run.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


class _WithoutCudnn:
    """torch's switch is one for the whole process, so the last thread to leave sets it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._was_on = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._inside:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                if torch.backends.cuda.math_sdp_enabled():  # Else the user has chosen the backends.
                    torch.backends.cuda.enable_cudnn_sdp(False)
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    torch.backends.cuda.enable_cudnn_sdp(self._was_on)


_without_cudnn = _WithoutCudnn()


def varying_attention(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Around attention whose shape seldom repeats.

    cuDNN's attention comes first on recent GPUs, and is the fastest, but it takes about 0.4 s to plan each new shape.
    The flash and memory-efficient kernels plan nothing.
    """
    return _without_cudnn() if device.type == "cuda" else contextlib.nullcontext()


def half_precision(device: torch.device) -> str:
    """The 16-bit type that a GPU has instructions for: bf16 from Ampere on, and fp16 before."""
    with torch.cuda.device(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


@functools.cache  # Once in a process.
def warn_of_slow_bf16(device: torch.device, option: str) -> None:
    """Warn if `option` asks for bf16 on a GPU that only emulates it."""
    if device.type == "cuda" and half_precision(device) != "bf16":
        logger.warning("This GPU has no bf16 instructions, so %s='bf16' is slow on it. Use 'fp16'.", option)


@functools.cache
def advise_on_precision(device: torch.device, precision: str) -> None:
    """Warn if this GPU would train faster in another precision."""
    if precision == "bf16":
        warn_of_slow_bf16(device, "precision")
    elif precision == "fp32" and device.type == "cuda":
        logger.warning("Training in fp32. On this GPU, precision='%s' should be much faster.", half_precision(device))
