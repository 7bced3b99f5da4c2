"""Random streams. Ranks that replicate a tensor must draw one dropout mask for it, and ranks that split it must not.

Every stream is seeded from where it is used, so two numbers, a seed and a step, are all that a checkpoint needs.
"""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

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


def _reseed_all(seed: int, device: torch.device) -> None:
    reseed(seed, device)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def host_states() -> tuple[Any, Any]:
    """The states of NumPy's and Python's generators."""
    return np.random.get_state(), random.getstate()


def _set_host_states(states: tuple[Any, Any]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])


def get_states(device: torch.device) -> tuple[Any, Any]:
    """The states of torch's, NumPy's and Python's generators, in a form that ranks can send."""
    return [generator.get_state().numpy() for generator in _generators(device)], host_states()


def set_states(states: tuple[Any, Any], device: torch.device) -> None:
    for generator, state in zip(_generators(device), states[0], strict=True):
        generator.set_state(torch.from_numpy(state))
    _set_host_states(states[1])


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch, NumPy and Python draw from `seed` inside, and the caller's streams are left as they were."""
    states = [(g, g.get_state()) for g in _generators(device)]
    on_host = host_states()
    _reseed_all(seed, device)
    try:
        yield
    finally:
        _set_host_states(on_host)
        for generator, state in states:
            generator.set_state(state)


class Replay:
    """Each run after the first draws from NumPy and Python what that drew. `checkpoint` rewinds only torch."""

    def __init__(self) -> None:
        self._states: tuple[Any, Any] | None = None

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        before = host_states()
        if self._states is None:
            self._states = before
            yield
            return
        _set_host_states(self._states)
        try:
            yield
        finally:
            _set_host_states(before)


class Streams:
    """The streams of one pass, which ranks keep in step though each draws in some modules alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seed: int | None = None

    @contextlib.contextmanager
    def from_seed(self, seed: int) -> Iterator[None]:
        """Enclose a pass. A `loss_fn` may run another inside it."""
        outer = self._seed
        self._seed = seed
        try:
            with seeded(seed, self._device):
                yield
        finally:
            self._seed = outer

    @contextlib.contextmanager
    def branch(self, *name: int | str) -> Iterator[None]:
        """Enclose a module. What is drawn after it depends neither on its `name` nor on what it has drawn."""
        if (outer := self._seed) is None:
            yield
            return
        self._move_to(mix(outer, *name))
        yield
        self._move_to(mix(outer))

    def _move_to(self, seed: int) -> None:
        self._seed = seed
        _reseed_all(seed, self._device)


def share_streams(mesh: Mesh) -> None:
    """Give the ranks that share a model the streams of the first of them, so that they draw alike."""
    if mesh.world.size == mesh.dp.size:
        return
    states = get_states(mesh.device)
    for group in (mesh.tp, mesh.cp, mesh.pp):
        states = group.broadcast_object(states)
    set_states(states, mesh.device)
