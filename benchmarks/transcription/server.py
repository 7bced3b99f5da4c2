"""`shardwright serve` under concurrent clients: throughput, latency and memory.

    python benchmarks/transcription/server.py CLIPS --peer FOLDER/models/whisper-base-ct2
    python benchmarks/transcription/server.py CLIPS --parts memory --size tiny

CLIPS is an audiofolder of English clips, and peers.sh makes FOLDER. Each client sends its next clip when the last is
answered. The clients run on the same cores as the server. faster-whisper's clients are threads that call it directly,
so it pays for no HTTP. Everyone runs int8 weights, greedily, with timestamps and retries, and is told the language.
Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import openai
from clips import Clip, print_header, print_row, read_clips, word_error_rate
from worker import without_torch

import shardwright as sw
from shardwright.speech.audio import audio_seconds

TARGET = 0.9

Transcribe = Callable[[str], str]


class Round(NamedTuple):
    """One contender's work on all the clips."""

    seconds: float
    texts: Sequence[str]
    latencies: Sequence[float]


@contextlib.contextmanager
def served(size: str, threads: int) -> Iterator[tuple[Transcribe, int]]:
    """OpenAI's client on a new server, and that server's process id."""
    flags = [
        f"--model={size}",
        "--device=cpu",
        "--quantize=int8",
        f"--threads={threads}",
        "--host=127.0.0.1",
        "--port=0",
    ]
    command = [sys.executable, "-m", "shardwright", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            for line in child.stderr:
                if line.startswith("Listening on "):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("The server did not start.")
            client = openai.OpenAI(base_url=line.split()[-1], api_key="unused", max_retries=0)
            create = client.audio.transcriptions.create
            yield lambda path: create(model="whisper-1", file=Path(path), language="en").text, child.pid
        finally:
            child.terminate()


def faster_whisper(folder: Path, workers: int, threads: int, paths: Sequence[str], clients: int) -> Round:
    """For a process of its own, where torch's OpenMP threads cannot slow it."""
    without_torch()
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=threads, num_workers=workers)

    def transcribe(path: str) -> str:
        return "".join(segment.text for segment in model.transcribe(path, "en", beam_size=1, best_of=1)[0])

    with_clients(transcribe, paths[:workers], workers)
    return with_clients(transcribe, paths, clients)


def with_clients(transcribe: Transcribe, paths: Sequence[str], clients: int) -> Round:
    def timed(path: str) -> tuple[str, float]:
        sent = time.perf_counter()
        return transcribe(path), time.perf_counter() - sent

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        texts, latencies = zip(*pool.map(timed, paths), strict=True)
    return Round(time.perf_counter() - began, texts, latencies)


def in_one_call(engine: sw.WhisperEngine, paths: Sequence[str]) -> Round:
    began = time.perf_counter()
    texts = [transcript.text for transcript in engine.transcribe_many(paths, language="en")]
    return Round(time.perf_counter() - began, texts, ())


def speed(arguments: argparse.Namespace, clips: list[Clip]) -> None:
    """Ours take turns, after a batch to warm up. faster-whisper has one round in each way of sharing the cores."""
    paths = [clip.path for clip in clips]
    clients = arguments.clients
    engine = sw.WhisperEngine.from_pretrained(arguments.size, "cpu", quantize="int8")
    library: list[Round] = []
    server: list[Round] = []
    with served(arguments.size, arguments.threads) as (transcribe, _):
        in_one_call(engine, paths[:clients])
        with_clients(transcribe, paths[:clients], clients)
        for _ in range(arguments.rounds):
            library.append(in_one_call(engine, paths))
            server.append(with_clients(transcribe, paths, clients))
    audio = sum(map(audio_seconds, paths))

    def report(name: str, rounds: list[Round]) -> None:
        seconds = statistics.median(one.seconds for one in rounds)
        share = statistics.median(one.seconds for one in library) / seconds
        goal = f" ({TARGET:.0%}: {'met' if share >= TARGET else 'missed'})" if rounds is server else ""
        latencies = [latency for one in rounds for latency in one.latencies]
        waits = [f"{measure(latencies):.2f}" if latencies else "" for measure in (statistics.median, max)]
        print_row(name, f"{audio / seconds:.1f}", f"{share:.0%}{goal}", *waits, word_error_rate(clips, rounds[0].texts))

    title = f"{clients} clients, {len(clips)} clips, {audio:.0f} s"
    print_header(title, "Times real time", "Share", "Median latency, s", "Worst, s", "WER %")
    report("`transcribe_many`", library)
    report("`shardwright serve`", server)
    for workers in sorted({1, arguments.threads}) if arguments.peer else ():
        threads = arguments.threads // workers
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(faster_whisper, arguments.peer, workers, threads, paths, clients).result()
        report(f"faster-whisper, num_workers={workers}, cpu_threads={threads}", [found])


def memory(arguments: argparse.Namespace, clips: list[Clip]) -> None:
    paths = itertools.cycle(clip.path for clip in clips)
    step = max(arguments.requests // 5, 1)
    print_header("Requests", "Resident MB", "Threads", "Open files")
    with served(arguments.size, arguments.threads) as (transcribe, pid):
        for done in range(step, arguments.requests + 1, step):
            with_clients(transcribe, list(itertools.islice(paths, step)), arguments.clients)
            status = dict(re.findall(r"(\w+):\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))
            files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            print_row(done, f"{int(status['VmRSS']) * 1024 / 1e6:.0f}", status["Threads"], files)


def main() -> None:
    import torch  # Not at the top, which faster-whisper's process runs too.

    from shardwright.common.cpu import instruction_set, processor_name
    from shardwright.speech.kernels.native.library import library_path

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--size", default="base")
    parser.add_argument("--peer", type=Path, help="the same model, converted for faster-whisper")
    parser.add_argument("--clips", type=int, default=40)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=1000, help="for the part memory")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--parts", nargs="+", choices=["speed", "memory"], default=["speed"])
    arguments = parser.parse_args()
    library_path()  # Missing or stale kernels must not be timed as ours.
    torch.set_num_threads(arguments.threads)
    print(f"whisper-{arguments.size} on {arguments.threads} threads of {processor_name()} ({instruction_set()}).")
    for part in arguments.parts:
        {"speed": speed, "memory": memory}[part](arguments, read_clips(arguments.speech, arguments.clips))


if __name__ == "__main__":
    main()
