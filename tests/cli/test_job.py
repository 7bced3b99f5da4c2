import dataclasses
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from shardwright import Segment, Transcript
from shardwright.cli import job, terminal
from shardwright.cli.origin import FileSource
from shardwright.cli.unfinished import Unfinished
from shardwright.speech.notice import Notice
from shardwright.speech.transcript.writers import FORMATS
from tests.cli.conftest import write_wav
from tests.speech.engine.beeps import PITCHES, BeepModel, beeps
from tests.speech.speakers.toy import write_models

FLAGS = ("-f", "json", "--no-timestamps", "--mode", "sequential")  # Windows end between beeps.


def tune(seed, seconds=40, lead=0):
    """It ends in silence. The click of a tone that was cut off would make the steady part count as a pause."""
    names = random.Random(seed).choices(list(PITCHES), k=seconds)
    return np.pad(np.concatenate([np.zeros(lead), beeps(*names)])[: seconds * 16000 - 8000], (0, 8000))


def words(content):
    segments = json.loads(content)["segments"]
    return sorted((s.get("channel"), word["start"], word["word"]) for s in segments for word in s["words"])


@pytest.fixture
def heard(monkeypatch, loads):
    """The start of each window that the model hears, in seconds."""
    starts = []
    recognise = BeepModel.recognise
    monkeypatch.setattr(
        BeepModel, "recognise", lambda self, window: starts.append(window.start / 16000) or recognise(self, window)
    )
    return starts


@pytest.fixture
def stopped(run, monkeypatch, heard):
    """Run a command up to Ctrl-C, which comes once every recording has passed some seconds."""

    def run_until(seconds, *arguments):
        advance = job.Job._advance

        def advance_or_stop(self, item, reached):
            advance(self, item, reached)
            if all(each.known.seconds > seconds for each in self._items):
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(job.Job, "_advance", advance_or_stop)
            status, _, messages = run(*arguments)
        assert status == 130
        heard.clear()
        return messages

    return run_until


@pytest.mark.parametrize(
    "flags",
    ["", "--mode chunked", "--channels split", "--channels split --mode chunked", "--clip-timestamps 2,9,14,58"],
)
@pytest.mark.parametrize("stops", [[33], [3, 17, 36]])
def test_a_stopped_recording_goes_on_with_nothing_lost_or_doubled(run, stopped, heard, flags, stops):
    write_wav("a.wav", tune(1, 60), *([tune(2, 60, lead=40000)] if "split" in flags else []))
    arguments = ["a.wav", *FLAGS, *flags.split()]
    unbroken = run(*arguments)[1]
    for seconds in stops:
        assert "Stopped at" in stopped(seconds, *arguments, "-o", "out")
    status, _, messages = run(*arguments, "-o", "out")
    assert status == 0
    assert "Going on from" in messages
    assert min(heard) > 10
    content = Path("out/a.json").read_text()
    assert words(content) == words(unbroken)
    whole = json.loads(content)
    assert (whole["language"], whole["duration"]) == ("en", json.loads(unbroken)["duration"])
    assert [segment["id"] for segment in whole["segments"]] == list(range(len(whole["segments"])))
    assert whole["segments"] == sorted(whole["segments"], key=lambda segment: segment["start"])
    assert whole["text"] == "".join(segment["text"] for segment in whole["segments"]).strip()
    assert not list(Path("out").rglob("*.progress"))


def test_a_prefix_is_not_forced_on_the_speech_at_which_a_recording_goes_on(run, stopped, monkeypatch):
    write_wav("a.wav", tune(1, 60))
    opens = []
    transcribe = BeepModel.transcribe
    monkeypatch.setattr(BeepModel, "transcribe", lambda *given: opens.append(given[-1].opens) or transcribe(*given))
    stopped(33, "a.wav", "--prefix", "low")
    assert "Going on" in run("a.wav", "--prefix", "low")[2]
    assert opens.count(True) == 1


