"""The engine's work behind `transcribe` and `detect_language`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import cast

import numpy as np
import torch
from tqdm import tqdm

from shardwright.faster_whisper.results import Segment
from shardwright.faster_whisper.splice import Splice
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.engine.engine import SpeechEngine
from shardwright.speech.engine.recording import Recording
from shardwright.speech.engine.request import Client, Task
from shardwright.speech.model import DecodeContext, Probabilities, Steps, likeliest
from shardwright.speech.whisper.decoding.context import WhisperContext
from shardwright.speech.whisper.decoding.search import Search


def detect(engine: SpeechEngine, windows: Iterable[Steps[Probabilities]], threshold: float) -> Probabilities:
    """The probabilities of the first of `windows` that passes `threshold`, else of the majority's surest window."""
    votes = defaultdict[str, list[Probabilities]](list)
    for steps in windows:
        (found,) = engine.submit(Task(steps)).result()
        if max(found.values()) > threshold:
            return found
        votes[likeliest(found)].append(found)
    majority = max(votes.values(), key=len)
    return max(majority, key=lambda found: max(found.values()))


def language_of_features(context: WhisperContext, features: np.ndarray) -> Steps[Probabilities]:
    """Find the language of one window's log-mel features."""
    window = torch.tensor(features, dtype=torch.float32, device=context.runtime.encoder_device)
    found: Probabilities = {}
    yield from Search(context=context.one_token, features=lambda: window, on_language=found.update).run()
    return found


def transcribe(
    engine: SpeechEngine, context: DecodeContext, splice: Splice, language: str | None, log_progress: bool
) -> tuple[Generator[Segment, None, None], Probabilities | None]:
    """The lazy segments. With no `language`, the first window is begun now, and its probabilities come too."""

    def run() -> Generator[Segment | Probabilities | None, None, None]:
        if not len(splice.samples):
            return
        total = len(splice.samples) / SAMPLE_RATE
        with engine.submit(Recording(splice.samples, context, language, Client(total))) as recording:
            if language is None:
                recording.wait(lambda: recording.probabilities is not None)
                if recording.error is not None:
                    raise recording.error
                yield recording.probabilities
            with tqdm(total=total, unit="s", unit_scale=True, disable=not log_progress) as bar:
                for progress in recording.follow():
                    bar.update((total if progress.done else min(progress.seconds, total)) - bar.n)
                    yield from map(splice.restore, progress.segments)

    # The generator that detects is the one that the caller gets, so dropping it unread cancels the request too.
    segments = run()
    probabilities = next(segments) if language is None else None
    return cast(Generator[Segment, None, None], segments), cast(Probabilities | None, probabilities)
