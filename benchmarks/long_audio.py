"""Peak memory and time of `shardwright transcribe` on six minutes and on one hour of audio.

    python benchmarks/long_audio.py RECORDING FOLDER [flags for transcribe]

The two files are RECORDING over and over. They are written to FOLDER, unless they are there already.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np

from shardwright.speech.audio import SAMPLE_RATE, load_audio


def repeat(recording: Path, path: Path, minutes: int) -> None:
    samples = load_audio(recording)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("flac", rate=SAMPLE_RATE, layout="mono")
        for start in range(0, minutes * 60 * SAMPLE_RATE, SAMPLE_RATE):
            second = samples[np.arange(start, start + SAMPLE_RATE) % len(samples)]
            frame = av.AudioFrame.from_ndarray(second[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def measure(path: Path, flags: list[str]) -> tuple[float, float, int]:
    """Peak megabytes, seconds from the first text to the last, and words."""
    command = [sys.executable, "-m", "shardwright", "transcribe", str(path), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        lines = [(time.perf_counter(), len(line.split())) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return usage.ru_maxrss / 1024, lines[-1][0] - lines[0][0], sum(words for _, words in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("folder", type=Path)
    arguments, flags = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| Minutes | Peak MB | Seconds, first text to last | Words |", "| --- " * 4 + "|", sep="\n")
    for minutes in (6, 60):
        path = arguments.folder / f"{arguments.recording.stem}-{minutes}.flac"
        if not path.exists():
            repeat(arguments.recording, path, minutes)
        megabytes, seconds, words = measure(path, flags)
        print(f"| {minutes} | {megabytes:.0f} | {seconds:.1f} | {words} |", flush=True)


if __name__ == "__main__":
    main()
