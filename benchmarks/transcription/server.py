"""`shardwright serve` under concurrent clients: throughput, latency and memory.

    python benchmarks/transcription/server.py CLIPS --peer FOLDER/models/whisper-base-ct2
    python benchmarks/transcription/server.py CLIPS --parts memory --size tiny
    python benchmarks/transcription/server.py CLIPS --parts mixed --released CHECKOUT_OF_A_RELEASE

CLIPS is an audiofolder of English clips, and peers.sh makes FOLDER. Each client sends its next clip when the last is
answered. The clients run on the same cores as the server. faster-whisper's clients are threads that call it directly,
so it pays for no HTTP. Everyone runs int8 weights, greedily, with timestamps and retries, and is told the language.
Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
import wave
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openai
from clips import Clip, print_header, print_row, read_clips, word_error_rate
from websockets.sync.client import connect
from worker import without_torch

import shardwright as sw
from shardwright.speech.audio import SAMPLE_RATE, audio_seconds, load_audio

TARGET = 0.9
UPLOADS = 16
SHORT_CLIPS = 5
SHORT_TARGET = 4  # Beside the uploads, a short clip takes at most so many times as long as alone.
LIVE_TARGET = 1  # And a live word is at most so many seconds later.
PIECE = SAMPLE_RATE // 4

Transcribe = Callable[[str], str]


class Round(NamedTuple):
    """One contender's work on all the clips."""

    seconds: float
    texts: Sequence[str]
    latencies: Sequence[float]


class Server(NamedTuple):
    client: openai.OpenAI
    pid: int

    def transcribe(self, file: str | bytes) -> str:
        sent = Path(file) if isinstance(file, str) else file
        return self.client.audio.transcriptions.create(model="whisper-1", file=sent, language="en").text


class Load(NamedTuple):
    """What is sent beside the uploads. `work` sends so many `seconds` of audio, and gives its latencies."""

    name: str
    work: Callable[[Server], list[float]]
    seconds: float


