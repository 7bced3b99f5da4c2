"""Speakers through the engine, with a model that is no Whisper."""

import importlib.util
import io
import shutil

import huggingface_hub
import numpy as np
import pytest

from shardwright import ModelError, OptionError, SpeechEngine
from shardwright.speech.engine.feed import Feed
from shardwright.speech.model import DecodeContext
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.speakers import models
from shardwright.speech.speakers.diarizer import Diarizer
from tests.speech.engine.beeps import BeepModel, beeps
from tests.speech.server.running import wav

TALK = ["high"] * 5 + ["low"] * 6 + ["high"] * 3 + ["middle"] * 9 + ["low"] * 4
NAMES = {" high": "Speaker 1", " low": "Speaker 2", " middle": "Speaker 3"}


@pytest.fixture
def engine():
    return SpeechEngine(BeepModel(), batch_size=2)


@pytest.fixture
def options(toy_models):
    return {"diarize": True, "speaker_model": toy_models}


def said(transcript):
    return {(word.word, word.speaker) for segment in transcript.segments for word in segment.words}


def test_words_segments_and_turns_have_their_speakers_in_the_order_heard(engine, options):
    transcript = engine.transcribe(beeps(*TALK), **options)
    assert transcript.text.split() == TALK
    assert said(transcript) == set(NAMES.items())
    assert all({word.speaker for word in each.words} == {each.speaker} for each in transcript.segments)
    assert [segment.id for segment in transcript.segments] == list(range(len(transcript.segments)))
    assert [turn.speaker[-1] for turn in transcript.turns] == list("12132")
    times = [(turn.start, turn.end) for turn in transcript.turns]
    assert np.array(times) == pytest.approx(
        np.array([(0, 4.5), (5, 10.5), (11, 13.5), (14, 22.5), (23, 26.5)]), abs=0.04
    )


def test_nothing_is_labelled_unless_that_is_asked_for(engine):
    transcript = engine.transcribe(beeps("low"))
    assert (transcript.turns, transcript.segments[0].speaker, said(transcript)) == ((), None, {(" low", None)})


def test_every_way_to_transcribe_gives_the_same_labelled_segments(engine, options):
    audio = beeps(*TALK)
    called = []
    expected = engine.transcribe(audio, on_segment=called.append, **options)
    assert tuple(called) == expected.segments
    assert tuple(engine.segments(audio, **options)) == expected.segments
    file = io.BytesIO(wav((audio * 32767).astype("<i2").tobytes()))
    first, other, last = engine.transcribe_many([audio, beeps("low", "low"), file], **options)
    assert first.segments == last.segments == expected.segments
    assert said(other) == {(" low", "Speaker 1")}


@pytest.mark.parametrize("seconds", [0.01, 0.6, 9.92, 10, 14.9, 15])
def test_the_last_sound_is_heard_at_any_length(engine, options, seconds):
    transcript = engine.transcribe(beeps(*["low"] * 16)[-round(seconds * 16000) - 8000 : -8000], **options)
    assert transcript.turns[-1].end == pytest.approx(seconds, abs=0.06)
    assert transcript.turns[-1].end <= transcript.duration


def test_reading_stops_for_other_work_after_each_batch_of_windows(options, instant_audio):
    context = DecodeContext(TranscribeOptions(vad_filter=False, mode="sequential", **options), window_size=60 * 16000)
    woken = []
    diarizer = Diarizer(context.options, threads=lambda: 1)
    feed = Feed(context, beeps(*["low"] * 50), False, lambda: woken.append(None), diarizer.hear)
    assert feed.count_channels() == 1
    assert [len(feed.cut_for([(1, 0)])) for _ in range(3)] == [0, 0, 1]
    assert len(woken) >= 2


def test_silence_has_no_speakers(engine, options):
    assert engine.transcribe(np.zeros(48000, np.float32), num_speakers=2, **options).turns == ()


def test_people_who_speak_at_once_have_turns_that_overlap(engine, options):
    first, second = (np.pad(beeps(*[name] * 6), pad) for name, pad in (("low", (0, 64000)), ("high", (64000, 0))))
    turns = engine.transcribe((first + second) / 2, **options).turns
    assert [(round(turn.start), round(turn.end, 1)) for turn in turns] == [(0, 5.5), (4, 9.5)]


