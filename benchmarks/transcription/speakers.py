"""Speaker labels: the diarization error rate (DER), the number of speakers, the words' labels, time and memory.

    python benchmarks/transcription/speakers.py SPEECH [PARTS] [--speaker-model M] [--model base]

SPEECH has the folders that docs/reference/performance.md describes. The parts are accuracy, words, time and memory,
which are the default, and tuning, which scores the conversations that the thresholds were chosen on. Linux only.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from clips import print_header, print_row
from conversations import Conversation, errors, in_turn, labelled, mixture, read_turns, readers, tuning_voices

from shardwright import SpeechEngine, Turn
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.engine.diarizing import new_diarizer
from shardwright.speech.options import TranscribeOptions

MEETING = "recordings/ami-meeting.flac"
COLUMNS = ("", "DER %", "Missed", "False", "Confused", "Speakers", "Found", "Right counts")
HOURS = 3


def diarize(samples: np.ndarray, model: str | None, count: int | None = None) -> list[Turn]:
    diarizer = new_diarizer(TranscribeOptions(diarize=True, speaker_model=model, num_speakers=count))
    for start in range(0, len(samples), SAMPLE_RATE):
        diarizer.hear(samples[start : start + SAMPLE_RATE])
    return diarizer.turns()


def people(turns: Sequence[Turn]) -> int:
    return len({turn.speaker for turn in turns})


def print_scores(label: str, pairs: Sequence[tuple[Sequence[Turn], Sequence[Turn]]]) -> None:
    *wrong, speech = sum(itertools.starmap(errors, pairs))
    rates = [f"{100 * seconds / speech:.1f}" for seconds in (sum(wrong), *wrong)]
    true, found = np.array([[people(turns) for turns in pair] for pair in pairs]).T
    print_row(label, *rates, true.sum(), found.sum(), f"{(true == found).sum()} of {len(pairs)}")


def score(label: str, talks: Iterable[Conversation], model: str | None, counted: bool = False) -> None:
    pairs = [(talk.turns, diarize(talk.samples, model, people(talk.turns) if counted else None)) for talk in talks]
    print_scores(label, pairs)


def accuracy(arguments: argparse.Namespace) -> None:
    model = arguments.speaker_model
    excerpts = [labelled(path) for path in sorted(arguments.speech.glob("speakers/*.flac"))]
    voices = readers(arguments.speech / "librispeech")
    print_header(*COLUMNS)
    score("The meeting", [labelled(arguments.speech / MEETING)], model)
    score("The excerpts", excerpts, model)
    score("The excerpts, with `num_speakers`", excerpts, model, counted=True)
    score("1 to 6 readers", (in_turn(voices, count, seed) for count in range(1, 7) for seed in range(4)), model)


def tuning(arguments: argparse.Namespace) -> None:
    voices = tuning_voices(arguments.speech)
    print_header(*COLUMNS)
    score("Mixtures", (mixture(voices, seed) for seed in range(36)), arguments.speaker_model)


def words(arguments: argparse.Namespace) -> None:
    """A word is right if its speaker truly speaks during it. Speakers are paired by the time that they share."""
    talk = labelled(arguments.speech / MEETING)
    engine = SpeechEngine.from_pretrained(arguments.model)
    transcript = engine.transcribe(talk.samples, "en", diarize=True, speaker_model=arguments.speaker_model)
    said = [word for segment in transcript.segments for word in segment.words or ()]
    during = [
        {turn.speaker for turn in talk.turns if turn.start <= word.end and word.start <= turn.end} for word in said
    ]
    found = sorted({word.speaker for word in said})
    true = sorted({turn.speaker for turn in talk.turns})
    pairings = (
        dict(zip(found, order, strict=True))
        for order in itertools.permutations([*true, *found[len(true) :]], len(found))
    )
    right = max(
        sum(pairs[word.speaker] in heard for word, heard in zip(said, during, strict=True)) for pairs in pairings
    )
    print(f"\n{arguments.model}: {right} of the meeting's {len(said)} words have a speaker who speaks then.")


def timing(arguments: argparse.Namespace) -> None:
    engine = SpeechEngine.from_pretrained(arguments.model)
    model = arguments.speaker_model
    runs = {
        "Text": engine.transcribe,
        "Speakers alone": lambda samples: diarize(samples, model),
        "Text with words": lambda samples: engine.transcribe(samples, word_timestamps=True),
        "`diarize=True`": lambda samples: engine.transcribe(samples, diarize=True, speaker_model=model),
    }
    talks = {
        "The meeting": labelled(arguments.speech / MEETING),
        "Six readers": in_turn(readers(arguments.speech / "librispeech"), 6, 0),
    }
    print_header("Seconds", "Audio", *runs)
    for label, talk in talks.items():
        seconds = np.zeros((5, len(runs)))
        for turn, (index, run) in itertools.product(range(len(seconds)), enumerate(runs.values())):
            started = time.perf_counter()
            run(talk.samples)
            seconds[turn, index] = time.perf_counter() - started
        print_row(label, len(talk.samples) // SAMPLE_RATE, *(f"{each:.2f}" for each in np.median(seconds, 0)))


def write_hours(path: Path, speech: Path) -> list[Turn]:
    """The readers in random turns, and those turns."""
    said = [(name, samples) for name, own in readers(speech / "librispeech").items() for samples in own]
    random = np.random.default_rng(0)
    turns = []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        while (start := file.tell() / SAMPLE_RATE) < HOURS * 3600:
            name, samples = said[random.integers(len(said))]
            file.writeframes((samples * 32767).astype("<i2").tobytes())
            turns.append(Turn(start=start, end=file.tell() / SAMPLE_RATE, speaker=name))
    return turns


def memory(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "hours.wav")
        turns = write_hours(path, arguments.speech)
        flags = ["--diarize", "--model", arguments.model, "-o", folder]
        flags += ["--speaker-model", arguments.speaker_model] if arguments.speaker_model else []
        process = subprocess.Popen([sys.executable, "-m", "shardwright", "transcribe", path, *flags])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The command failed.")
        print_header(*COLUMNS)
        print_scores(f"{HOURS} hours", [(turns, read_turns(path.with_suffix(".rttm")))])
    print(f"\nThe command's peak was {usage.ru_maxrss / 1024:.0f} MB, and it took {usage.ru_utime:.0f} s of CPU time.")


def main() -> None:
    parts = {"accuracy": accuracy, "words": words, "time": timing, "memory": memory, "tuning": tuning}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("parts", nargs="*", default=["accuracy", "words", "time", "memory"])
    parser.add_argument("--speaker-model")
    parser.add_argument("--model", default="base")
    arguments = parser.parse_args()
    for part in [parts[name] for name in arguments.parts]:
        part(arguments)


if __name__ == "__main__":
    main()
