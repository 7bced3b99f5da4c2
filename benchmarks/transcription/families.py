"""Parakeet and Granite beside our Whispers, ONNX Runtime, OpenVINO and their stock models.

    sh benchmarks/transcription/peers.sh FOLDER parakeet
    python benchmarks/transcription/families.py FOLDER SPEECH --parts short long memory accuracy hotwords

SPEECH holds the audiofolders librispeech, fleurs, recordings and nonspeech. Ours run with no options but the language.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from clips import Clip, print_header, print_row, read_clips, word_error_rate
from floor import ParakeetFloor
from huggingface_hub import hf_hub_download
from speed import Answer, Ask, start_worker, ten_minutes, verdict
from tokenizers import Tokenizer

import shardwright as sw
from shardwright.common.cpu import instruction_set, processor_name
from shardwright.speech.audio import audio_seconds
from shardwright.speech.kernels.native.library import library_path
from shardwright.speech.text import error_rates
from shardwright.store.names import full_model_name

PEERS = ["onnxruntime-parakeet", "openvino-parakeet"]
TIMES_TURBO = {"parakeet": 6.5, "granite": 8}
TIMES_PEERS = 1.5
FLOOR_TARGET = 0.7


class Families:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.librispeech = arguments.speech / "librispeech"
        print(f"{arguments.threads} threads of {processor_name()} ({instruction_set()}).")

    @contextlib.contextmanager
    def worker(self, name: str) -> Iterator[Ask]:
        """A peer, one of our models by its name, or such a one's stock model as "stock:NAME"."""
        folder = self.arguments.folder.resolve()
        command = (sys.executable, "stock" if ":" in name else "defaults", full_model_name(name.split(":")[-1]))
        if name in PEERS:
            command = (folder / "peers/bin/python", name, folder / "models/parakeet")
        with start_worker(*command, self.arguments.threads) as ask:
            ask(read_clips(self.librispeech)[0].path, 1, "en")
            yield ask

    def race(self, title: str, clips: list[Clip]) -> None:
        """Each contender transcribes each clip in turn."""
        answers: dict[str, list[Answer]] = {name: [] for name in self.arguments.contenders}
        with contextlib.ExitStack() as stack:
            workers = {name: stack.enter_context(self.worker(name)) for name in answers}
            for clip in clips:
                for name, ask in workers.items():
                    time.sleep(0.05)  # The last contender's threads stop spinning.
                    answers[name].append(ask(clip.path, 1, "en"))
        seconds = {name: sum(answer.seconds for answer in found) for name, found in answers.items()}
        lengths = [audio_seconds(clip.path) for clip in clips]
        print_header(
            title, "Seconds a file", "Times real time", "Times turbo's speed", "Times Parakeet's time", "WER %"
        )
        for name, took in seconds.items():
            faster = ratio(seconds.get("turbo"), took, TIMES_TURBO.get(name))
            slower = ratio(took, seconds.get("parakeet"), TIMES_PEERS if name in PEERS else None)
            rate = word_error_rate(clips, [answer.text for answer in answers[name]])
            print_row(name, f"{took / len(clips):.3f}", f"{sum(lengths) / took:.1f}", faster, slower, rate)
        if "parakeet" in answers:
            self.print_floor(lengths, answers["parakeet"])

    def print_floor(self, lengths: list[float], answers: list[Answer]) -> None:
        name = full_model_name("parakeet")
        floor = ParakeetFloor(
            json.loads(Path(hf_hub_download(name, "config.json")).read_text()), self.arguments.threads
        )
        tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        tokens = [len(tokenizer.encode(answer.text)) for answer in answers]
        share = sum(map(floor.seconds, lengths, tokens)) / sum(answer.seconds for answer in answers)
        print(f"\nParakeet: {share:.0%} of the floor ({verdict(share, FLOOR_TARGET, '.0%')}). {floor.ceilings}")

    def short(self) -> None:
        self.race("Short clips", read_clips(self.librispeech, self.arguments.clips))

    def long(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.race("Ten minutes", [ten_minutes(self.librispeech, f"{folder}/long.wav")[0]])

    def memory(self) -> None:
        print_header("Peak MB, loading included", "Ten minutes", "100 minutes")
        with tempfile.TemporaryDirectory() as folder:
            clips = [ten_minutes(self.librispeech, f"{folder}/{times}.wav", times)[0] for times in (1, 10)]
            for name in self.arguments.contenders:
                with self.worker(name) as ask:
                    print_row(name, *(f"{ask(clip.path, 1, 'en').peak / 1e6:.0f}" for clip in clips))

    def accuracy(self) -> None:
        """A stock model is given each recording whole, with no detector."""
        sets = ["librispeech", "fleurs", "recordings"]
        print_header("WER % (errors)", *sets, "Sounds given text")
        for name in self.arguments.contenders:
            with self.worker(name) as ask:
                rates = [pooled_errors(ask, self.arguments.speech / each) for each in sets]
                sounds = [ask(clip.path, 1, "auto").text for clip in read_clips(self.arguments.speech / "nonspeech")]
            print_row(name, *rates, f"{sum(bool(text.strip()) for text in sounds)} of {len(sounds)}")

    def hotwords(self) -> None:
        """The hotwords are the words of five letters or more that occur once in all the texts, in a clip or not."""
        clips = read_clips(self.librispeech)
        words = [word for clip in clips for word in clip.text.lower().split()]
        rare = sorted(word for word in words if len(word) >= 5 and words.count(word) == 1)
        print_header(f"{len(rare)} hotwords", "Missed", "Written where not said", "WER %", "Seconds")
        for name in TIMES_TURBO.keys() & self.arguments.contenders:
            engine = sw.SpeechEngine.from_pretrained(name)
            for hotwords in (None, ", ".join(rare)):
                began = time.perf_counter()
                texts = [each.text for each in engine.transcribe_many([clip.path for clip in clips], hotwords=hotwords)]
                took = time.perf_counter() - began
                said, written = (
                    {(index, word) for index, text in enumerate(side) for word in re.findall(r"[\w']+", text.lower())}
                    for side in ([clip.text for clip in clips], texts)
                )
                wrong = [sum(word in rare for _, word in pairs) for pairs in (said - written, written - said)]
                print_row(
                    name + (" with them" if hotwords else ""), *wrong, word_error_rate(clips, texts), f"{took:.1f}"
                )


def pooled_errors(ask: Ask, folder: Path) -> str:
    with (folder / "metadata.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["file_name"], row["text"], row.get("language") or "en") for row in csv.DictReader(file)]
    each = [error_rates.compare(text, ask(str(folder / name), 1, code).text, code)[0] for name, text, code in rows]
    errors = error_rates.Errors(*map(sum, zip(*each, strict=True)))
    return f"{100 * errors.wer:.1f} ({errors.word_errors} of {errors.words})"


def ratio(over: float | None, under: float | None, target: float | None) -> str:
    if over is None or under is None:
        return ""
    return f"{over / under:.2f}" + (f" ({verdict(over / under, target, 'g')})" if target else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--clips", type=int, default=20)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parts = ["short", "long", "memory", "accuracy", "hotwords"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:2])
    names = [*TIMES_TURBO, "turbo", *PEERS]
    parser.add_argument("--contenders", nargs="+", default=names, help="these, any model's name, or stock:NAME")
    arguments = parser.parse_args()
    library_path()  # Missing or stale kernels must not be timed as ours.
    families = Families(arguments)
    for part in arguments.parts:
        getattr(families, part)()


if __name__ == "__main__":
    main()
