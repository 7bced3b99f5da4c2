import itertools
import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

from shardwright.speech.vad.prefetch import is_telling
from shardwright.speech.whisper.longform import language
from shardwright.speech.whisper.longform.language import (
    likeliest_languages,
    needs_vote,
    phrase_windows,
    vote,
)
from tests.speech.sounds import SECOND
from tests.speech.whisper.heard import stretch, window

CODES = ["en", "de", "es"]


def shares(*values):
    return dict(zip(CODES, np.divide(values, sum(values)), strict=True))


def phrase(seconds):
    return window(stretch(0, seconds), seconds=seconds)


@given(
    st.lists(st.tuples(st.floats(0.2, 6), st.tuples(*[st.floats(1e-4, 1)] * 3)), min_size=1, max_size=5),
    st.sampled_from([None, *CODES]),
)
def test_no_other_sequence_of_languages_is_likelier(phrases, before):
    parts = [phrase(seconds) for seconds, _ in phrases]
    found = [shares(*values) for _, values in phrases]

    def score(path):
        changes = sum(a != b for a, b in itertools.pairwise([before or path[0], *path]))
        weights = [min(len(part.samples) / SECOND / language._TELLING_SECONDS, 1) for part in parts]
        heard = sum(weight * math.log(p[code]) for weight, p, code in zip(weights, found, path, strict=True))
        return heard - changes * language._SWITCH

    best = max(map(score, itertools.product(CODES, repeat=len(parts))))
    assert score(likeliest_languages(parts, found, before)) == pytest.approx(best)


@pytest.mark.parametrize(("seconds", "odds", "middle"), [(5, 1000, "de"), (0.5, 1000, "en"), (5, 3, "en")])
def test_a_short_or_unsure_phrase_goes_with_its_neighbours(seconds, odds, middle):
    english = shares(1000, 1, 1)
    found = likeliest_languages([phrase(5), phrase(seconds), phrase(5)], [english, shares(1, odds, 1), english], None)
    assert found == ["en", middle, "en"]


def test_phrases_cover_their_window_and_meet_in_the_pauses():
    heard = window(stretch(1, 4), stretch(4.2, 6), stretch(6.5, 7), stretch(8, 10), stretch(15, 20))
    parts = [(part.start / SECOND, part.end / SECOND) for part in phrase_windows(heard)]
    assert parts == [(0, 6.25), (6.25, 10.4), (10.4, 30)]


def test_an_unsure_detection_is_put_to_the_phrases_which_count_by_their_length():
    two = window(stretch(0, 2), stretch(3, 11))
    assert needs_vote(two, shares(5, 4, 1))
    assert not needs_vote(two, shares(18, 1, 1))
    assert not needs_vote(phrase(9), shares(5, 4, 1))
    assert vote(phrase_windows(two), [shares(1, 0, 0), shares(0, 1, 0)]) == pytest.approx(shares(2, 8, 0))


def test_a_window_speaks_for_the_recording_if_it_has_much_plain_speech_and_little_else():
    assert is_telling(window(stretch(0, 8)))
    assert not is_telling(window(stretch(0, 2)))
    assert not is_telling(window(stretch(0, 20, 0.8)))
    assert not is_telling(window(stretch(0, 8), stretch(9, 25, 0.8)))
