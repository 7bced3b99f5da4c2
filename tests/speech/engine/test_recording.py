"""whisper-tiny on recordings as they come, put together from the project's own clips."""

import numpy as np
import pytest

from shardwright import WhisperEngine
from tests.marks import slow
from tests.ranks import run_ranks
from tests.speech.scoring import count_errors
from tests.speech.sounds import SECOND, hiss, hush, joined, music, placed, ringing
from tests.speech.whisper.toy import outline, toy_engine


@pytest.fixture(scope="module")
def engine():
    return WhisperEngine.from_pretrained("tiny", device="cpu", quantize="int8")


def wer(text, *clips):
    return count_errors(" ".join(reference for _, reference in clips), text, "en").wer


@pytest.mark.parametrize(
    "options", [{}, slow({"vad_filter": True}), slow({"timestamps": False}), {"word_timestamps": True}], ids=str
)
def test_speech_between_ringing_and_music_comes_alone_and_on_time(engine, spoken, options):
    (first, _), (second, _) = spoken[1:3]
    transcript = engine.transcribe(joined(ringing(1), first, music(12), second), **options)
    assert transcript.language == "en"
    assert wer(transcript.text, *spoken[1:3]) < 0.1
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx(np.cumsum([6, len(first) / SECOND, 12, len(second) / SECOND]), abs=1)


def test_sound_with_no_speech_gives_no_text_and_no_language_unless_the_detector_is_off(engine):
    sounds = [music(6), ringing(1), hiss(4, 0.1), music(1)[:1], music(1)[:600]]
    assert [(each.text, each.language) for each in engine.transcribe_many(sounds)] == [("", None)] * len(sounds)
    for options in ({"vad_filter": False}, {"energy_gate": False}):
        assert engine.transcribe(sounds[0], no_speech_threshold=None, temperature=0, max_new_tokens=5, **options).text


def test_a_quiet_voice_between_loud_ones_is_not_lost(engine, spoken):
    (first, _), (second, _), (third, _) = spoken[1:4]
    transcript = engine.transcribe(joined(first, hush(0.5), second / 300, hush(0.5), third), "en")
    assert wer(transcript.text, *spoken[1:4]) < 0.1


@pytest.mark.parametrize("second", [28.9, 29.8])
def test_a_lone_word_at_a_windows_end_comes_once(engine, spoken, second):
    word = spoken[1][0][: SECOND * 45 // 100]
    (segment,) = engine.transcribe(placed(40, {second: word}) + hiss(40), "en").segments
    assert "please" in segment.text.lower()
    assert segment.start == pytest.approx(second, abs=0.7)


@pytest.mark.parametrize("options", [{}, slow({"mode": "chunked"})], ids=str)
def test_split_channels_are_each_as_they_are_alone_and_merged_by_time(engine, spoken, options):
    turns = [{0: spoken[1][0], 200: spoken[2][0]}, {}, {1: spoken[3][0], 40: spoken[4][0]}]
    call = np.stack([placed(205, parts) for parts in turns])
    told = []
    transcript = engine.transcribe(call, channels="split", on_segment=told.append, **options)
    assert [(s.id, s.channel) for s in transcript.segments] == [(0, 0), (1, 2), (2, 2), (3, 0)]
    assert (tuple(told), transcript.duration, transcript.language) == (transcript.segments, 205, "en")
    for number, samples in enumerate(call):
        alone = [(s.start, s.end, s.text, s.channel) for s in engine.transcribe(samples, **options).segments]
        assert [(s.start, s.end, s.text, None) for s in transcript.segments if s.channel == number] == alone


def test_only_the_clips_of_each_channel_are_transcribed(engine, spoken):
    call = np.stack([placed(30, {0: spoken[1][0], 12: spoken[2][0]}), placed(30, {7: spoken[4][0], 22: spoken[3][0]})])
    transcript = engine.transcribe(call, "en", channels="split", clip_timestamps=[5, 20])
    assert [s.channel for s in transcript.segments] == [1, 0]
    assert wer(transcript.text, spoken[4], spoken[2]) < 0.1


def test_an_array_at_another_rate_keeps_its_words_and_times(engine, spoken):
    samples = spoken[1][0]
    transcript = engine.transcribe(samples.repeat(3), "en", sample_rate=48000)
    assert wer(transcript.text, spoken[1]) == 0
    assert transcript.duration == pytest.approx(len(samples) / SECOND, abs=0.01)


def test_segments_carry_their_language_only_if_it_may_change(engine, spoken):
    found = [engine.transcribe(spoken[1][0], multilingual=each).segments[0].language for each in (True, False)]
    assert found == ["en", None]


def _calls_on_ranks(call):
    options = {"vad_filter": None, "channels": "split", "temperature": 0, "max_new_tokens": 6}
    engines = [toy_engine(tp=2), toy_engine(tp=1, batch_size=1)]
    cases = [{}, {"mode": "chunked"}, {"multilingual": True}, {"multilingual": True, "mode": "chunked"}]
    return [[outline(engine.transcribe(call, **options, **case)) for case in cases] for engine in engines]


def test_two_ranks_and_any_batch_agree_on_voices_languages_and_channels(spoken):
    call = np.stack([placed(16, {0: music(4), 5: spoken[0][0], 12: spoken[1][0]}), placed(16, {2: spoken[2][0]})])
    (split, whole), (other_rank, _) = run_ranks(2, _calls_on_ranks, call)
    assert split == whole == other_rank
    assert all(segments for _, _, segments in whole)
