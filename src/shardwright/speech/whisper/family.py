"""Whisper as the engine's `SpeechModel`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.common.validation import from_keywords
from shardwright.speech.model import DEFAULT_BATCH, Decoded, Prior, Probabilities, SpeechModel, Steps
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.batch import SearchBatch
from shardwright.speech.whisper.decoding.context import BatchKind, WhisperContext
from shardwright.speech.whisper.decoding.search import Outcome, Search
from shardwright.speech.whisper.longform.language import detect
from shardwright.speech.whisper.longform.listener import WhisperListener
from shardwright.speech.whisper.longform.passage import WhisperPassage
from shardwright.speech.whisper.model import Runtime, RuntimeOptions
from shardwright.speech.whisper.model.assets import Assets

_IDLE_BATCHES = 2  # Kept for their buffers and graphs: typically the beams', and that of their retries.


class Whisper(SpeechModel):
    """Its jobs are searches, and those of one kind share a batch."""

    def __init__(self, runtime: Runtime, assets: Assets) -> None:
        self.runtime = runtime
        self.assets = assets
        self.device = runtime.device
        self.ranks = runtime.ranks
        self.batch_size = runtime.batch_size or DEFAULT_BATCH[runtime.device.type]
        self.admits_together = runtime.encoder_device.type != "cpu"  # There the encoder takes one window at a time.
        self.batches: dict[BatchKind, SearchBatch] = {}
        self._reserved: dict[BatchKind, int] = {}

    @property
    def added_languages(self) -> frozenset[str]:
        return frozenset(self.assets.vocabulary.added_languages)

    @classmethod
    def load(cls, source: str | Path, options: RuntimeOptions) -> Whisper:
        """Load a hub name, a saved model's folder or an export."""
        runtime = Runtime.load(source, options)
        assert runtime.files is not None
        return cls(runtime, Assets.from_files(runtime.files))

    def context(self, options: Mapping[str, Any]) -> WhisperContext:
        checked = from_keywords(TranscribeOptions, {**self.assets.defaults, **options})
        return WhisperContext(self.runtime, self.assets, checked)

    def language(self, given: str | None) -> str | None:
        return self.assets.language(given)

    def transcribe(self, context: WhisperContext, window: Window, prior: Prior) -> Steps[Decoded]:
        return WhisperPassage(context, prior).transcribe(window)

    def detect_language(self, context: WhisperContext, samples: np.ndarray) -> Steps[Probabilities]:
        return (yield from detect(context, [samples]))[0]

    def listener(self, context: WhisperContext, language: str | None) -> WhisperListener:
        return WhisperListener(context, language)

    def admit(self, jobs: Sequence[Search]) -> None:
        by_kind = defaultdict[BatchKind, list[Search]](list)
        for search in jobs:
            by_kind[search.kind].append(search)
        for kind, searches in by_kind.items():
            self._batch(kind).admit(searches)
        idle = [kind for kind, batch in self.batches.items() if not batch.searches and kind not in self._reserved]
        for kind in idle[:-_IDLE_BATCHES]:
            del self.batches[kind]

    def step(self) -> Iterator[tuple[Search, Outcome]]:
        for batch in self.batches.values():
            if batch.searches:
                for slot in batch.step():
                    yield batch.searches[slot], batch.outcome(slot)

    def release(self, job: Search) -> None:
        batch = next(batch for batch in self.batches.values() if job in batch.searches)
        batch.free(batch.searches.index(job))

    def reset(self) -> None:
        for batch in self.batches.values():  # An error's traceback would keep their caches on the device.
            batch.release()
        self.batches.clear()

    def spare(self) -> Whisper:
        return Whisper(self.runtime, self.assets)

    def needs_reserve(self, context: WhisperContext, jobs: int) -> bool:
        return self.runtime.graphed and any(jobs > self._reserved.get(kind, 0) for kind in context.batch_kinds)

    def reserve(self, context: WhisperContext, jobs: int) -> None:
        """Capture every CUDA graph that they can need."""
        for kind in context.batch_kinds:
            if jobs > self._reserved.get(kind, 0):
                self._batch(kind).prepare(jobs)
                self._reserved[kind] = jobs

    def _batch(self, kind: BatchKind) -> SearchBatch:
        """The batch of that kind, which becomes the last that was used."""
        if (batch := self.batches.pop(kind, None)) is None:
            batch = SearchBatch(self.runtime, self.assets.vocabulary, *kind)
            batch.prepare(self._reserved.get(kind, 0))
        self.batches[kind] = batch
        return batch
