"""Word errors on real recordings, and text invented for sound with no speech, beside faster-whisper with its detector.

    sh benchmarks/transcription/peers.sh FOLDER
    python benchmarks/transcription/recordings.py FOLDER RECORDINGS NONSPEECH --size base

RECORDINGS is an audiofolder of English recordings of any length, and NONSPEECH one of sounds with no speech. Everyone
runs int8 weights, greedily, with the usual retries, and takes turns on each file. Linux only.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from clips import print_header, print_row, read_clips
from speed import OURS, Benchmark

from shardwright.speech.audio import audio_seconds
from shardwright.speech.kernels.native.library import library_path
from shardwright.speech.text import error_rates

ENTRIES = {
    (OURS, "default"): "Shardwright",
    (OURS, "filtered"): "Shardwright, `vad_filter=True`",
    (OURS, "unfiltered"): "Shardwright, `vad_filter=False`",
    ("faster-whisper", "filtered"): "faster-whisper, `vad_filter=True`",
}


def compare(benchmark: Benchmark, nonspeech: Path) -> None:
    recordings = benchmark.clips
    sounds = read_clips(nonspeech)
    answers = benchmark.take_turns(list(ENTRIES), [*recordings, *sounds], beams=1)
    for title, clips in (("recordings", recordings), ("sounds with no speech", sounds)):
        print(f"{len(clips)} {title}: {sum(audio_seconds(clip.path) for clip in clips):.0f} s.")
    print_header(
        "", "Word errors", "WER %", "Seconds on recordings", "Sounds given text", "Words invented", "Seconds on sounds"
    )
    for entry, label in ENTRIES.items():
        spoken = answers[entry][: len(recordings)]
        unspoken = answers[entry][len(recordings) :]
        each = [
            error_rates.compare(clip.text, answer.text, "en")[0]
            for clip, answer in zip(recordings, spoken, strict=True)
        ]
        errors = error_rates.Errors(*map(sum, zip(*each, strict=True)))
        invented = [answer.text.split() for answer in unspoken]
        print_row(
            label,
            "{} of {}".format(*errors[:2]),
            f"{100 * errors.wer:.1f}",
            f"{sum(answer.seconds for answer in spoken):.1f}",
            f"{sum(map(bool, invented))} of {len(sounds)}",
            sum(map(len, invented)),
            f"{sum(answer.seconds for answer in unspoken):.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speech", type=Path, metavar="recordings")
    parser.add_argument("nonspeech", type=Path)
    parser.add_argument("--size", default="base")
    parser.add_argument("--clips", type=int, help="how many of the recordings; by default all")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    library_path()  # Missing or stale kernels must not be timed as ours.
    compare(Benchmark(arguments, arguments.size), arguments.nonspeech)


if __name__ == "__main__":
    main()
