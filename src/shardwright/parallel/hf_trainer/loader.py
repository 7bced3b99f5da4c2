"""Data loaders that make one process's batches: whole, or only this data-parallel rank's examples of each."""

from __future__ import annotations

import contextlib
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from shardwright.common.ranges import even_ranges
from shardwright.errors import OptionError
from shardwright.parallel.comm import random
from shardwright.parallel.comm.mesh import Mesh
from shardwright.parallel.hf_trainer.sharing import SHARE, Share

Collate = Callable[[list[object]], object]
_SETTINGS = ("pin_memory", "drop_last", "timeout", "worker_init_fn", "generator")
_WORKER_SETTINGS = ("num_workers", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def seed_workers(loader: DataLoader[object], dp_rank: int) -> None:
    """Make the workers of ranks that share a model draw alike."""
    seed_worker = loader.worker_init_fn
    if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
        loader.worker_init_fn = partial(seed_worker, rank=dp_rank)


def global_batches(loader: DataLoader[object], ranks: int, unread: bool) -> DataLoader[object]:
    """`loader` with `ranks` times the batch size. An `unread` batch is loaded only if something looks into it."""
    if not unread or isinstance(loader.dataset, IterableDataset):
        return _rebuilt(loader, ranks, loader.dataset, partial(_collate, loader.collate_fn))
    dataset = _Fetched(loader.dataset, list)
    return _rebuilt(loader, ranks, dataset, partial(_read_later, loader.dataset, loader.collate_fn), idle=True)


def from_first_rank(batch: object, mesh: Mesh, device: torch.device | None) -> Any:
    """The first data-parallel rank's batch, on `device`. All take its random streams too, as a loss may draw."""
    sent = None
    if mesh.dp.rank == 0:
        plain = dict(batch) if isinstance(batch, Mapping) else batch
        sent = send_to_device(plain, "cpu"), random.get_states(mesh.device)
    first, states = mesh.dp.broadcast_object(sent)
    random.set_states(states, mesh.device)
    return first if device is None else send_to_device(first, device)


def own_examples(loader: DataLoader[object], rank: int, ranks: int) -> DataLoader[object]:
    """`loader` with `ranks` times the batch size, of which `rank` loads its share."""
    dataset = loader.dataset
    if not isinstance(dataset, IterableDataset):
        dataset = _Fetched(dataset, partial(_fetch_own, dataset, rank, ranks))
    return _rebuilt(loader, ranks, dataset, partial(_collate_own, loader.collate_fn, rank, ranks))


def _rebuilt(
    loader: DataLoader[object], ranks: int, dataset: Dataset[object], collate: Collate, idle: bool = False
) -> DataLoader[object]:
    if loader.batch_size is None:
        raise OptionError("With dp, the data loader needs a batch_size. A batch_sampler of its own is not supported.")
    if isinstance(loader.sampler, DistributedSampler) and loader.sampler.num_replicas > 1:
        raise OptionError("parallel_trainer shares out each batch itself, so a DistributedSampler would lose examples.")
    names = [*_SETTINGS, *_WORKER_SETTINGS]
    if not isinstance(dataset, IterableDataset):
        names.append("sampler")
    if idle:
        names = ["drop_last", "generator", "sampler"]
    settings = {name: getattr(loader, name) for name in names}
    return DataLoader(dataset, batch_size=loader.batch_size * ranks, collate_fn=collate, **settings)


class _Fetched(Dataset[object]):
    """A dataset whose batches of examples are what `fetch` makes of their indices."""

    def __init__(self, dataset: Any, fetch: Callable[[list[int]], Sequence[object]]) -> None:
        self._dataset = dataset
        self.__getitems__ = fetch

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        return self._dataset[index]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)


def _fetch(dataset: Any, indices: list[Any]) -> list[object]:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(indices) if fetch else [dataset[index] for index in indices]


def _collate(collate: Collate, examples: list[object]) -> Any:
    batch = collate(examples)
    if not isinstance(batch, MutableMapping) and batch is not examples:  # Online trainers keep the examples' list.
        raise OptionError(f"data_collator must return a dict, not a {type(batch).__name__}.")
    return batch


class _UnreadBatch(UserDict[str, object]):
    """A batch that `read` loads at its first use. In training, the first rank's replaces it before that."""

    read: Callable[[], Mapping[str, object]]

    @cached_property
    def data(self) -> dict[str, object]:  # type: ignore[override]
        return dict(self.read())


def _read_later(dataset: Any, collate: Collate, indices: list[object]) -> _UnreadBatch:
    batch = _UnreadBatch()
    del batch.data
    batch.read = lambda: _collate(collate, _fetch(dataset, indices))
    return batch


class _Examples(list[object]):
    share: Share


def _own(items: Sequence[object], rank: int, ranks: int) -> _Examples:
    run = even_ranges(len(items), ranks)[rank]
    own = _Examples(items[run.start : run.stop] or items[:1])
    own.share = Share(len(run), len(items))
    return own


def _fetch_own(dataset: Any, rank: int, ranks: int, indices: list[int]) -> _Examples:
    own = _own(indices, rank, ranks)
    with _own_draws(rank):
        own[:] = _fetch(dataset, list(own))
    return own


def _collate_own(collate: Collate, rank: int, ranks: int, examples: list[object]) -> object:
    own = examples if isinstance(examples, _Examples) else _own(examples, rank, ranks)
    with _own_draws(rank):
        return {**_collate(collate, list(own)), SHARE: own.share}


def _own_draws(rank: int) -> contextlib.AbstractContextManager[None]:
    """All ranks have one seed, but their examples must not all get the same augmentation and masks."""
    return random.seeded(random.mix(int(torch.randint(2**62, (), device="cpu")), rank), torch.device("cpu"))
