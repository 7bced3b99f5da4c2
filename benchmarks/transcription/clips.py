"""The speech that the benchmarks run on, and the error rate of a transcription of it."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwright.speech.text.error_rates import compare


class Clip(NamedTuple):
    path: str
    text: str


def read_clips(folder: Path, count: int | None = None) -> list[Clip]:
    """`count` clips, spread evenly over an audiofolder of English speech."""
    with (folder / "metadata.csv").open(encoding="utf-8", newline="") as file:
        clips = [Clip(str(folder / row["file_name"]), row["text"]) for row in csv.DictReader(file)]
    count = min(count or len(clips), len(clips))
    return [clips[index * len(clips) // count] for index in range(count)]


def word_error_rate(clips: Sequence[Clip], texts: Sequence[str]) -> str:
    """The pooled rate in per cent, with a 95% bootstrap interval over clips if there are several."""
    counts = np.array([compare(clip.text, text, "en")[0][:2] for clip, text in zip(clips, texts, strict=True)])
    rate = f"{100 * counts[:, 0].sum() / counts[:, 1].sum():.1f}"
    if len(clips) == 1:
        return rate
    errors, words = counts[np.random.default_rng(0).integers(len(clips), size=(2000, len(clips)))].sum(1).T
    low, high = np.percentile(100 * errors / words, [2.5, 97.5])
    return f"{rate} ({low:.1f} to {high:.1f})"


def print_row(*cells: object) -> None:
    """One row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    """The head of a Markdown table."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