def test_printed_text_is_printed_whole_again_and_leaves_nothing_behind(run, stopped):
    write_wav("a.wav", tune(1))
    unbroken = run("a.wav")[1]
    stopped(20, "a.wav")
    (folder,) = Path("state/shardwright").iterdir()
    assert folder.stat().st_mode & 0o077 == 0
    _, output, messages = run("a.wav")
    assert output == unbroken
    assert "Going on from 0:00:2" in messages
    assert not folder.exists()


def test_a_channel_that_is_known_past_the_cut_is_heard_from_there_to_its_next_window(tmp_path):
    def said(start, end, channel, seek=0):
        return Segment(start=start, end=end, text=f" {start}", channel=channel, seek=seek * 100)

    def hear(clips):
        heard.append(clips[-2:])
        return Transcript(text="", segments=(said(50, 70, 0), said(50, 70, 1)), language="en", duration=70)

    (tmp_path / "a.wav").write_text("sound")
    first, second = (Unfinished(tmp_path / "progress", FileSource(tmp_path / "a.wav"), {}) for _ in range(2))
    first.segments = [said(40, 44, 1), said(43, 50, 0)]
    first.seconds = 44
    first.save()
    second.load()
    heard = []
    for segment in (said(44, 50.2, 0, seek=44), said(50.2, 60, 0, seek=44), said(55, 60, 1, seek=44)):
        second.add(segment, hear)
    second.seconds = 65
    assert (second.whole_seconds, second.take()) == (50, [])
    second.add(said(71, 75, 0, seek=70), hear)
    assert heard == [[50, 70]]
    assert [(segment.start, segment.channel) for segment in second.take()] == [
        (40, 1),
        (43, 0),
        (50, 0),
        (55, 1),
        (71, 0),
    ]


def test_several_recordings_go_on_in_their_order(run, stopped):
    for seed, name in enumerate("abcd"):
        write_wav(f"{name}.wav", tune(seed))
    arguments = ["a.wav", "b.wav", "c.wav", "d.wav", *FLAGS]
    unbroken = run(*arguments)[1]
    stopped(10, "a.wav", "b.wav", *FLAGS)
    stopped(20, "d.wav", *FLAGS)
    _, output, messages = run(*arguments)
    assert messages.count("Going on") == 3
    assert list(map(words, output.splitlines())) == list(map(words, unbroken.splitlines()))


@pytest.mark.parametrize("change", ["sound", "option", "model", "damage"])
def test_progress_counts_only_for_the_same_sound_and_settings(run, stopped, heard, change):
    write_wav("a.wav", tune(1))
    stopped(30, "a.wav", "-o", "out")
    if change == "sound":
        write_wav("a.wav", tune(2))
    if change == "damage":
        (file,) = Path("out").glob(".shardwright/*.progress/*")
        file.write_text(file.read_text()[:-9])
    flags = {"option": ["--seed", "1"], "model": ["--model", "tiny"]}.get(change, [])
    status, _, messages = run("a.wav", "-o", "out", *flags)
    assert (status, min(heard)) == (0, 0)
    assert "Going on" not in messages
    assert not list(Path("out").rglob("*.progress"))


def test_progress_is_on_disk_before_any_signal_comes(run, loads, monkeypatch):
    write_wav("a.wav", tune(1))
    saved = []
    monkeypatch.setattr(job, "_SAVING_SHARE", 1)
    monkeypatch.setattr(Unfinished, "save", lambda self: saved.append(self.seconds))
    run("a.wav")
    assert 0 < saved[0] < saved[1] < saved[2] < 30


def test_a_log_gets_plain_lines_of_progress(run, loads, monkeypatch):
    write_wav("a.wav", tune(1))
    monkeypatch.setattr(terminal, "_FIRST_LINE_SECONDS", 0)
    lines = run("a.wav")[2].splitlines()
    assert len(set(lines)) > 3
    assert all(re.fullmatch(r"Transcribing: \d+/40 seconds(, [\d:]+ left)?", line) for line in lines)


