"""Random streams. Ranks that replicate a tensor must draw one dropout mask for it, and ranks that split it must not.

Every stream is seeded from where it is used, so two numbers, a seed and a step, are all that a checkpoint needs.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator

import numpy as np
import torch

from shardwright.parallel.comm.mesh import Mesh


def mix(*parts: int | str) -> int:
    """A 63-bit seed that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def reseed(seed: int, device: torch.device) -> None:
    """Seed the generators that work on `device` draws from."""
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside, and leave the caller's streams as they were. SpecAugment draws from NumPy."""
    states = [(g, g.get_state()) for g in _generators(device)]
    numpy_state = np.random.get_state()
    reseed(seed, device)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


def share_streams(mesh: Mesh) -> None:
    """Give the ranks that share a model the streams of the first of them, so that they sample the same tokens."""
    for generator in _generators(mesh.device):
        state = generator.get_state().to(mesh.device)
        generator.set_state(mesh.pp.broadcast(mesh.cp.broadcast(mesh.tp.broadcast(state))).cpu())
