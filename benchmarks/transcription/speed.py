"""CPU transcription beside faster-whisper, OpenVINO GenAI, whisper.cpp and transformers, taking turns on each file.

    sh benchmarks/transcription/peers.sh FOLDER
    python benchmarks/transcription/speed.py FOLDER CLIPS --size base
    python benchmarks/transcription/speed.py FOLDER CLIPS --parts greedy --contenders faster-whisper whisper.cpp-cut
    python benchmarks/transcription/speed.py FOLDER CLIPS --parts released --released CHECKOUT_OF_A_RELEASE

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
from typing import NamedTuple

import numpy as np
import torch
from clips import Clip, print_header, print_row, read_clips, word_error_rate
from floor import Floor
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from worker import MODES

import shardwright as sw
from shardwright.common.cpu import can_run, instruction_set, processor_name
from shardwright.speech.audio import SAMPLE_RATE, load_audio
from shardwright.speech.kernels.native.library import library_path
from shardwright.speech.whisper.model import Shape

OURS = "ours"
LABELS = {
    OURS: "Shardwright",
    "full-windows": "Shardwright on full windows",
    "torch": "Shardwright on torch's operators",
    "export": "Shardwright from an export",
    "released": "The earlier release",
    "faster-whisper": "faster-whisper",
    "openvino": "OpenVINO GenAI",
    "whisper.cpp": "whisper.cpp",
    "whisper.cpp-cut": "whisper.cpp, audio_ctx cut to the clip",
    "transformers": "transformers fp32",
}
PEER_FORMATS = {"faster-whisper": "ct2", "openvino": "openvino", "whisper.cpp": "ggml", "whisper.cpp-cut": "ggml"}

# The least that each contender's time should be over ours: with AVX2 alone, and with VNNI.
Targets = dict[str, tuple[float, float]]
GREEDY_TARGETS: Targets = {
    "faster-whisper": (5.5, 7),
    "openvino": (4, 4),
    "whisper.cpp": (8, 8),
    "whisper.cpp-cut": (2.5, 2.5),
}
BEAM_TARGETS: Targets = {"faster-whisper": (4.5, 6)}
RELEASED_TARGETS: Targets = {"released": (0.95, 0.95)}
FLOOR_TARGET = 0.6
LANES_TARGET = 0.85


class Answer(NamedTuple):
    text: str
    seconds: float
    peak: int


class Result(NamedTuple):
    """One contender's work on all the files."""

    seconds: float
    tokens: int
    error_rate: str


Ask = Callable[[str, int, str], Answer]
Entry = tuple[str, str]
"""A contender and a mode."""


