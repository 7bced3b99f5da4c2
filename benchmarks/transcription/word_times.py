"""How far word times are from a corpus's labels, for transcripts and for aligned texts, and what they cost.

    python benchmarks/transcription/word_times.py FOLDER... --models base small turbo parakeet

Each FOLDER has English recordings and a words.csv with the columns file_name, start, end and word. The error is the
mean over the starts and ends of the words that were recognised or, with --align, of all words.
"""

from __future__ import annotations

import argparse
import csv
import difflib
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from clips import print_header, print_row

import shardwright as sw
from shardwright.speech.coverage import word_key


def read_labels(folder: Path) -> dict[Path, list[sw.Word]]:
    labels = defaultdict(list)
    with (folder / "words.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            word = sw.Word(word=row["word"], start=float(row["start"]), end=float(row["end"]), probability=1)
            labels[folder / row["file_name"]].append(word)
    return labels


def errors(labels: list[sw.Word], transcript: sw.Transcript) -> list[float]:
    found = [word for segment in transcript.segments for word in segment.words or ()]
    keys = ([word_key(word.word) for word in side] for side in (labels, found))
    return [
        abs(getattr(labels[first + step], edge) - getattr(found[second + step], edge))
        for first, second, count in difflib.SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks()
        for step in range(count)
        for edge in ("start", "end")
    ]


def measure(engine: sw.SpeechEngine, folder: Path, arguments: argparse.Namespace) -> list[str]:
    found = []
    plain = timed = 0.0
    for path, labels in read_labels(folder).items():
        began = time.perf_counter()
        if arguments.align:
            transcript = engine.align(path, " ".join(word.word for word in labels), "en")
        else:
            transcript = engine.transcribe(path, "en", word_timestamps=True)
        between = time.perf_counter()
        if arguments.cost:
            engine.transcribe(path, "en")
        timed += between - began
        plain += time.perf_counter() - between
        found += errors(labels, transcript)
    within = f"{100 * np.mean(np.less_equal(found, 0.1)):.0f}"
    return [
        str(len(found) // 2),
        f"{1e3 * np.mean(found):.0f}",
        within,
        f"{timed / plain:.2f}" if arguments.cost else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=["base", "small", "turbo", "parakeet"])
    parser.add_argument("--align", action="store_true")
    parser.add_argument("--cost", action="store_true", help="also transcribe each file without word times")
    arguments = parser.parse_args()
    print_header("Model", "Labels", "Words", "Mean error, ms", "Within 100 ms, %", "Times plain text's time")
    for name in arguments.models:
        engine = sw.SpeechEngine.from_pretrained(name)
        engine.transcribe(next(iter(read_labels(arguments.folders[0]))), "en", word_timestamps=True)
        for folder in arguments.folders:
            print_row(name, folder.name, *measure(engine, folder, arguments))


if __name__ == "__main__":
    main()
