"""What is cut from real speech, with no model."""

import itertools
import tracemalloc

import numpy as np
import pytest

from shardwright.speech.engine import feed
from shardwright.speech.engine.feed import Feed
from tests.marks import slow
from tests.speech.sounds import SECOND, hush, joined, music, placed

pytestmark = pytest.mark.usefixtures("instant_audio")


@pytest.fixture(scope="module")
def talk(spoken):
    return joined(*(samples for samples, _ in spoken[:4]))


def cuts(engine, samples, detects=True):
    source = Feed(engine.model.context({"mode": "chunked"}), samples, detects, lambda: None)
    assert source.count_channels() == 1
    every = (source.cut(0, None) for _ in itertools.count())
    return [cut for cut in itertools.takewhile(lambda cut: cut.length is None, every) if cut.window]


def detections(found):
    """The second of each window at which the language is detected, and the seconds of its other sample."""
    return [
        (cut.window.start / SECOND, 0 if cut.sample is None else len(cut.sample) / SECOND)
        for cut in found
        if cut.detects
    ]


def test_enough_speech_is_its_own_sample_and_music_is_none(tiny, talk):
    found = cuts(tiny, joined(music(10), talk, hush(9), talk))
    assert [cut.window.doubtful for cut in found] == [True, False, False]
    assert detections(found) == [pytest.approx((9.6, 0), abs=0.4)]


def test_the_language_of_a_greeting_is_detected_on_the_talk_after_it(tiny, spoken, talk):
    samples = placed(90, {0: spoken[4][0], 70: talk})
    found = cuts(tiny, samples)
    assert detections(found) == [pytest.approx((0, len(talk) / SECOND), abs=1.2)]
    plain = cuts(tiny, samples, detects=False)
    assert not detections(plain)
    assert [(cut.window.start, cut.window.end) for cut in found] == [
        (cut.window.start, cut.window.end) for cut in plain
    ]


def test_scraps_of_speech_are_joined_into_one_sample(tiny, spoken):
    parts = {10 * index: samples for index, (samples, _) in enumerate(spoken[:3])}
    ((start, seconds),) = detections(cuts(tiny, placed(30, parts)))
    assert start == 0
    assert seconds == pytest.approx(sum(map(len, parts.values())) / SECOND, abs=1.5)


def test_a_language_from_little_speech_is_detected_again_on_more_until_there_was_enough(tiny, spoken, talk):
    greeting = spoken[4][0]
    found = cuts(tiny, placed(620, {0: greeting, 200: greeting[:SECOND], 400: talk, 600: talk}))
    assert len(found) == 4
    assert [start for start, _ in detections(found)] == pytest.approx([0, 400], abs=1)


@pytest.mark.parametrize("mode", ["sequential", slow("chunked")])
def test_a_silent_channel_waits_for_a_busy_one_so_an_hour_takes_the_memory_of_minutes(tiny, monkeypatch, mode):
    second = np.stack([hush(1), music(1), hush(1)])
    monkeypatch.setattr(feed, "stream_channels", lambda *_, **__: (second.copy() for _ in range(3600)))
    source = Feed(
        tiny.model.context({"channels": "split", "vad_filter": False, "mode": mode}), None, True, lambda: None
    )
    lengths, resume_at = {}, 0 if mode == "sequential" else None
    assert source.count_channels() == 3
    tracemalloc.start()
    while len(lengths) < 3:
        for silent in {0, 2} - set(lengths):
            while silent not in lengths and (cut := source.cut(silent, None)):
                lengths |= {} if cut.length is None else {silent: cut.length}
        if 1 not in lengths:
            cut = source.cut(1, resume_at)
            resume_at = None if resume_at is None else cut.seek
            lengths |= {} if cut.length is None else {1: cut.length}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(lengths.values()) == [3600 * SECOND] * 3
    assert peak < 400 * second.nbytes
