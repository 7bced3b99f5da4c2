from types import SimpleNamespace

import numpy as np
import pytest

from shardwright.speech.vad import regions
from shardwright.speech.vad.regions import Stretch, find_stretches, phrases, within
from shardwright.speech.vad.silero import CHUNK
from tests.speech.sounds import SECOND, hiss, hush, music, placed, ringing


@pytest.mark.parametrize("decibels", [0, -30, -50])
def test_speech_is_found_at_its_own_times_at_any_level(spoken, decibels):
    speech = spoken[1][0]
    found = find_stretches((placed(9, {3: speech}) + hiss(9)) * np.float32(10 ** (decibels / 20)), origin=5 * SECOND)
    assert all(stretch.sure for stretch in found)
    assert (found[0].start, found[-1].end) == pytest.approx((8 * SECOND, 8 * SECOND + len(speech)), abs=0.4 * SECOND)


@pytest.mark.parametrize("sound", [hush(5), hiss(5, 0.1), music(9), ringing(2), hush(5) + 0.3, hiss(1)[:1], hush(0)])
def test_other_sound_has_no_sure_speech(sound):
    assert not any(stretch.sure for stretch in find_stretches(sound))


@pytest.fixture
def stretches_of(monkeypatch):
    """Those of ten seconds of noise, given (first frame, last frame, probability, loudness) for some runs."""

    def find(*runs):
        samples, probabilities = hiss(10), np.zeros(315)
        for first, last, probability, loudness in runs:
            probabilities[first:last] = probability
            samples[first * CHUNK : last * CHUNK] *= loudness
        monkeypatch.setattr(regions, "Silero", lambda: SimpleNamespace(feed=lambda _: probabilities))
        return [(s.start // CHUNK, s.end // CHUNK, s.sure, s.word) for s in find_stretches(samples)]

    return find


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        pytest.param((50, 90, 0.6, 1), [(50, 90, True, False)], id="long"),
        pytest.param((50, 70, 0.95, 1), [(50, 70, True, True)], id="certain"),
        pytest.param((50, 60, 0.8, 10), [(50, 60, True, True)], id="stands out"),
        pytest.param((50, 60, 0.8, 1), [(50, 60, False, False)], id="does not stand out"),
        pytest.param((50, 60, 0.6, 10), [(50, 60, False, False)], id="weak"),
        pytest.param((50, 53, 0.99, 10), [], id="a click"),
        pytest.param((50, 90, 0.45, 10), [], id="under the threshold"),
    ],
)
def test_a_stretch_is_sure_if_it_is_long_or_certain_or_stands_out(stretches_of, run, expected):
    assert stretches_of(run) == expected


def test_weak_stretches_are_sure_as_far_as_short_pauses_link_them_to_a_sure_one(stretches_of):
    weak = [(first, first + 8, 0.6, 1) for first in (10, 70, 100, 200)]
    found = stretches_of(*weak, (130, 180, 0.6, 1), (270, 278, 0.6, 1))
    assert [(first, sure) for first, _, sure, _ in found if not sure] == [(10, False), (270, False)]
    assert len(found) == 6


def test_stretches_are_clipped_to_a_span_and_joined_into_phrases():
    stretches = [Stretch(start, end, 1.0, True) for start, end in [(0, 5), (20, 40), (42, 50), (70, 80)]]
    assert [(part.start, part.end) for part in within(stretches, 5, 45)] == [(20, 40), (42, 45)]
    assert phrases(stretches, pause=10, least=0) == [(0, 5), (20, 50), (70, 80)]
    assert phrases(stretches, pause=10, least=10) == [(0, 50), (70, 80)]
