"""Word times against tones in faint noise, whose edges are known."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from shardwright import Word
from shardwright.speech.vad.pauses import Loudness
from shardwright.speech.vad.regions import Stretch
from shardwright.speech.vad.windows import Window
from shardwright.speech.word_edges import fit_to_sound


def window(*spans, stretches=None, gain=1.0):
    """Five seconds, from the recording's tenth on."""
    samples = 1e-3 * np.random.default_rng(0).standard_normal(80000)
    for start, end in spans:
        samples[round((start - 10) * 16000) : round((end - 10) * 16000)] *= 200
    return Window(160000, (gain * samples).astype(np.float32), stretches)


def fitted(heard, *words):
    given = [Word(word=text, start=start, end=end, probability=1) for text, start, end in words]
    return [time for word in fit_to_sound(heard, given) for time in (word.start, word.end)]


@pytest.mark.parametrize("gain", [1, 0.003])
def test_pauses_are_found_at_any_volume_but_not_in_a_stop(gain):
    found = Loudness(window((10.5, 11), (11.08, 12), (12.4, 14), gain=gain)).pauses()
    assert np.ravel(found) == pytest.approx([10, 10.5, 12, 12.4, 14, 15], abs=0.021)


def test_steady_sound_and_a_song_that_the_detector_missed_are_no_pauses():
    assert Loudness(window()).pauses() == []
    heard = window((10.5, 11.5), (12, 14), stretches=(Stretch(168000, 184000, 1, True),))
    assert np.ravel(Loudness(heard).pauses()) == pytest.approx([10, 10.5, 11.5, 12, 14, 15], abs=0.021)


def test_words_end_at_pauses_and_meet_elsewhere():
    words = [(" one", 10.3, 10.9), (" two", 11.1, 11.3), (" six", 12.2, 13.4)]
    assert fitted(window((10.5, 11.5), (12.5, 13)), *words) == pytest.approx([10.5, 11, 11, 11.5, 12.5, 13], abs=0.021)


@pytest.mark.parametrize(("text", "index", "edge"), [(" so.", 3, 11.5), (" So", 2, 12.3)])
def test_a_word_within_a_pause_goes_to_the_side_that_its_punctuation_shows(text, index, edge):
    times = fitted(window((10.5, 11.5), (12.3, 13)), (" one", 10.5, 11.3), (text, 11.8, 12), (" six", 12.5, 13))
    assert times[index] == pytest.approx(edge, abs=0.021)
    assert times[3] - times[2] < 0.4


def test_a_word_does_not_take_in_a_sound_that_nobody_wrote():
    times = fitted(window((10.5, 11), (11.5, 12), (12.5, 13)), (" one", 10.5, 11), (" two", 12.4, 13))
    assert times == pytest.approx([10.5, 11, 12.5, 13], abs=0.021)


@given(st.lists(st.floats(9.5, 15.5), min_size=2, max_size=12))
def test_any_times_come_out_in_order_and_within_the_window(edges):
    edges.sort()
    words = [(" a", start, end) for start, end in zip(edges[::2], edges[1::2], strict=False)]
    times = [10, *fitted(window((10.5, 11), (11.2, 12), (13, 13.5)), *words), 15]
    assert times == sorted(times)
