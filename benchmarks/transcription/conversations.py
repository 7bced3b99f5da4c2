"""Recordings whose speakers are known: labelled meetings, readers in turn, and conversations that are mixed here."""

from __future__ import annotations

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.signal import fftconvolve, lfilter

from shardwright import Turn
from shardwright.speech.audio import SAMPLE_RATE, load_audio

Voices = dict[str, list[np.ndarray]]


class Conversation(NamedTuple):
    samples: np.ndarray
    turns: list[Turn]


def read_turns(path: Path) -> list[Turn]:
    rows = map(str.split, path.read_text(encoding="utf-8").splitlines())
    return [Turn(start=float(row[3]), end=float(row[3]) + float(row[4]), speaker=row[7]) for row in rows]


def labelled(recording: Path) -> Conversation:
    """A recording with an .rttm beside it."""
    return Conversation(load_audio(recording), read_turns(recording.with_suffix(".rttm")))


def readers(folder: Path) -> Voices:
    """LibriSpeech's utterances, by reader."""
    voices = defaultdict(list)
    for path in sorted(folder.glob("*.flac")):
        voices[path.name.split("-")[0]].append(load_audio(path))
    return voices


def in_turn(voices: Voices, count: int, seed: int) -> Conversation:
    """Some of the voices, who each say two things, with no gap."""
    random = np.random.default_rng([seed, count])
    chosen = {name: random.permutation(len(voices[name])) for name in random.choice(list(voices), count, replace=False)}
    said = [(name, voices[name][order[turn]]) for turn in range(2) for name, order in chosen.items()]
    ends = np.cumsum([len(samples) for _, samples in said]) / SAMPLE_RATE
    turns = [
        Turn(start=end - len(samples) / SAMPLE_RATE, end=end, speaker=name)
        for (name, samples), end in zip(said, ends, strict=True)
    ]
    return Conversation(np.concatenate([samples for _, samples in said]), turns)


def tuning_voices(speech: Path) -> Voices:
    """Phrases by 13 people, none of whom is in the meetings or among the readers."""
    times = defaultdict(list)
    with (speech / "words/timit/words.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            times[row["file_name"]] += [int(float(row[edge]) * SAMPLE_RATE) for edge in ("start", "end")]
    voices = defaultdict(list)
    for name, edges in times.items():
        voices[name.split("-")[1]].append(load_audio(speech / "words/timit" / name)[edges[0] : edges[-1]])
    for pattern in (
        "recordings/sonnet-*.mp3",
        "words/mfa/cold*.flac",
        "commonvoice/*_en_*",
        "fleurs/*de-009*",
        "formats/jfk.flac",
    ):
        voices[pattern] = [phrase for path in sorted(speech.glob(pattern)) for phrase in _phrases(load_audio(path))]
    return voices


def _phrases(samples: np.ndarray) -> Iterator[np.ndarray]:
    powers = np.square(samples[: len(samples) // 160 * 160].reshape(-1, 160)).mean(1)
    levels = np.sqrt(np.convolve(powers, np.ones(5) / 5, "same"))
    loud = np.convolve(levels > 0.06 * np.percentile(levels, 90), np.ones(25), "same") > 0
    for start, end in np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2):
        if end - start > 70:
            yield samples[(start + 8) * 160 : (end - 8) * 160]


def mixture(voices: Voices, seed: int) -> Conversation:
    """One to six people who interrupt each other for 30 or 60 s. Two in three are in a noisy room that echoes."""
    random = np.random.default_rng(seed)
    names = list(random.choice(list(voices), 1 + seed % 6, replace=False))
    is_far = seed // 12 % 3 > 0
    echo_seconds = random.uniform(0.3, 0.7)
    said = list(_talk(random, {name: voices[name] for name in names}, 60 if seed // 6 % 2 else 30))
    length = int((max(turn.end for turn, _ in said) + 0.5) * SAMPLE_RATE)
    total = np.zeros(length)
    for name in names:
        track = np.zeros(length)
        for turn, samples in said:
            if turn.speaker == name:
                track[int(turn.start * SAMPLE_RATE) :][: len(samples)] += samples
        if is_far:
            track = fftconvolve(track, _room(random, echo_seconds))[:length]
        total += track * _gain(random.uniform(-5, 5))
    noise = lfilter([1], [1, -0.95], random.normal(size=length))
    total += noise / noise.std() * total.std() * _gain(-random.uniform(8, 20) if is_far else -30)
    return Conversation((0.04 * total / total.std()).astype(np.float32), [turn for turn, _ in said])


def _talk(random: np.random.Generator, voices: Voices, seconds: float) -> Iterator[tuple[Turn, np.ndarray]]:
    left = {name: [phrases[index] for index in random.permutation(len(phrases))] for name, phrases in voices.items()}
    shares = dict(zip(voices, random.dirichlet(np.full(len(voices), 2)), strict=True))
    ends = dict.fromkeys(voices, 0.0)
    last = None
    while (now := max(0.3, *ends.values())) < seconds and (able := [name for name in voices if left[name]]):
        odds = np.array([shares[name] for name in able])
        name = last if last in able and random.random() < 0.35 else random.choice(able, p=odds / odds.sum())
        is_aside = name != last and random.random() < 0.25
        samples = left[name].pop()[: int((random.uniform(0.4, 1.2) if is_aside else 12) * SAMPLE_RATE)]
        waits = name == last or random.random() < 0.55
        start = max(now + 0.05 + random.exponential(0.4) if waits else now - random.exponential(1), ends[name] + 0.1)
        ends[name] = start + len(samples) / SAMPLE_RATE
        yield Turn(start=start, end=ends[name], speaker=name), samples / samples.std() * _gain(2 * random.normal())
        if ends[name] > now:
            last = name


def _room(random: np.random.Generator, seconds: float) -> np.ndarray:
    size = int(seconds * SAMPLE_RATE)
    response = random.normal(size=size) * np.exp(-6.9 * np.arange(size) / size)
    response[:40] = 0
    response *= _gain(-random.uniform(0, 8)) / np.linalg.norm(response)
    response[0] = 1
    return response


def _gain(decibels: float) -> float:
    return 10 ** (decibels / 20)


def errors(truth: Sequence[Turn], found: Sequence[Turn]) -> np.ndarray:
    """Seconds of speech that are missed, false, and given to the wrong speaker, and the seconds of true speech.

    There is no collar, and overlap is scored.
    """
    edges = np.unique([time for turn in (*truth, *found) for time in (turn.start, turn.end)])
    true, given = (_activity(turns, edges) for turns in (truth, found))
    seconds = np.diff(edges)
    shared = (true * seconds) @ given.T
    right = shared[linear_sum_assignment(shared, maximize=True)].sum()
    surplus = given.sum(0) - true.sum(0)
    both = np.minimum(true.sum(0), given.sum(0)) @ seconds
    return np.array([(-surplus).clip(0) @ seconds, surplus.clip(0) @ seconds, both - right, true.sum(0) @ seconds])


def _activity(turns: Sequence[Turn], edges: np.ndarray) -> np.ndarray:
    names = sorted({turn.speaker for turn in turns})
    activity = np.zeros((len(names), len(edges) - 1))
    for turn in turns:
        activity[names.index(turn.speaker), slice(*np.searchsorted(edges, [turn.start, turn.end]))] = 1
    return activity
