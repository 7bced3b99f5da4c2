import numpy as np
import pytest

from shardwright.speech.vad.crosstalk import without_crosstalk
from tests.speech.sounds import SECOND, joined


def cleaned(*channels, block=SECOND):
    samples = np.stack(channels).astype(np.float32)
    blocks = (samples[:, start : start + block] for start in range(0, samples.shape[1], block))
    return np.concatenate(list(without_crosstalk(blocks)), axis=1)


def kept(after, before):
    return np.square(after).sum() / np.square(before).sum()


def leaked(samples, decibels, delay, echo):
    """As another microphone hears it: fainter, later, duller, and with the room's `echo` in seconds."""
    tail = np.arange(1, round(echo * SECOND) + 1)
    room = np.random.default_rng(0).normal(size=len(tail)) * 10 ** (-3 * tail / max(len(tail), 1))
    path = np.concatenate([np.zeros(round(delay * SECOND)), [1, 0.6], room / np.sqrt(np.square(room).sum() + 1e-9)])
    heard = np.convolve(samples, path)[: len(samples)]
    return heard * samples.std() / heard.std() * 10 ** (-decibels / 20)


@pytest.fixture(scope="module")
def voices(spoken):
    one, other = (joined(*(samples for samples, _ in clips)) for clips in (spoken[:2], spoken[5:]))
    length = min(len(one), len(other))
    return one[:length], other[:length]


@pytest.mark.parametrize(("decibels", "delay", "echo"), [(12, 0, 0), (20, 0.008, 0.4), (35, 0.2, 0), (50, 0.003, 0.2)])
def test_a_leak_is_muted_and_its_source_is_not_touched(voices, decibels, delay, echo):
    voice = voices[0]
    leak = leaked(voice, decibels, delay, echo) + np.random.default_rng(1).normal(0, 1e-4, len(voice))
    loud, faint = cleaned(voice, leak)
    assert np.array_equal(loud, voice)
    assert kept(faint, leak) < 0.02


@pytest.mark.parametrize("decibels", [0, 10, 20])
def test_both_sides_of_double_talk_stay_though_one_is_softer(voices, decibels):
    one, other = voices[0], voices[1] * 10 ** (-decibels / 20)
    channels = (one + leaked(other, 35, 0.005, 0.2), other + leaked(one, 35, 0.005, 0.2))
    for after, before in zip(cleaned(*channels), channels, strict=True):
        assert kept(after, before) > 0.97


def test_the_size_of_the_blocks_changes_nothing(voices):
    one, other = (np.pad(each, pad) for each, pad in zip(voices, [(0, 5 * SECOND), (5 * SECOND, 0)], strict=True))
    channels = (one + other / 30, other + one / 30)
    assert np.allclose(cleaned(*channels, block=777), cleaned(*channels, block=len(one)), atol=1e-6)
