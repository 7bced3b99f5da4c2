"""How far merged padding moves int8 Whisper from its own results on the full window.

    python benchmarks/transcription/padding.py SPEECH... --size base
    python benchmarks/transcription/padding.py SPEECH... --size base --seconds 2 --groups 2 4 8

Each SPEECH is a folder of clips with a metadata.csv. --groups tries other sizes than the engine's own.
Both sides read the full window's transcript.
"""

from __future__ import annotations

import argparse
import csv
import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from clips import print_header, print_row
from torch import Tensor

import shardwright as sw
from shardwright.common.merged_padding import Grouping
from shardwright.speech.audio import SAMPLE_RATE, load_audio
from shardwright.speech.vad.windows import Window
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.decoding.words import add_words

KL_TARGET = 0.005
AGREEMENT_TARGET = 0.97
WORD_TOLERANCE = 0.1 + 1e-6
LONG_ENOUGH = 2  # Seconds. The language of a shorter clip is a guess on any window.


@dataclass
class Reading:
    """What the model makes of one clip and its transcript."""

    positions: int
    logprobs: tuple[Tensor, Tensor]  # With timestamps, and without.
    language: int
    times: np.ndarray


@torch.inference_mode()
def read(engine: sw.WhisperEngine, grouping: Grouping | None, samples: np.ndarray, text: sw.Transcript) -> Reading:
    runtime, context, language = (
        engine.model.runtime,
        engine.model.context({"word_timestamps": True}),
        str(text.language),
    )
    vocabulary = context.vocabulary
    runtime.grouping = grouping
    (encoded,) = runtime.encode(context.features(samples)[None])
    slots = runtime.slots()
    slot = slots.add([encoded])

    segments = [segment for segment in text.segments if segment.seek == text.segments[0].seek]
    tokens = [token for segment in segments for token in segment.tokens]
    logprobs = []
    for timestamps in (True, False):
        prompt = vocabulary.prompt(language, "transcribe", timestamps)
        slots.truncate(slot)
        text = tokens if timestamps else vocabulary.text_tokens(tokens)
        (logits,), _ = slots.feed(slot, torch.tensor([prompt + text]))
        logprobs.append(logits[len(prompt) - 1 :].log_softmax(1))
    search = Search(context=context, features=lambda: context.features(samples), language=language, encoded=encoded)
    forced_pass = functools.partial(slots.queries, slot.start, context.heads_by_layer)
    timed = add_words(segments, [0.0] * len(tokens), None, search, forced_pass, Window(0, samples)) if segments else []
    times = np.array([time for segment in timed for word in segment.words for time in (word.start, word.end)])
    detected = int(logits[0, list(vocabulary.languages.values())].argmax())
    return Reading(len(encoded.states), tuple(logprobs), detected, times)


class Tally:
    """One grouping on one folder."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self.divergences: tuple[list[float], list[float]] = ([], [])
        self.languages: list[bool] = []
        self.times: list[bool] = []

    def add(self, full: Reading, merged: Reading, seconds: float) -> None:
        self.positions.append(merged.positions)
        for found, p, q in zip(self.divergences, full.logprobs, merged.logprobs, strict=True):
            found += (p.exp() * (p - q)).sum(1).tolist()
        self.languages += [full.language == merged.language] * (seconds > LONG_ENOUGH)
        self.times += (np.abs(full.times - merged.times) <= WORD_TOLERANCE).tolist()

    def cells(self) -> list[str]:
        divergences = [np.mean(found) for found in self.divergences]
        shares = [np.mean(found) if found else None for found in (self.languages, self.times)]
        met = max(divergences) <= KL_TARGET and all(share is None or share >= AGREEMENT_TARGET for share in shares)
        return [
            f"{np.mean(self.positions):.0f}",
            *(f"{divergence:.4f}" for divergence in divergences),
            *("" if share is None else f"{share:.1%}" for share in shares),
            "met" if met else "missed",
        ]


def measure(engine: sw.WhisperEngine, groupings: dict[str, Grouping], folder: Path, most: int, seconds: float) -> None:
    with (folder / "metadata.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    count = min(most, len(rows))
    tallies = {name: Tally() for name in groupings}
    for row in (rows[index * len(rows) // count] for index in range(count)):
        samples = load_audio(folder / row["file_name"])[: round(seconds * SAMPLE_RATE)]
        engine.model.runtime.grouping = None
        text = engine.transcribe(samples, row.get("language", "en"), temperature=0, energy_gate=False)
        full = read(engine, None, samples, text)
        for name, grouping in groupings.items():
            tallies[name].add(full, read(engine, grouping, samples, text), len(samples) / SAMPLE_RATE)
    for name, tally in tallies.items():
        print_row(f"{folder.name}, {count} clips", name, *tally.cells())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path, nargs="+")
    parser.add_argument("--size", default="base")
    parser.add_argument("--clips", type=int, default=1000, help="the most from each folder")
    parser.add_argument("--seconds", type=float, default=30, help="how much of each clip to keep")
    parser.add_argument("--groups", type=int, nargs="+", default=[])
    arguments = parser.parse_args()
    engine = sw.WhisperEngine.from_pretrained(arguments.size, "cpu", quantize="int8")
    own = engine.model.runtime.grouping
    groupings = {f"Groups of {size}": replace(own, sizes={0: size}) for size in arguments.groups} or {"default": own}
    columns = ["Positions", "KL with timestamps", "KL without", "Same language", "Word times within 0.1 s", "Targets"]
    print_header(f"whisper-{arguments.size}", "Grouping", *columns)
    for folder in arguments.speech:
        measure(engine, groupings, folder, arguments.clips, arguments.seconds)


if __name__ == "__main__":
    main()