@contextlib.contextmanager
def start_worker(python: str | Path, name: str, model: str | Path, threads: int, **variables: str) -> Iterator[Ask]:
    """One of worker.py's contenders, in a process of its own."""
    command = [python, Path(__file__).with_name("worker.py"), name, model, str(threads)]
    quiet = {"CI": "true", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment = {**os.environ, **quiet, "OMP_NUM_THREADS": str(threads), **variables}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:

        def ask(path: str, beams: int, mode: str) -> Answer:
            print(json.dumps([path, beams, mode]), file=child.stdin, flush=True)
            if not (line := child.stdout.readline()):
                sys.exit(f"{name} stopped with status {child.wait()}.")
            return Answer(**json.loads(line))

        yield ask


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, size: str) -> None:
        self.arguments = arguments
        self.clips = read_clips(arguments.speech, arguments.clips)
        self.hub_name = f"openai/whisper-{size}"
        self.stem = arguments.folder.resolve() / "models" / f"whisper-{size}"
        self.tokenizer = Tokenizer.from_file(hf_hub_download(self.hub_name, "tokenizer.json"))
        print(f"\n{self.hub_name} on {arguments.threads} threads of {processor_name()} ({instruction_set()}).")

    def chosen(self, *names: str) -> list[str]:
        """Ours, and those of `names` that were asked for."""
        return [OURS, *(name for name in names if name in self.arguments.contenders)]

    @contextlib.contextmanager
    def worker(self, name: str, model: str | None = None) -> Iterator[Ask]:
        python = sys.executable
        if name in PEER_FORMATS:
            python = self.arguments.folder / "peers/bin/python"
            model = f"{self.stem}-{PEER_FORMATS[name]}"
        source = {"PYTHONPATH": str(self.arguments.released.resolve() / "src")} if name == "released" else {}
        with start_worker(python, name, model or self.hub_name, self.arguments.threads, **source) as ask:
            yield ask

    def take_turns(self, entries: list[Entry], clips: list[Clip], beams: int) -> dict[Entry, list[Answer]]:
        """After one clip to warm up, each entry transcribes each clip in turn."""
        answers: dict[Entry, list[Answer]] = {entry: [] for entry in entries}
        with contextlib.ExitStack() as stack:
            workers = {name: stack.enter_context(self.worker(name)) for name in dict(entries)}
            for name, mode in entries:
                workers[name](self.clips[0].path, beams, mode)
            for clip, (name, mode) in itertools.product(clips, entries):
                time.sleep(0.05)  # The last contender's threads stop spinning.
                answers[name, mode].append(workers[name](clip.path, beams, mode))
        return answers

    def race(self, entries: list[Entry], clips: list[Clip], beams: int) -> dict[Entry, Result]:
        return {entry: self.sum_up(clips, found) for entry, found in self.take_turns(entries, clips, beams).items()}

    def sum_up(self, clips: list[Clip], answers: list[Answer]) -> Result:
        texts = [answer.text for answer in answers]
        tokens = sum(len(self.tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        return Result(sum(answer.seconds for answer in answers), tokens, word_error_rate(clips, texts))

    def short(self, title: str, names: list[str], beams: int, targets: Targets, mode: str = "clip") -> None:
        results = self.race([(name, mode) for name in names], self.clips, beams)
        print_header(title, "Seconds a file", "Times ours", "Target", "Text tokens", "WER %")
        for (name, _), result in results.items():
            ratio = result.seconds / results[OURS, mode].seconds
            goal = verdict(ratio, targets[name][can_run("avx512_vnni")], "g") if name in targets else ""
            took = f"{result.seconds / len(self.clips):.3f}"
            print_row(LABELS[name], took, f"{ratio:.2f}", goal, result.tokens, result.error_rate)

    def greedy(self) -> None:
        self.short("Greedy", self.chosen("full-windows", "torch", *PEER_FORMATS, "transformers"), 1, GREEDY_TARGETS)

    def beams(self) -> None:
        self.short("Beam 5", self.chosen("faster-whisper"), 5, BEAM_TARGETS)

    def released(self) -> None:
        self.short("Greedy", [OURS, "released"], 1, RELEASED_TARGETS)
        self.short("No language given", [OURS, "released"], 1, RELEASED_TARGETS, "detect")
        self.short("Beam 5", [OURS, "released"], 5, RELEASED_TARGETS)
        self.long(("default", "chunked"), "released")

    def long(self, modes: tuple[str, ...] = tuple(MODES), peer: str | None = None) -> None:
        """Ten minutes, in each mode's median round. A peer's default is sequential, so it runs only once."""
        names = [OURS, peer] if peer else self.chosen("faster-whisper")
        entries = [(name, mode) for mode in modes for name in names if name == OURS or mode != "sequential"]
        config = json.loads(Path(hf_hub_download(self.hub_name, "config.json")).read_text())
        floor = Floor(Shape.from_config(config, self.hub_name), self.arguments.threads)
        print(f"\n{floor}")
        with tempfile.TemporaryDirectory() as folder:
            clip, duration = ten_minutes(self.arguments.speech, f"{folder}/long.wav")
            answers = self.take_turns(entries, [clip] * self.arguments.rounds, 1)
        results = {
            entry: self.sum_up([clip], [sorted(rounds, key=lambda answer: answer.seconds)[(len(rounds) - 1) // 2]])
            for entry, rounds in answers.items()
        }
        print_header("Ten minutes", "Seconds", "Times ours", "Share of floor", "Target", "Text tokens", "WER %")
        for (name, mode), result in results.items():
            is_batched = mode == "chunked" or (name, mode) == (OURS, "default")
            share = floor.seconds(duration / 30, result.tokens, 8 if is_batched else 1) / result.seconds
            ratio = result.seconds / results[OURS, mode].seconds
            goal = verdict(share, FLOOR_TARGET, ".0%") if name == OURS else ""
            cells = (f"{result.seconds:.1f}", f"{ratio:.2f}", f"{share:.0%}", goal, result.tokens, result.error_rate)
            print_row(f"{LABELS[name]}, {mode}", *cells)
        if {"default", "chunked"} <= set(modes):
            share = results[OURS, "chunked"].seconds / results[OURS, "default"].seconds
            print(f"\nThe default has {share:.0%} of chunked mode's speed ({verdict(share, LANES_TARGET, '.0%')}).")

    def batched(self) -> None:
        self.long(("default", "chunked"))

    def sequential(self) -> None:
        self.long(("sequential",))

    def start(self) -> None:
        """From a new process to the first clip's text, with the files in the system's cache."""
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in self.chosen("export", "faster-whisper")}
        with tempfile.TemporaryDirectory() as folder:
            models = {"export": f"{folder}/export"}
            if "export" in runs:
                sw.WhisperEngine.from_pretrained(self.hub_name, "cpu", quantize="int8").export(models["export"])
            for _, name in itertools.product(range(4), runs):
                began = time.perf_counter()
                with self.worker(name, models.get(name)) as ask:
                    peak = ask(self.clips[0].path, 1, "clip").peak
                    runs[name].append((time.perf_counter() - began, peak))
        print_header("New process", "Seconds to text", "Peak MB")
        for name, found in runs.items():
            took, peak = (statistics.median(column) for column in zip(*found[1:], strict=True))
            print_row(LABELS[name], f"{took:.2f}", f"{peak / 1e6:.0f}")


def verdict(value: float, target: float, style: str) -> str:
    """The target and whether it is met. Only x86-64 has targets."""
    if not can_run("avx2"):
        return ""
    return f"{target:{style}}: {'met' if value >= target else 'missed'}"


def ten_minutes(speech: Path, path: str, times: int = 1) -> tuple[Clip, float]:
    """Write the clips end to end, again and again, half a second apart. Also returns the seconds."""
    pieces = []
    texts = []
    for clip in itertools.cycle(read_clips(speech)):
        pieces += [load_audio(clip.path), np.zeros(SAMPLE_RATE // 2, np.float32)]
        texts.append(clip.text)
        if (duration := sum(map(len, pieces)) / SAMPLE_RATE) >= 600 * times:
            break
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((np.concatenate(pieces) * 32767).astype("<i2").tobytes())
    return Clip(path, " ".join(texts)), duration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--size", default="base")
    parser.add_argument("--clips", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3, help="for ten minutes")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parts = ["greedy", "beams", "long", "start"]
    parser.add_argument("--parts", nargs="+", choices=[*parts, "batched", "sequential", "released"], default=parts)
    names = [name for name in LABELS if name != "released"]
    parser.add_argument("--contenders", nargs="+", choices=names, default=names, help="ours always runs")
    parser.add_argument("--released", type=Path, help="a checkout of an earlier release, for the part released")
    arguments = parser.parse_args()
    if "released" in arguments.parts and not (arguments.released and (arguments.released / "src/shardwright").is_dir()):
        parser.error("the part released needs --released to name a checkout")
    library_path()  # Missing or stale kernels must not be timed as ours.
    benchmark = Benchmark(arguments, arguments.size)
    for part in arguments.parts:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
