"""Which rows each step sees, and their features. Both follow from the seed and the step alone, under any layout."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.jobs.pretrained import window_frames
from shardwright.jobs.rows import load_clip
from shardwright.speech.features import HOP, log_mel
from shardwright.speech.manifest import Clip

_BATCHES_AHEAD = 2
_MASKS = 2
_MASKED_BINS = 0.25
_MASKED_TIME = 0.1


class Batch(NamedTuple):
    """This data-parallel rank's rows and their features, and the rows of all ranks."""

    clips: Sequence[Clip]
    features: Tensor
    everyone: Sequence[Clip]


def shuffled(clips: Sequence[Clip], batch_size: int, seed: int, steps_done: int) -> Iterator[list[Clip]]:
    """The global batches after `steps_done`, without end. Each epoch is a new permutation of all clips."""
    epoch, first = divmod(steps_done, math.ceil(len(clips) / batch_size))
    while True:
        order = np.random.default_rng([seed, epoch]).permutation(len(clips))
        for start in range(first * batch_size, len(clips), batch_size):
            yield [clips[index] for index in order[start : start + batch_size]]
        epoch, first = epoch + 1, 0


def in_order(clips: Sequence[Clip], batch_size: int) -> Iterator[Sequence[Clip]]:
    """Each clip once."""
    return (clips[start : start + batch_size] for start in range(0, len(clips), batch_size))


def clip_features(clip: Clip, config: Any, mask_seed: Sequence[int] | None = None) -> Tensor:
    """[mel_bins, frames]. With `mask_seed`, SpecAugment blanks some bands, and some spans of the speech."""
    wave = torch.from_numpy(load_clip(clip))
    features = log_mel(wave, config.num_mel_bins, window_frames(config))
    if mask_seed is not None:
        random = np.random.default_rng(mask_seed)
        speech = features[:, : len(wave) // HOP]
        for dim, share in ((0, _MASKED_BINS), (1, _MASKED_TIME)) * _MASKS:
            width = int(random.integers(int(speech.shape[dim] * share) + 1))
            speech.narrow(dim, int(random.integers(speech.shape[dim] - width + 1)), width).zero_()
    return features


def load_ahead(
    batches: Iterable[Sequence[Clip]],
    config: Any,
    dp_rank: int,
    dp_size: int,
    workers: int,
    mask_seed: Callable[[int, int], Sequence[int]] | None = None,
) -> Generator[Batch, None, None]:
    """This rank's share of each batch, made by `workers` while earlier ones train.

    `mask_seed` is given a batch's place in `batches` and a row's place in the batch. The workers are threads: decoding
    and the transform release the interpreter's lock, and a thread needs no shared memory and cannot outlive its rank.
    """
    empty = torch.empty(0, config.num_mel_bins, window_frames(config))
    queue: collections.deque[tuple[Sequence[Clip], list[Future[Tensor]]]] = collections.deque()

    def oldest() -> Batch:
        clips, rows = queue.popleft()
        return Batch(clips[dp_rank::dp_size], torch.stack([row.result() for row in rows]) if rows else empty, clips)

    pool = ThreadPoolExecutor(workers, thread_name_prefix="loader")
    try:
        for number, clips in enumerate(batches):
            rows = [
                pool.submit(clip_features, clips[row], config, mask_seed(number, row) if mask_seed else None)
                for row in range(dp_rank, len(clips), dp_size)
            ]
            queue.append((clips, rows))
            if len(queue) > _BATCHES_AHEAD:
                yield oldest()
        while queue:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
