"""An error on one rank in mid-step ends the step on the others, which would else wait for it in a collective.

The rank posts its error in the process group's store. If the others soon post theirs, as they do for a refusal that all
make, the groups stay usable. If not, it breaks them, and each rank that then fails raises the error that was posted.
"""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
import traceback
from collections.abc import Iterator

import torch
import torch.distributed as dist

from shardwright.errors import ShardwrightError
from shardwright.parallel.comm.mesh import Mesh

PATIENCE = 10.0  # Seconds that a rank waits for the others to fail too, and then for them to have read why.
ARRIVAL = 60.0  # Seconds that it waits for them at a collective that they may not be making.
_CAUSE = "shardwright/cause"
_READ = "shardwright/read"
_UNUSED_TAG = 2**20


@contextlib.contextmanager
def shared(mesh: Mesh, by_dp_rank: bool = False) -> Iterator[None]:
    """Enclose work that no rank can finish without all the others, or without those that have its `dp_rank`."""
    ranks = mesh.world.size // (mesh.dp.size if by_dp_rank else 1)
    if not mesh.connected or ranks == 1:
        yield
        return
    store = _store_of(mesh)
    try:
        with _watched(mesh, store) if mesh.device.type == "cuda" else contextlib.nullcontext():
            yield
    except Exception as error:
        try:
            cause = _report(mesh, store, f"shardwright/failed/{mesh.dp.rank if by_dp_rank else 'all'}", ranks, error)
        except RuntimeError:  # The store has gone with the rank that kept it.
            cause = None
            _break_groups(mesh)
        if cause:
            raise ShardwrightError(cause) from None
        raise


def all_arrive(mesh: Mesh, place: str, ranks: int) -> bool:
    """Wait for so many `ranks` to reach `place`. If they do not, a collective there would have hung."""
    if ranks == 1:
        return True
    store = _store_of(mesh)
    counter = f"shardwright/arrived/{place}"
    rounds = -(-store.add(counter, 1) // ranks)
    if not (arrived := _waits_for(store, counter, rounds * ranks, seconds=ARRIVAL)):
        store.add(counter, -1)
    return arrived


def _store_of(mesh: Mesh) -> dist.Store:
    return dist.PrefixStore(mesh.name, dist.distributed_c10d._get_default_store())


def _report(mesh: Mesh, store: dist.Store, scope: str, ranks: int, error: Exception) -> str | None:
    """Post this rank's error. Return another rank's, if that is why this one has failed."""
    first = error.__cause__ if isinstance(error.__cause__, Exception) and mesh.pp.size > 1 else error
    text = f"Rank {mesh.rank} failed, and the process group cannot be used again.\n"
    text += "".join(traceback.format_exception(first)).rstrip()
    if not store.check([_CAUSE]):
        count = f"{scope}/{store.add(f'{scope}/rank {mesh.rank}', 1)}"
        store.add(count, 1)
        if _waits_for(store, count, ranks, unless=_CAUSE):
            return None
    cause = store.compare_set(_CAUSE, "", text).decode()
    _break_groups(mesh)
    store.add(_READ, 1)
    _waits_for(store, _READ, ranks)  # A process that ends may take the store with it.
    return None if cause == text else cause


def _waits_for(store: dist.Store, counter: str, count: int, unless: str | None = None, seconds: float = 0) -> bool:
    start = time.monotonic()
    while store.add(counter, 0) < count:
        waited = time.monotonic() - start
        if waited > (seconds or PATIENCE) or (unless and store.check([unless])):
            return False
        time.sleep(min(waited / 4, 0.02))
    return True


def _break_groups(mesh: Mesh) -> None:
    """Fail the peers' collectives. Ranks on GPUs wait in gloo too, for whatever their hosts send each other."""
    for group in mesh.process_groups():
        for peer in set(range(group.size())) - {group.rank()}:
            # Gloo closes a group's connections when a wait in it times out. A group with no gloo refuses the tensor.
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
    if mesh.device.type == "cuda" and dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


@contextlib.contextmanager
def _watched(mesh: Mesh, store: dist.Store) -> Iterator[None]:
    """NCCL does not notice that a peer has given up, so a thread looks for that, and aborts this rank's collectives."""
    done = threading.Event()
    aborted = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if store.check([_CAUSE]):
                aborted.set()
                _break_groups(mesh)
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    if aborted.is_set():
        raise RuntimeError("The collectives were aborted.")