@pytest.mark.parametrize(
    ("count", "found"), [({"num_speakers": 2}, 2), ({"max_speakers": 1}, 1), ({"min_speakers": 2}, 3)]
)
def test_a_count_is_kept(engine, options, count, found):
    transcript = engine.transcribe(beeps(*TALK), **options, **count)
    assert len({segment.speaker for segment in transcript.segments}) == found
    assert not transcript.notices


def test_a_count_that_cannot_be_kept_is_a_notice(engine, options):
    notices = []
    (transcript,) = engine.transcribe_many(
        [beeps("low", "low")], num_speakers=3, on_notice=lambda _, notice: notices.append(notice), **options
    )
    assert [notice.message for notice in transcript.notices] == [notice.message for notice in notices]
    assert "Only 1 of the 3 speakers" in notices[0].message


def test_split_channels_never_share_a_speaker(engine, options):
    call = np.stack([beeps(*["low"] * 6, *["high"] * 6), np.pad(beeps(*["low"] * 10), (32000, 0))])
    transcript = engine.transcribe(call, channels="split", **options)
    voices = [(0, "Speaker 1"), (1, "Speaker 2"), (0, "Speaker 3")]
    assert list(dict.fromkeys((segment.channel, segment.speaker) for segment in transcript.segments)) == voices
    assert [(turn.channel, turn.speaker) for turn in transcript.turns] == voices


def test_whoever_is_alone_on_a_channel_is_a_speaker_however_little_they_say(engine, options):
    call = np.stack([beeps(*["low"] * 12), np.pad(beeps("high"), (88000, 88000))])
    assert said(engine.transcribe(call, channels="split", **options)) == {(" low", "Speaker 1"), (" high", "Speaker 2")}


def test_only_the_clips_count(engine, options):
    transcript = engine.transcribe(beeps(*TALK), clip_timestamps=[6, 9.2, 15, 20], **options)
    assert said(transcript) == {(" low", "Speaker 1"), (" middle", "Speaker 2")}
    assert [(turn.start, round(turn.end, 1)) for turn in transcript.turns] == [(6, 9.2), (15, 19.5)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_speakers": 2}, "Add diarize=True"),
        ({"diarize": True, "num_speakers": 0}, "at least 1"),
        ({"diarize": True, "min_speakers": 3, "max_speakers": 2}, "conflicts"),
        ({"diarize": True, "num_speakers": 3, "max_speakers": 2}, "conflicts"),
        ({"diarize": True, "speaker_model": 3}, "must be a path"),
    ],
)
def test_a_mistaken_option_is_refused(engine, keywords, message):
    with pytest.raises(OptionError, match=message):
        engine.transcribe(beeps("low"), **keywords)


def test_a_missing_library_is_named(engine, options, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "scipy")
    with pytest.raises(OptionError, match=r"pip install scipy$"):
        engine.transcribe(beeps("low"), **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./gone.onnx", "no speaker model at"),
        ("owner/repo", "OWNER/REPO/FILE.onnx"),
        (".", "holds 2 speaker embedding models"),
        ("text.onnx", "is not a speaker embedding model"),
        ("segmentation.onnx", "is not a speaker embedding model"),
    ],
)
def test_the_wrong_model_is_refused(toy_models, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(shutil.copytree(toy_models, tmp_path / "models"))
    (tmp_path / "models/text.onnx").write_text("no model")
    with pytest.raises(ModelError, match=message):
        models.load_models(name)


def test_models_come_from_the_hub_by_default(engine, toy_models, monkeypatch):
    files = {models.SEGMENTER: toy_models / "segmentation.onnx", models.EMBEDDER: toy_models / "voices.onnx"}
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file: files[f"{repository}/{file}"])
    assert said(engine.transcribe(beeps(*TALK), diarize=True)) == set(NAMES.items())
    with pytest.raises(ModelError, match=r"a/b/c\.onnx cannot be fetched.*--speaker-model"):
        models.load_models("a/b/c.onnx")
