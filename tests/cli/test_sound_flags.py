"""The flags for real recordings, from a file to the printed result."""

import functools
import json

import av
import numpy as np
import pytest

from shardwright import SpeechEngine, WhisperEngine
from shardwright.speech.whisper.decoding.search import Search
from tests.speech.audio.media import RATE, encode, record, spoil
from tests.speech.sounds import hiss, music, placed

_load = functools.cache(WhisperEngine.from_pretrained)


@pytest.fixture
def tiny(run, monkeypatch):
    """Gives the output of a run that must succeed."""
    monkeypatch.setattr(SpeechEngine, "from_pretrained", _load)

    def output(*arguments):
        status, text, messages = run("--model", "tiny", *arguments)
        assert not status, messages
        return text

    return output


def segments(output):
    return json.loads(output)["segments"]


def test_a_calls_channels_are_merged_by_time_with_their_labels(tiny, spoken, tmp_path):
    sides = np.stack([placed(14, {5: spoken[2][0]}), placed(14, {0: spoken[4][0], 10: spoken[1][0]})])
    tiny(record(tmp_path / "call.flac", sides, layout="stereo"), "--channels", "split", "-o", "out")
    written = {path.suffix: path.read_text() for path in (tmp_path / "out").glob("[!.]*")}
    assert [line.lower().split()[:2] for line in written[".txt"].splitlines()] == [
        ["[ch1]", "can"],
        ["[ch0]", "my"],
        ["[ch1]", "please"],
    ]
    assert "[ch0] My sister" in written[".srt"]
    assert "<v ch0>My sister" in written[".vtt"]
    assert "channel" in written[".tsv"].splitlines()[0]
    assert [segment["channel"] for segment in segments(written[".json"])] == [1, 0, 1]


@pytest.mark.parametrize(("flags", "passes"), [([], 1), (["--vad-filter"], 0), (["--no-vad-filter"], 2)], ids=str)
def test_loud_noise_gets_one_pass_or_none_or_the_full_search(tiny, tmp_path, monkeypatch, flags, passes):
    begin, begun = Search.begin, []
    monkeypatch.setattr(Search, "begin", lambda search, state: begun.append(begin(search, state)))
    retry_once = ["--logprob-threshold", 0, "--no-speech-threshold", "none", "--temperature-increment-on-fallback", 1]
    text = tiny(
        record(tmp_path / "rain.flac", hiss(4, 0.1)), "--language=en", "--max-new-tokens", 5, *retry_once, *flags
    )
    assert len(begun) == passes
    assert passes == 2 or not text.strip()


def test_hotwords_change_the_spelling(tiny, example_speech):
    path = example_speech / "clip-2.flac"
    assert "green box" in tiny(path)
    assert "Greenbox" in tiny(path, "--hotwords", "Greenbox, Greenbox Ltd")


def test_multilingual_gives_each_segment_its_language(tiny, clip):
    assert [segment["language"] for segment in segments(tiny(clip, "--multilingual", "-f", "json"))] == ["en"]


def test_a_track_can_be_chosen(tiny, spoken, tmp_path):
    with av.open(str(tmp_path / "film.mkv"), "w") as container:
        streams = [container.add_stream("flac", rate=RATE, layout="mono") for _ in range(2)]
        for stream, (samples, _) in zip(streams, spoken[1:], strict=False):
            container.mux(encode(stream, samples))
    assert "window" in tiny("film.mkv")
    assert "sister" in tiny("film.mkv", "--track", 1)


def test_damage_is_refused_until_it_is_allowed_and_then_later_times_are_true(run, tiny, spoken, tmp_path):
    samples = placed(16, {0: spoken[1][0], 4: music(8), 13: spoken[4][0]})
    path = spoil(record(tmp_path / "talk.m4a", samples), 0.4, 0.6)
    status, _, messages = run(path, "--model", "tiny")
    assert status == 1
    assert "--allow-damage" in messages
    last = segments(tiny(path, "--allow-damage", "-f", "json"))[-1]
    assert "lunch" in last["text"]
    assert last["start"] == pytest.approx(13, abs=1)


def test_sound_that_starts_after_the_picture_has_its_cue_there(tiny, spoken, tmp_path):
    path = record(tmp_path / "late.mp4", spoken[4][0], lambda _: 5, picture=0)
    assert segments(tiny(path, "-f", "json"))[0]["start"] == pytest.approx(5, abs=0.6)
