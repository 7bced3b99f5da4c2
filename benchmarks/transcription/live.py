"""Live transcription, fed in quarter seconds, against the transcription of the whole file.

    python benchmarks/transcription/live.py SPEECH... --model base
    python benchmarks/transcription/live.py SPEECH --model base --minutes 60

Each SPEECH is an audiofolder of English recordings. A word's delay runs from its end, as the whole file's transcript
times it, to the end of the audio that had been fed when it became final. --minutes streams the recordings again and
again, and reports each tenth. Linux only.
"""

from __future__ import annotations

import argparse
import difflib
import itertools
import os
import time
from pathlib import Path

import numpy as np
from clips import print_header, print_row, read_clips

import shardwright as sw
from shardwright.speech.audio import SAMPLE_RATE, load_audio
from shardwright.speech.text import error_rates

PIECE = SAMPLE_RATE // 4


def stream(engine: sw.SpeechEngine, samples: np.ndarray) -> tuple[list[tuple[sw.Word, float]], float]:
    """Each word with the time at which it became final, and the seconds of work."""
    began, words = time.perf_counter(), []
    with engine.stream("en") as live:
        for start in range(0, len(samples), PIECE):
            words += [(word, (start + PIECE) / SAMPLE_RATE) for word in live.feed(samples[start : start + PIECE]).words]
        words += [(word, len(samples) / SAMPLE_RATE) for word in live.finish().words]
    return words, time.perf_counter() - began


def delays(words: list[tuple[sw.Word, float]], whole: sw.Transcript) -> list[float]:
    """Of the words that both have."""

    def key(word: sw.Word) -> str:
        return "".join(filter(str.isalnum, word.word)).lower()

    timed = [word for segment in whole.segments for word in segment.words]
    matcher = difflib.SequenceMatcher(None, [key(word) for word, _ in words], list(map(key, timed)), autojunk=False)
    return [words[a + i][1] - timed[b + i].end for a, b, size in matcher.get_matching_blocks() for i in range(size)]


def compare(engine: sw.SpeechEngine, folder: Path) -> None:
    waits, counts, work, duration = [], [], 0.0, 0.0
    for clip in read_clips(folder):
        samples = load_audio(clip.path)
        words, seconds = stream(engine, samples)
        waits += delays(words, engine.transcribe(samples, "en", word_timestamps=True))
        texts = ["".join(word.word for word, _ in words), engine.transcribe(samples, "en").text]
        counts.append([error_rates.compare(clip.text, text, "en")[0][:2] for text in texts])
        work += seconds
        duration += len(samples) / SAMPLE_RATE
    rates = [f"{100 * errors / total:.1f}" for errors, total in np.sum(counts, 0)]
    print_row(
        folder.name, *(f"{wait:.2f}" for wait in np.percentile(waits, [50, 90])), *rates, f"{work / duration:.1%}"
    )


def endure(engine: sw.SpeechEngine, folder: Path, minutes: float) -> None:
    samples = np.concatenate([load_audio(clip.path) for clip in read_clips(folder)])
    pieces = itertools.cycle(np.split(samples[: len(samples) // PIECE * PIECE], len(samples) // PIECE))
    count, fed = round(minutes * 6 * SAMPLE_RATE / PIECE), 0.0
    print_header("Minute", "Median delay by its own times, s", "Share of real time", "Resident MB")
    with engine.stream("en") as live:
        for _ in range(10):
            began, waits = time.perf_counter(), []
            for piece in itertools.islice(pieces, count):
                fed += PIECE / SAMPLE_RATE
                waits += [fed - word.end for word in live.feed(piece).words]
            share = (time.perf_counter() - began) / (minutes * 6)
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            print_row(f"{fed / 60:.0f}", f"{np.median(waits):.2f}", f"{share:.1%}", f"{resident / 1e6:.0f}")
        live.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path, nargs="+")
    parser.add_argument("--model", default="base")
    parser.add_argument("--minutes", type=float)
    arguments = parser.parse_args()
    engine = sw.SpeechEngine.from_pretrained(arguments.model, "cpu", quantize="int8")
    if arguments.minutes:
        return endure(engine, arguments.speech[0], arguments.minutes)
    print_header("Audio", "Median delay, s", "90% within, s", "WER %", "Whole file's WER %", "Share of real time")
    for folder in arguments.speech:
        compare(engine, folder)
    hiss = np.random.default_rng(0).normal(0, 0.001, 60 * SAMPLE_RATE).astype(np.float32)
    words, seconds = stream(engine, hiss)
    print_row(f"A minute of hiss: {len(words)} words", "", "", "", "", f"{seconds / 60:.1%}")


if __name__ == "__main__":
    main()
