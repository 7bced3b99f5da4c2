"""CPU transcription beside faster-whisper, OpenVINO GenAI and transformers, taking turns on the same files.

    sh benchmarks/transcription/peers.sh FOLDER
    python benchmarks/transcription/speed.py FOLDER CLIPS --size base

CLIPS is an audiofolder of English clips under 30 s. All but transformers run int8 weights. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from clips import Clip, print_header, print_row, read_clips, word_error_rate
from floor import Floor
from tokenizers import Tokenizer

import shardwright as sw
from shardwright.engine.runtime.manifest import Export
from shardwright.kernels.processor import instruction_set, processor_name
from shardwright.speech.audio import SAMPLE_RATE, load_audio

OURS, EAGER, FASTER = "Shardwright", "Shardwright, eager", "faster-whisper"
OPENVINO, STOCK = "OpenVINO GenAI", "transformers fp32"
Ask = Callable[[str, int, str], dict[str, Any]]


class Benchmark:
    def __init__(self, folder: Path, speech: Path, size: str, count: int, threads: int) -> None:
        self.speech, self.clips, self.threads = speech, read_clips(speech, count), threads
        hub_name, stem, peers = (
            f"openai/whisper-{size}",
            folder / "models" / f"whisper-{size}",
            folder / "peers/bin/python",
        )
        export = Path(f"{stem}-shardwright")
        if not export.exists():
            sw.WhisperEngine.from_pretrained(hub_name, "cpu", quantize="int8", compile=True).export(export)
        self.commands = {
            OURS: (sys.executable, export),
            EAGER: (sys.executable, hub_name),
            STOCK: (sys.executable, hub_name),
            FASTER: (peers, f"{stem}-ct2"),
            OPENVINO: (peers, f"{stem}-openvino"),
        }
        self.tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
        self.floor = Floor(Export(export).shape, threads)
        print(f"{hub_name} on {threads} threads of {processor_name()} ({instruction_set()}). {self.floor}")

    @contextlib.contextmanager
    def worker(self, name: str) -> Iterator[Ask]:
        python, model = self.commands[name]
        command = [python, Path(__file__).with_name("worker.py"), name, model, str(self.threads)]
        quiet = {"CI": "true", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment = {**os.environ, **quiet, "OMP_NUM_THREADS": str(self.threads)}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as child:

            def ask(*request: Any) -> dict[str, Any]:
                print(json.dumps(request), file=child.stdin, flush=True)
                return json.loads(child.stdout.readline())

            yield ask

    def race(self, title: str, entries: list[tuple[str, str]], clips: list[Clip], beams: int, windows: float) -> None:
        """Each (contender, mode) transcribes each clip in turn."""
        answers: dict[tuple[str, str], list[dict[str, Any]]] = {entry: [] for entry in entries}
        with contextlib.ExitStack() as stack:
            workers = {name: stack.enter_context(self.worker(name)) for name in dict(entries)}
            for name, mode in entries:
                workers[name](self.clips[0].path, beams, mode)
            for clip, (name, mode) in itertools.product(clips, entries):
                time.sleep(0.05)  # The last contender's threads stop spinning.
                answers[name, mode].append(workers[name](clip.path, beams, mode))
        seconds = {entry: sum(answer["seconds"] for answer in found) for entry, found in answers.items()}
        ours = min(value for (name, _), value in seconds.items() if name == OURS)
        print_header(title, "Seconds a file", "Times our best", "Share of floor", "Text tokens", "WER %")
        for (name, mode), found in answers.items():
            texts, took = [answer["text"] for answer in found], seconds[name, mode]
            tokens = sum(len(self.tokenizer.encode(text, add_special_tokens=False)) for text in texts)
            share = self.floor.seconds(windows, tokens, 8 if mode == "batched" else 1) / took
            label = name if mode == "clip" else f"{name}, {mode}"
            cells = (f"{took / len(clips):.3f}", f"{took / ours:.2f}", f"{share:.0%}", tokens)
            print_row(label, *cells, word_error_rate(clips, texts))

    def greedy(self) -> None:
        entries = [(name, "clip") for name in (OURS, EAGER, OPENVINO, FASTER, STOCK)]
        self.race("Greedy", entries, self.clips, 1, len(self.clips))

    def beams(self) -> None:
        self.race("Beam 5", [(OURS, "clip"), (FASTER, "clip")], self.clips, 5, len(self.clips))

    def long(self, modes: tuple[str, ...] = ("sequential", "batched")) -> None:
        """Ten minutes: the clips end to end, again and again, half a second apart."""
        pieces, texts = [], []
        for clip in itertools.cycle(read_clips(self.speech)):
            pieces += [load_audio(clip.path), np.zeros(SAMPLE_RATE // 2, np.float32)]
            texts.append(clip.text)
            if (duration := sum(map(len, pieces)) / SAMPLE_RATE) >= 600:
                break
        with tempfile.TemporaryDirectory() as folder:
            with wave.open(f"{folder}/long.wav", "wb") as file:
                file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
                file.writeframes((np.concatenate(pieces) * 32767).astype("<i2").tobytes())
            entries = [(name, mode) for mode in modes for name in (OURS, FASTER)]
            self.race("Ten minutes", entries, [Clip(f"{folder}/long.wav", " ".join(texts))], 1, duration / 30)

    def long_batched(self) -> None:
        self.long(("batched",))

    def start(self) -> None:
        """From a new process to the first clip's text, with the files in the system's cache."""
        runs: dict[str, list[tuple[float, int]]] = {OURS: [], FASTER: []}
        for _, name in itertools.product(range(4), runs):
            began = time.perf_counter()
            with self.worker(name) as ask:
                peak = ask(self.clips[0].path, 1, "clip")["peak"]
                runs[name].append((time.perf_counter() - began, peak))
        medians = {
            name: [statistics.median(column) for column in zip(*found[1:], strict=True)] for name, found in runs.items()
        }
        print_header("New process", "Seconds to text", "Times faster-whisper's", "Peak MB", "Times faster-whisper's")
        for name, (took, peak) in medians.items():
            their_time, their_peak = medians[FASTER]
            print_row(name, f"{took:.2f}", f"{took / their_time:.2f}", f"{peak / 1e6:.0f}", f"{peak / their_peak:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--size", default="base")
    parser.add_argument("--clips", type=int, default=10)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parts = ["greedy", "beams", "long", "start"]
    parser.add_argument("--parts", nargs="*", choices=[*parts, "long_batched"], default=parts)
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.folder, arguments.speech, arguments.size, arguments.clips, arguments.threads)
    for part in arguments.parts:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
