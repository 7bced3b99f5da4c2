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
    short_phrases,
    sure_languages,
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
        weights = [min(len(part.samples) / SECOND / language._TELLING_SECONDS, language._MOST_WEIGHT) for part in parts]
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


def test_a_long_phrase_is_divided_at_its_short_pauses():
    heard = window(stretch(0, 5), stretch(5.2, 10), stretch(10.3, 15), seconds=15)
    assert [part.end / SECOND for part in short_phrases(heard)] == [5.1, 10.15, 15]


@pytest.mark.parametrize(
    ("heard", "followed"),
    [
        ([(5, "en"), (3, "de"), (5, "en")], ["en", "en", "en"]),
        ([(5, "en"), (5, "de"), (5, "en")], ["en", "de", "en"]),
        ([(6, "de"), (5, "en")], ["de", "en"]),
        ([(4, "de"), (3, "de"), (3, "unsure"), (2, "unsure")], ["de"] * 4),
        ([(6, "unsure")], ["en"]),
        ([(2.5, "de")], ["de"]),
        ([(1, "de")], ["en"]),
    ],
)
def test_a_change_is_followed_once_enough_of_it_is_sure(heard, followed):
    found = {"en": shares(98, 1, 1), "de": shares(1, 98, 1), "unsure": shares(1, 5, 4)}
    parts = [phrase(seconds) for seconds, _ in heard]
    assert sure_languages(parts, [found[name] for _, name in heard], "en", ()) == followed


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