@contextlib.contextmanager
def served(size: str, threads: int, checkout: Path | None = None) -> Iterator[Server]:
    """A new server: ours, or that of another `checkout`."""
    environment = os.environ | ({"PYTHONPATH": str(checkout.resolve() / "src")} if checkout else {})
    flags = [
        f"--model={size}",
        "--device=cpu",
        "--quantize=int8",
        f"--threads={threads}",
        "--host=127.0.0.1",
        "--port=0",
    ]
    command = [sys.executable, "-m", "shardwright", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            for line in child.stderr:
                if line.startswith("Listening on "):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("The server did not start.")
            yield Server(openai.OpenAI(base_url=line.split()[-1], api_key="unused", max_retries=0), child.pid)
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
    with served(arguments.size, arguments.threads) as ours:
        transcribe = ours.transcribe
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
    with served(arguments.size, arguments.threads) as ours:
        pid = ours.pid
        for done in range(step, arguments.requests + 1, step):
            with_clients(ours.transcribe, list(itertools.islice(paths, step)), arguments.clients)
            status = dict(re.findall(r"(\w+):\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))
            files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            print_row(done, f"{int(status['VmRSS']) * 1024 / 1e6:.0f}", status["Threads"], files)


def wav(samples: np.ndarray) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()


def short_latency(server: Server, clip: bytes) -> float:
    sent = time.perf_counter()
    server.transcribe(clip)
    return time.perf_counter() - sent


def live_delays(server: Server, samples: np.ndarray) -> list[float]:
    """For each word of audio that is sent as it is spoken, the seconds from its end until it arrives."""
    url = str(server.client.base_url).replace("http", "ws", 1) + "audio/live?language=en"
    with connect(url, proxy=None, ping_interval=None) as socket, ThreadPoolExecutor(1) as pool:
        began = time.perf_counter()

        def speak() -> None:
            for start in range(0, len(samples), PIECE):
                time.sleep(max(began + (start + PIECE) / SAMPLE_RATE - time.perf_counter(), 0))
                socket.send(samples[start : start + PIECE].tobytes())
            socket.send("end")

        pool.submit(speak)
        return [time.perf_counter() - began - word["end"] for text in socket for word in json.loads(text)["words"]]


def beside_uploads(server: Server, long: bytes, work: Callable[[], list[float]]) -> Round:
    """Send the long uploads, and do `work` from a second later on. The seconds are those of the uploads."""
    with ThreadPoolExecutor(UPLOADS + 1) as pool:
        began = time.perf_counter()
        answers = pool.map(server.transcribe, [long] * UPLOADS)
        time.sleep(1)
        latencies = pool.submit(work)
        texts = list(answers)
        return Round(time.perf_counter() - began, texts, latencies.result())


def mixed(arguments: argparse.Namespace, clips: list[Clip]) -> None:
    """Sixteen long uploads, alone, with a short clip every second, and with a live stream. The servers take turns."""
    spoken = [(load_audio(clip.path) * 32767).astype("<i2") for clip in clips]
    speech = np.concatenate(spoken)
    long = wav(np.resize(speech, arguments.long_seconds * SAMPLE_RATE))
    short = min(spoken, key=lambda samples: abs(len(samples) - 5 * SAMPLE_RATE))
    live = np.resize(speech, arguments.live_seconds * SAMPLE_RATE)

    def verdict(met: bool, target: str) -> str:
        return f"({target}: {'met' if met else 'missed'})"

    def send_clips(server: Server) -> list[float]:
        with ThreadPoolExecutor(SHORT_CLIPS) as pool:
            sent = []
            for _ in range(SHORT_CLIPS):
                sent.append(pool.submit(short_latency, server, wav(short)))
                time.sleep(1)
            return [each.result() for each in sent]

    loads = [
        Load("The uploads alone", lambda server: [], 0),
        Load(f"With {SHORT_CLIPS} short clips", send_clips, SHORT_CLIPS * len(short) / SAMPLE_RATE),
        Load(
            f"With a live stream of {arguments.live_seconds} s",
            lambda server: live_delays(server, live),
            arguments.live_seconds,
        ),
    ]
    with contextlib.ExitStack() as stack:
        checkouts = [None, arguments.released] if arguments.released else [None]
        servers = [stack.enter_context(served(arguments.size, arguments.threads, each)) for each in checkouts]
        for server in servers:  # Their caches grow to a full batch.
            with_clients(server.transcribe, [wav(short)] * UPLOADS, UPLOADS)
        clip_alone = statistics.median(short_latency(servers[0], wav(short)) for _ in range(9))
        word_alone = statistics.median(live_delays(servers[0], live))
        rounds = defaultdict[tuple[Load, int], list[Round]](list)
        for _, load, (number, server) in itertools.product(range(arguments.rounds), loads, enumerate(servers)):
            rounds[load, number].append(beside_uploads(server, long, functools.partial(load.work, server)))
    with_clips, with_live = ([each for one in rounds[load, 0] for each in one.latencies] for load in loads[1:])
    print_header(f"Beside {UPLOADS} uploads of {arguments.long_seconds} s", "Alone", "Median", "Worst", "Change")
    clip = statistics.median(with_clips)
    print_row(
        f"A clip of {len(short) / SAMPLE_RATE:.1f} s, s",
        *(f"{seconds:.2f}" for seconds in (clip_alone, clip, max(with_clips))),
        f"{clip / clip_alone:.1f} times {verdict(clip <= SHORT_TARGET * clip_alone, str(SHORT_TARGET))}",
    )
    word = statistics.median(with_live)
    print_row(
        "A live word, s",
        *(f"{seconds:.2f}" for seconds in (word_alone, word, max(with_live))),
        f"{word - word_alone:+.2f} s {verdict(word - word_alone <= LIVE_TARGET, f'{LIVE_TARGET} s')}",
    )
    print_header("Times real time, in all", "Ours", "The earlier release", "Share")
    for load in loads:
        audio = UPLOADS * arguments.long_seconds + load.seconds
        now, *earlier = (audio / statistics.median(one.seconds for one in rounds[load, n]) for n in range(len(servers)))
        peer = ["", ""]
        for before in earlier:
            peer = [f"{before:.1f}", f"{now / before:.0%} {verdict(now >= TARGET * before, f'{TARGET:.0%}')}"]
        print_row(load.name, f"{now:.1f}", *peer)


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
    parser.add_argument("--released", type=Path, help="for the part mixed: a checkout of an earlier release")
    parser.add_argument("--long-seconds", type=int, default=120, help="for the part mixed: each upload's length")
    parser.add_argument("--live-seconds", type=int, default=15, help="for the part mixed")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--parts", nargs="+", choices=["speed", "memory", "mixed"], default=["speed"])
    arguments = parser.parse_args()
    library_path()  # Missing or stale kernels must not be timed as ours.
    torch.set_num_threads(arguments.threads)
    print(f"whisper-{arguments.size} on {arguments.threads} threads of {processor_name()} ({instruction_set()}).")
    for part in arguments.parts:
        {"speed": speed, "memory": memory, "mixed": mixed}[part](
            arguments, read_clips(arguments.speech, arguments.clips)
        )


if __name__ == "__main__":
    main()
