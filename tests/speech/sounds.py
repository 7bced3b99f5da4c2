"""Sounds that hold no speech, and recordings put together from parts."""

import numpy as np

SECOND = 16000


def hush(seconds):
    return np.zeros(round(seconds * SECOND), np.float32)


def hiss(seconds, level=1e-3):
    return np.random.default_rng(0).normal(0, level, round(seconds * SECOND)).astype(np.float32)


def music(seconds):
    """Plucked chords, two a second."""
    time = np.arange(SECOND // 2) / SECOND
    roots = 220 * 2 ** (np.random.default_rng(0).choice([0, 2, 4, 7, 9], int(seconds * 2) + 1) / 12)
    chords = [sum(np.sin(2 * np.pi * root * ratio * time) for ratio in (1, 1.25, 1.5, 2)) for root in roots]
    return (0.08 * np.concatenate(chords * np.exp(-3 * time))).astype(np.float32)[: round(seconds * SECOND)]


def ringing(times):
    """A telephone's ringing tone: two seconds on, four off."""
    time = np.arange(2 * SECOND) / SECOND
    return np.tile(joined(0.1 * (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)), hush(4)), times)


def joined(*parts):
    return np.concatenate(parts).astype(np.float32)


def placed(seconds, parts):
    """Silence, with each of `parts` added at its second."""
    samples = hush(seconds)
    for second, part in parts.items():
        samples[round(second * SECOND) :][: len(part)] += part
    return samples
