"""Choosing the devices of a job's ranks, before any of them is used."""

from __future__ import annotations

import os
import re

from shardwright.errors import OptionError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def use_device(device: str | None) -> None:
    """Hide the GPUs before `device` from this process and its ranks, or all of them for "cpu". None hides none."""
    if device is None:
        return
    if (named := re.fullmatch(r"cpu|cuda(?::(\d{1,3}))?", device)) is None:
        raise OptionError(f"--device must be cpu, cuda or cuda:N, not {device!r}.")
    if device == "cpu":
        os.environ[_VISIBLE] = ""
        return
    import torch

    first = int(named[1] or 0)
    count = torch.cuda.device_count()  # The count comes from NVML, and starts no CUDA.
    if first >= count:
        raise OptionError(f"--device {device} is not there: this machine has {count} GPUs. Use --device cpu.")
    visible = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else list(map(str, range(count)))
    os.environ[_VISIBLE] = ",".join(visible[first:])


def can_place(ranks: int) -> bool:
    """Whether a job of so many ranks can start here."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"]) == ranks
    import torch

    return not 0 < torch.cuda.device_count() < ranks
