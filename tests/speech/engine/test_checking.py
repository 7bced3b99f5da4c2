"""What whisper-tiny leaves out or gets wrong by itself, and the engine puts right by default."""

import numpy as np
import pytest

from shardwright import WhisperEngine
from tests.marks import slow
from tests.speech.sounds import SECOND, hiss, joined, music


@pytest.fixture(scope="module")
def engine():
    return WhisperEngine.from_pretrained("tiny", device="cpu", quantize="int8")


def takes(samples, pause, rates=(1, 0.93, 1.06)):
    steps = np.arange(len(samples))
    each = [np.interp(np.arange(0, len(samples) - 1, rate), steps, samples).astype(np.float32) for rate in rates]
    return joined(*(part for take in each for part in (take, hiss(pause))))


def live(engine, samples, **options):
    stream = engine.stream("en", **options)
    updates = [stream.feed(samples[start : start + SECOND]) for start in range(0, len(samples), SECOND)]
    return "".join(word.word for update in [*updates, stream.finish()] for word in update.words)


@pytest.mark.parametrize(
    ("pause", "options"), [(1, {}), (0.4, {"timestamps": False}), slow(2, {"mode": "chunked", "word_timestamps": True})]
)
def test_a_sentence_is_written_as_often_as_it_is_said(engine, spoken, pause, options):
    transcript = engine.transcribe(takes(spoken[6][0], pause), "en", **options)
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert transcript.text.count("keys") == 3
    assert times == sorted(times)


def test_so_is_one_that_comes_again_with_no_pause(engine, spoken):
    samples = spoken[4][0]
    loud = np.flatnonzero(np.abs(samples) > np.abs(samples).max() / 20)
    assert engine.transcribe(np.tile(samples[loud[0] : loud[-1]], 5), "en").text.count("call") == 5


def test_live_audio_writes_it_as_often_too(engine, spoken):
    assert live(engine, takes(spoken[6][0], 0.6)).count("keys") == 3


@pytest.mark.parametrize("option", ["initial_prompt", "hotwords"])
def test_a_sentence_that_is_in_the_prompt_is_written(engine, spoken, option):
    samples = joined(spoken[1][0], hiss(0.4), spoken[2][0])
    text = engine.transcribe(samples, "en", **{option: spoken[1][1]}).text
    assert (text.count("green box"), text.count("small boat")) == (1, 1)


def test_every_clause_of_it_is_written_once(engine, spoken):
    samples = joined(spoken[0][0], spoken[1][0])
    text = engine.transcribe(samples, "en", hotwords=spoken[0][1]).text
    assert [text.count(part) for part in ("train", "office", "green box")] == [1, 1, 1]


def test_no_word_takes_in_a_pause(engine, spoken):
    cut = round(1.8 * SECOND)
    samples = joined(spoken[1][0][:cut], hiss(1.2), spoken[1][0][cut:])
    words = [
        word for segment in engine.transcribe(samples, "en", word_timestamps=True).segments for word in segment.words
    ]
    assert len(words) > 8
    assert max(min(word.end, 3.0) - max(word.start, 1.8) for word in words) <= 0.3


@pytest.mark.parametrize("hertz", [(30, 45, 70), (50, 100, 150), (120,)], ids=str)
def test_speech_30_db_under_a_hum_is_heard(engine, spoken, hertz):
    speech = spoken[4][0]
    hum = sum(np.sin(2 * np.pi * each * np.arange(len(speech)) / SECOND) for each in hertz)
    samples = 0.1 * hum / hum.std() + 0.003 * speech / speech.std()
    assert "lunch" in engine.transcribe(samples.astype(np.float32), "en").text


@pytest.mark.parametrize("decibels", [20, 50])
def test_a_voice_is_written_on_its_own_channel_alone(engine, spoken, decibels):
    one, other = spoken[0][0], spoken[6][0]
    left = np.pad(one, (0, len(other) + SECOND // 2))
    right = np.pad(other, (len(one) + SECOND // 2, 0))
    leak = 10 ** (-decibels / 20)
    transcript = engine.transcribe(np.stack([left + leak * right, right + leak * left]), "en", channels="split")
    assert [(s.channel, "train" in s.text, "keys" in s.text) for s in transcript.segments] == [
        (0, True, False),
        (1, False, True),
    ]


def test_text_that_is_left_out_is_in_a_notice(engine):
    transcript = engine.transcribe(music(6), "en")
    assert transcript.text == ""
    assert [(notice.kind, notice.start, notice.end) for notice in transcript.notices] == [("dropped", 0, 6)]


@pytest.mark.slow
def test_a_sentence_that_was_given_the_times_of_a_skipped_one_is_not_written_twice(spoken):
    loud = [np.flatnonzero(np.abs(samples) > np.abs(samples).max() / 50) for samples, _ in spoken[:2]]
    one, other = (samples[each[0] : each[-1]] for (samples, _), each in zip(spoken, loud, strict=False))
    small = WhisperEngine.from_pretrained("small", device="cpu", quantize="int8")
    text = small.transcribe(joined(one, hiss(0.2, 3e-4), other), "en", hotwords=spoken[0][1]).text
    assert [text.count(part) for part in ("train", "office", "green box")] == [1, 1, 1]
