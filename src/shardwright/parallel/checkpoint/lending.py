"""Letting rank 0 save alone, as scripts that were written for DDP do, though other ranks hold part of the weights.

Rank 0 announces each save, a *turn*, in the process group's store. If all ranks come, they gather as usual. If not, a
thread on each of the others sends its tensors through the store, while that rank waits in a collective or has ended
its script. No process group is used, as any of them may be in the middle of something else, or destroyed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwright.errors import StorageError
from shardwright.parallel.checkpoint.shards import Fetch, Shards, local

GRACE = 3.0  # Seconds that rank 0 waits for the others to save too.
_ANSWER = 60.0  # Seconds that it waits for a tensor.
_LINGER = 10.0  # Seconds that a rank outlives its script, while rank 0 may yet ask.
_LINGER_AFTER_TRAINING = 120.0
_IDLE = 0.2  # Seconds between a thread's looks for a new turn.
_PIECE = 2**22  # Bytes in one value of the store, which takes up to 8 MB.
_ADVICE = "Call save_pretrained, or trainer.save_model(), on every rank."

_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_unsaved: list[Lender] = []  # A trainer's function may return on the other ranks before rank 0 saves.


class Lender:
    """This rank's side of the turns of one model."""

    def __init__(self, shards: Shards) -> None:
        self._world = shards.mesh.world
        self._device = shards.mesh.device
        self._store = dist.PrefixStore(f"{shards.mesh.name}/lending", dist.distributed_c10d._get_default_store())
        # FSDP puts other tensors in the modules during a pass, so these are found now.
        self._own = {placement.name: shards.model.get_parameter(placement.name) for placement in shards.held}
        self._ids = set(map(id, self._own.values()))
        self._moves = 0  # The starts and ends of optimiser steps.
        self._lent: dict[str, int] | None = None  # The checksums of what was lent in a turn that it has missed.
        self._lent_at = 0
        self._after_training = threading.Event()
        _count_steps()
        _lenders.add(self)
        _unsaved.clear()
        arguments = (weakref.ref(self), self._store, self._world.rank, self._world.size, self._after_training)
        threading.Thread(target=_attend, args=arguments, name="shardwright-lender").start()

    def expect_a_save(self, expected: bool) -> None:
        """Say whether a trainer has finished, so that this rank stays for rank 0 to save."""
        _unsaved[:] = [self] if expected else []
        if expected:
            self._after_training.set()
        else:
            self._after_training.clear()

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Count the start or the end of a step, unless it is another model's."""
        held = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        if not held or not self._ids.isdisjoint(held):
            self._moves += 1

    @contextlib.contextmanager
    def turn(self, what: str) -> Iterator[tuple[bool, Fetch | None]]:
        """Enclose a save of `what`. Yields whether all ranks came and, to a lone rank 0, how to get tensors."""
        _unsaved.clear()
        store = self._store
        if self._world.rank != 0:
            yield self._join(what), None
            return
        turn = store.add("finished", 0)
        store.set(f"{turn}/what", what)
        store.set(f"{turn}/asked", str(self._moves))
        all_came = _waited(lambda: store.add(f"{turn}/came/{what}", 0) == self._world.size - 1, GRACE)
        if self._decide(turn, "together" if all_came else "alone") == "together":
            store.add("finished", 1)
            yield True, None
            return
        outcome = "Rank 0 could not save the model."
        try:
            yield False, functools.partial(self._fetch, turn, [0] * self._world.size)
            outcome = ""
        finally:
            store.add("finished", 1)
            store.set(f"{turn}/done", outcome)

    def _decide(self, turn: int, way: str) -> str:
        return self._store.compare_set(f"{turn}/way", "", way).decode()

    def _join(self, what: str) -> bool:
        """Come to a turn, or find that this rank's thread has stood in for it. Returns whether all ranks came."""
        store = self._store
        turn = store.add("finished", 0)
        store.add(f"{turn}/came/{what}", 1)
        late = self._has_lent_these_weights()
        _waited(lambda: store.check([f"{turn}/asked"]) or store.check(["end"]), GRACE if late else math.inf)
        if not store.check([f"{turn}/asked"]):
            if not late:
                raise StorageError(f"Rank 0 has ended without saving the weights as they are now. {_ADVICE}")
            self._lent = None
            return self._decide(turn, "alone") == "together"
        if _value(store, f"{turn}/way") == "together":
            self._lent = None
            return True
        outcome = _value(store, f"{turn}/done")
        self._lent = None
        if _value(store, f"{turn}/what") != what:
            return self._join(what)
        if outcome:
            raise StorageError(outcome)
        return False

    def _has_lent_these_weights(self) -> bool:
        if self._lent is None or self._lent_at != self._moves:
            return False
        return all(_checksum(self._bytes(name)) == checksum for name, checksum in list(self._lent.items()))

    def _fetch(self, turn: int, counts: list[int], source: int, name: str, into: Tensor) -> None:
        store = self._store
        key = f"{turn}/{source}/{counts[source]}"
        counts[source] += 1
        store.set(key, name)
        _waited(lambda: store.check([f"{key}/said"]) or store.check([f"gone/{source}"]), _ANSWER)
        refusal = store.get(f"{key}/said").decode() if store.check([f"{key}/said"]) else "has ended, or does not answer"
        if refusal:
            raise StorageError(f"Rank 0 saves alone, and rank {source}, which has part of {name}, {refusal}. {_ADVICE}")
        for index, piece in enumerate(into.view(-1).view(torch.uint8).split(_PIECE)):
            piece.copy_(torch.frombuffer(bytearray(store.get(f"{key}/{index}")), dtype=torch.uint8))
            store.delete_key(f"{key}/{index}")

    def _bytes(self, name: str) -> Tensor:
        return local(self._own[name]).cpu().contiguous().view(-1).view(torch.uint8)

    def lend(self, turn: int) -> None:
        """Answer rank 0 until it has saved."""
        store = self._store
        moves = int(store.get(f"{turn}/asked"))
        _waited(lambda: self._moves >= moves, _ANSWER / 2)
        lent: dict[str, int] = {}
        self._lent = lent
        self._lent_at = moves
        for count in itertools.count():
            key = f"{turn}/{self._world.rank}/{count}"
            if _first_of(store, [key, f"{turn}/done", "end"]) != key:
                return
            name = store.get(key).decode()
            # This rank's own stream may be waiting for rank 0, in a collective.
            on_gpu = self._device.type == "cuda"
            with torch.cuda.stream(torch.cuda.Stream(self._device)) if on_gpu else contextlib.nullcontext():
                data = self._bytes(name)
            lent[name] = _checksum(data)
            for index, piece in enumerate(data.split(_PIECE)):
                store.set(f"{key}/{index}", piece.numpy().tobytes())
            store.set(f"{key}/said", "" if self._moves == moves else "is at another step of the optimiser")