def test_many_notices_are_a_few_lines_that_start_with_the_losses(capfd):
    notices = [Notice(kind="dropped", start=at, end=at + 9, message="No words.") for at in range(0, 4000, 10)]
    terminal.show_notices("a.wav", [*notices, Notice(kind="lost", start=3700, end=3700.5, message="Gone.", channel=1)])
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == 6
    assert lines[4] == "Warning: a.wav, 1:01:40 to 1:01:41, ch1: Gone."
    assert "396 more" in lines[5]


@pytest.mark.parametrize(("length", "language"), [(60, "en"), (100, "de")])
def test_the_language_is_that_spoken_longest_in_all_runs_and_no_notice_comes_twice(tmp_path, length, language):
    def said(start, end, language=None):
        return Segment(start=start, end=end, text="a", seek=start, language=language)

    def transcript(language):
        return Transcript(text="", segments=(), language=language, duration=length)

    (tmp_path / "a.wav").write_text("sound")
    first, second = (Unfinished(tmp_path / "progress", FileSource(tmp_path / "a.wav"), {}) for _ in range(2))
    lost, dropped, late = (
        Notice(kind=kind, start=at, end=at + 1, message="") for kind, at in (("lost", 5), ("dropped", 46), ("lost", 55))
    )
    first.segments = [said(0, 20), said(20, 35), said(35, 40), said(40, 50, "de")]
    first.notices = [lost, dropped, late]
    first.seconds = 50
    first.save()
    second.load()
    assert second.clips(second.start) == [40, 50, 50]
    for notice in (lost, dataclasses.replace(dropped, start=45.9), late):
        second.note(notice)
    for segment in (said(40, 50), said(50, length)):
        second.add(segment, None)
    whole = second.whole(transcript("de"), lambda clips: transcript("en" if clips == [0, 20] else "de"))
    assert (whole.text, whole.language) == ("a a a a a", language)
    assert [segment.language for segment in whole.segments] == [None, None, None, "de", "de"]
    assert whole.notices == (lost, dropped, late)


@pytest.mark.parametrize("flags", ["--channels split", "--clip-timestamps 2,9,14,58"])
def test_a_stopped_recording_has_the_speakers_of_an_unbroken_one(run, stopped, heard, tmp_path, flags):
    talk = beeps(*["low"] * 12, *["high"] * 18, *["middle"] * 15, *["low"] * 15)
    write_wav("a.wav", talk, *([np.roll(talk, 100_000)] if "split" in flags else []))
    arguments = ["a.wav", *FLAGS, "--diarize", "--speaker-model", write_models(tmp_path), *flags.split()]
    unbroken = json.loads(run(*arguments)[1])
    assert "Stopped at" in stopped(33, *arguments)
    resumed = json.loads(run(*arguments)[1])
    assert min(heard) > 10
    assert resumed["turns"] == unbroken["turns"]
    said = [{(w["start"], w["speaker"]) for s in each["segments"] for w in s["words"]} for each in (resumed, unbroken)]
    assert said[0] == said[1]
    assert len({speaker for _, speaker in said[0]}) == (6 if "split" in flags else 3)


@pytest.mark.parametrize("seconds", [5, 20])
def test_speakers_are_named_in_what_is_printed_and_in_every_file(run, loads, tmp_path, seconds):
    write_wav("a.wav", beeps(*["high"] * seconds, *["low"] * seconds))
    arguments = ["a.wav", "--diarize", "--speaker-model", write_models(tmp_path), "--speaker-names", "Ann,Bob"]
    lines = run(*arguments)[1].splitlines()
    assert {tuple(sorted(set(line.split()))) for line in lines} == {("[Ann]", "high"), ("[Bob]", "low")}
    assert run(*arguments, "-o", "out")[0] == 0
    assert [format for format in FORMATS if "Bob" not in Path(f"out/a.{format}").read_text()] == []


def test_a_speaker_model_that_is_missing_is_reported_before_the_speech_model_is_loaded(run, loads):
    write_wav("a.wav", beeps("low"))
    status, _, messages = run("a.wav", "--diarize", "--speaker-model", "./gone")
    assert (status, loads) == (1, [])
    assert "no speaker model at ./gone" in messages
