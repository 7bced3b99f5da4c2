"""Data loaders that make one process's batches, of which each data-parallel rank takes its rows."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shardwright.common.ranges import even_ranges
from shardwright.errors import OptionError
from shardwright.parallel.layers.criterion import IGNORED

SHARE = "shardwright_share"  # The key of a batch that holds its `Share`.


@dataclass(frozen=True)
class Share:
    """This rank's examples among the global batch's. A rank with none is given one, to keep in step."""

    own: int
    total: int


def without_fillers_labels(batch: Any, share: Share | None = None) -> Any:
    """`batch` with no label to count, if it only keeps its rank in step."""
    share = share or batch.get(SHARE)
    is_filler = share and not share.own
    blanks = [name for name in ("labels", "shift_labels") if is_filler and torch.is_tensor(batch.get(name))]
    return {**batch, **{name: torch.full_like(batch[name], IGNORED) for name in blanks}}


class _Examples(list[object]):
    share: Share


def _own(items: Sequence[object], rank: int, ranks: int) -> _Examples:
    run = even_ranges(len(items), ranks)[rank]
    own = _Examples(items[run.start : run.stop] or items[:1])
    own.share = Share(len(run), len(items))
    return own


class _OwnExamples(Dataset[object]):
    """A dataset that fetches only this rank's examples of each batch."""

    def __init__(self, dataset: Any, rank: int, ranks: int) -> None:
        self._dataset = dataset
        self._rank = rank
        self._ranks = ranks

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        return self._dataset[index]

    def __getitems__(self, indices: list[int]) -> _Examples:
        own = _own(indices, self._rank, self._ranks)
        fetch = getattr(self._dataset, "__getitems__", None)
        own[:] = fetch(list(own)) if fetch else [self._dataset[index] for index in own]
        return own


def _collate(collate: Callable[[list[object]], object], rank: int, ranks: int, examples: list[object]) -> object:
    own = examples if isinstance(examples, _Examples) else _own(examples, rank, ranks)
    batch = collate(list(own))
    if not isinstance(batch, MutableMapping):
        raise OptionError(f"data_collator must return a dict, not a {type(batch).__name__}.")
    return {**batch, SHARE: own.share}


def shared_out(loader: DataLoader[object], rank: int, ranks: int) -> DataLoader[object]:
    """`loader` for data-parallel rank `rank`. Its batch size counts one rank's examples."""
    seed_worker = loader.worker_init_fn
    if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:  # Ranks that share a model draw alike.
        loader.worker_init_fn = partial(seed_worker, rank=rank)
    if ranks == 1:
        return loader
    if loader.batch_size is None:
        raise OptionError("With dp, the data loader needs a batch_size. A batch_sampler of its own is not supported.")
    streams = isinstance(loader.dataset, IterableDataset)
    kept = ["num_workers", "pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context"]
    kept += ["generator", "prefetch_factor", "persistent_workers", *([] if streams else ["sampler"])]
    return DataLoader(
        loader.dataset if streams else _OwnExamples(loader.dataset, rank, ranks),
        batch_size=loader.batch_size * ranks,
        collate_fn=partial(_collate, loader.collate_fn, rank, ranks),
        **{name: getattr(loader, name) for name in kept},
    )