def _attend(lender: weakref.ref[Lender], store: dist.Store, rank: int, size: int, trained: threading.Event) -> None:
    """A rank's thread. It is no daemon, so that the process outlives its script while it runs."""
    with contextlib.suppress(RuntimeError, StorageError):  # The store, or rank 0, has gone.
        if rank == 0:
            while lender() is not None and threading.main_thread().is_alive():
                threading.main_thread().join(_IDLE)
            store.set("end", "")
            _waited(lambda: store.add("gone", 0) == size - 1, 5 * _IDLE)  # The store may end with this process.
            return
        try:
            _serve(lender, store, trained)
        finally:
            store.set(f"gone/{rank}", "")
            store.add("gone", 1)


def _serve(lender: weakref.ref[Lender], store: dist.Store, trained: threading.Event) -> None:
    turn = 0
    needed = time.monotonic()
    while lender() is not None and not store.check(["end"]):
        if store.check([f"{turn}/asked"]):
            if _value(store, f"{turn}/way") == "alone" and (alive := lender()):
                alive.lend(turn)
                del alive
            turn += 1
            needed = time.monotonic()
        elif threading.main_thread().is_alive():
            needed = time.monotonic()
        else:
            failed = hasattr(sys, "last_value")  # The script's uncaught error.
            if failed or time.monotonic() - needed > (_LINGER_AFTER_TRAINING if trained.is_set() else _LINGER):
                return
        time.sleep(_IDLE)


@functools.cache
def _count_steps() -> None:
    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for lender in list(_lenders):
            lender.note_step(optimizer)

    register_optimizer_step_pre_hook(note)
    register_optimizer_step_post_hook(note)


def _checksum(data: Tensor) -> int:
    return zlib.crc32(data.numpy().data)


def _value(store: dist.Store, key: str) -> str:
    """Wait for a value. The store's own wait would keep this process's other threads from using it."""
    if _first_of(store, [key, "end"]) != key:
        raise StorageError("Rank 0 has ended in the middle of a save.")
    return store.get(key).decode()


def _first_of(store: dist.Store, keys: list[str]) -> str:
    """Wait until one of `keys` is set, and return it."""
    _waited(lambda: any(store.check([key]) for key in keys), math.inf)
    return next(key for key in keys if store.check([key]))


def _waited(condition: Callable[[], bool], seconds: float) -> bool:
    """Whether `condition` came true in time."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.001 + waited / 10, _IDLE))
    return True
